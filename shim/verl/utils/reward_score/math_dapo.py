"""The DAPO rule."""

from typing import Any

from covey.data import boxes
from covey.rewards import dapo, rules
from verl.utils.reward_score.math_reward import remove_boxed

__all__ = ["compute_score", "last_boxed_only_string", "normalize_final_answer", "remove_boxed"]


def compute_score(
    solution_str: str, ground_truth: Any, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> dict[str, Any]:
    """With `strict_box_verify`, only a box counts, and `pred` is None if there is none."""
    if pause_tokens_index is not None:
        raise NotImplementedError("covey's DAPO rule does not take pause_tokens_index")
    judge = dapo.judge_box if strict_box_verify else dapo.judge
    answer, right = judge(solution_str, rules.as_text(ground_truth))
    pred = dapo.NO_ANSWER if answer is None and not strict_box_verify else answer
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": pred}


def last_boxed_only_string(string: str) -> str | None:
    content = boxes.last_box(string)
    return None if content is None else boxes.BRACED + content + "}"


def normalize_final_answer(final_answer: str) -> str:
    return dapo.normalize(final_answer)
