"""Judging by the math-verify package."""

import logging
from typing import Any

from covey.extras import require
from covey.rewards import rules, symbolic

logger = logging.getLogger(__name__)

require("math_verify", "math", __name__)


def compute_score(model_output: str, ground_truth: Any, timeout_score: float = 0, timeout: float = 30.0) -> float:
    """As in verl, the package searches the whole output, and running out of time gives `timeout_score`."""
    seconds = max(1, int(min(timeout, symbolic.STEP_SECONDS)))  # an alarm counts whole seconds
    try:
        _, right = symbolic.judge(model_output, rules.as_text(ground_truth), seconds)
    except TimeoutError as error:
        logger.warning(f"{error}, so a response gets timeout_score, {timeout_score}.")
        return timeout_score
    return float(right)
