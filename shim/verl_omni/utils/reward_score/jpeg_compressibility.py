"""The size of an image as a JPEG."""

from covey.rewards.images.jpeg import compute_score

__all__ = ["compute_score"]
