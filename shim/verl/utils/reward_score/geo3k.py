"""The Geometry3K rule."""

from typing import Any

from covey.data.boxes import last_box
from covey.extras import require
from covey.rewards import geo3k, rules

for package in geo3k.PACKAGES:
    require(package, "math", __name__)


def format_reward(predict_str: str) -> float:
    return float(geo3k.is_well_formed(predict_str))


def acc_reward(predict_str: str, ground_truth: Any, use_boxed: bool = True) -> float:
    return float(geo3k.is_right(last_box(predict_str) if use_boxed else predict_str, rules.as_text(ground_truth)))


def compute_score(
    predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = geo3k.FORMAT_SHARE
) -> float:
    return geo3k.score(acc_reward(predict_str, ground_truth, use_boxed), format_reward(predict_str), format_score)
