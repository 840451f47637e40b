"""PickScore."""

from covey.rewards.images.pickscore import compute_score as compute_score_pickscore

__all__ = ["compute_score_pickscore"]
