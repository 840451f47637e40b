"""The built-in rewards, chosen by a row's `data_source`."""

import re
from decimal import Decimal
from typing import Any

SOURCES = ("openai/gsm8k", "covey/lookup")

_NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"


def compute_score(data_source: str, solution_str: str, ground_truth: Any, gsm8k_rule: str) -> dict[str, float]:
    truth = as_text(ground_truth)
    answer: object
    expected: object
    if data_source == "covey/lookup":
        answer, expected = _only_number(solution_str), truth
    elif gsm8k_rule == "strict":
        answer, expected = _marked_answer(solution_str), truth
    else:
        answer, expected = _final_number(solution_str), _final_number(truth)
    correct = float(answer is not None and answer == expected)
    return {"score": correct, "acc": correct, "no_answer": float(answer is None)}


def as_text(ground_truth: Any) -> str:
    """A table with a gap in its column of answers stores 72 as 72.0."""
    is_whole = isinstance(ground_truth, float) and ground_truth.is_integer()
    return str(int(ground_truth) if is_whole else ground_truth)


def _only_number(text: str) -> str | None:
    """A reply that lists several numbers has not answered."""
    numbers = re.findall(r"\d+", text)
    return numbers[0] if len(numbers) == 1 else None


def _marked_answer(text: str) -> str | None:
    """verl's rule, which is compared as text: `72.` is not `72`."""
    marked = re.findall(r"#### (-?[0-9.,]+)", text[-300:])
    return marked[-1].replace(",", "") if marked else None


def _final_number(text: str) -> Decimal | None:
    """The number after the last `####` that has one, or else the last number."""
    numbers = re.findall(rf"####[\s$*]*({_NUMBER})", text) or re.findall(rf"(?<![\d.])({_NUMBER})", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
