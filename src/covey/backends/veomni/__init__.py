"""VeOmni as the trainer: its models, kernels and sharding, under covey's losses, optimiser and checkpoints."""

import os

os.environ.setdefault("VEOMNI_VERBOSITY", "ERROR")  # read when it is imported. It would print every layer
