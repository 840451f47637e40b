"""Sampling and training diffusion models. `families/` holds all that differs from one model to another."""
