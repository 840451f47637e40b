"""A vision-language model that covey serves to its own reward functions."""
