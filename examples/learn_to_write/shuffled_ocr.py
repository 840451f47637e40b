"""The control's reward: real OCR scores, given to the wrong images."""

import random
from collections import deque
from collections.abc import Mapping
from typing import Any

from covey.rewards.images import ocr
from covey.rewards.images.frames import Pixels

_recent: deque[float | str] = deque(maxlen=64)
_rng = random.Random(0)


def compute_score(
    solution_image: Pixels, ground_truth: str, extra_info: Mapping[str, Any], detect: bool
) -> dict[str, float | str]:
    """A training image gets the score of a random earlier one, and the very first gets 0. Validation is true."""
    result = ocr.compute_score(solution_image, ground_truth, detect=detect)
    if extra_info["split"] != "train":
        return result
    another = _rng.choice(_recent) if _recent else 0.0
    _recent.append(result["score"])
    return result | {"score": another, "true_score": result["score"]}
