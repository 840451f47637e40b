"""The built-in rewards, chosen by a row's `data_source`."""

import re
from decimal import Decimal
from typing import Any

SOURCES = ("openai/gsm8k", "covey/lookup")

_NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"


def compute_score(data_source: str, solution_str: str, ground_truth: Any, gsm8k_rule: str) -> dict[str, float]:
    # A table with a gap in its column of answers stores 72 as 72.0.
    is_whole = isinstance(ground_truth, float) and ground_truth.is_integer()
    truth = str(int(ground_truth) if is_whole else ground_truth)
    if data_source == "openai/gsm8k" and gsm8k_rule == "strict":
        marked = re.findall(r"#### (-?[0-9.,]+)", solution_str[-300:])
        answer = marked[-1].replace(",", "") if marked else None
        correct = answer == truth
    else:
        number = _final_number(solution_str)
        answer = None if number is None else str(number)
        correct = number is not None and number == _final_number(truth)
    return {"score": float(correct), "acc": float(correct), "no_answer": float(answer is None)}


def _final_number(text: str) -> Decimal | None:
    """The number after the last `####` that has one, or else the last number."""
    numbers = re.findall(rf"####[\s$*]*({_NUMBER})", text) or re.findall(rf"(?<![\d.])({_NUMBER})", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
