"""The roles of a diffusion model."""
