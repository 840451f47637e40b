"""The MATH rule."""

from typing import Any

from covey.data import boxes
from covey.rewards import rules
from covey.rewards.math import are_equal

_FBOX = "\\fbox{"


def compute_score(solution_str: str, ground_truth: Any) -> float:
    return float(rules.compute_score("lighteval/MATH", solution_str, ground_truth)["score"])


def is_equiv(str1: Any, str2: Any, verbose: bool = False) -> bool:
    """`verbose` is accepted, and prints nothing."""
    return are_equal(str1, str2) if isinstance(str1, str) and isinstance(str2, str) else str1 == str2


def last_boxed_only_string(string: str) -> str | None:
    """The last box, with its command and braces."""
    if boxes.BARE in string:
        return f"{boxes.BARE}{boxes.boxed_answer(string)}"
    opening = boxes.BRACED if boxes.BRACED in string else _FBOX
    content = boxes.last_box(string, opening)
    return None if content is None else opening + content + "}"


def remove_boxed(s: str) -> str:
    if s.startswith(boxes.BARE):
        return s.removeprefix(boxes.BARE)
    if s.startswith(boxes.BRACED) and s.endswith("}"):
        return s[len(boxes.BRACED) : -1]
    raise AssertionError(f"{s!r:.80} is not a box")  # the type that callers catch
