"""UnifiedReward."""

from covey.rewards.images.unified import compute_score as compute_score_unified_reward

__all__ = ["compute_score_unified_reward"]
