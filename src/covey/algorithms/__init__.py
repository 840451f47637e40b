"""The maths of training, as pure functions of tensors."""
