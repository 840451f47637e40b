"""The GSM8K rule."""

import re
from typing import Any

from covey.rewards import numbers, rules


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    if method == "strict":
        return numbers.marked_answer(solution_str)
    if method != "flexible":
        raise ValueError(f"method should be 'strict' or 'flexible', but is {method!r}")
    # Not covey's lenient rule: this one keeps a number's commas, and the full stop after it.
    runs = re.findall(r"-?[0-9.,]+", solution_str[-numbers.GSM8K_WINDOW :])
    found = [run for run in runs if run != "."] or runs
    return found[-1] if found else None


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    """`format_score` is for an answer that is found, but wrong."""
    if (answer := extract_solution(solution_str, method)) is None:
        return 0.0
    return score if answer == rules.as_text(ground_truth) else format_score
