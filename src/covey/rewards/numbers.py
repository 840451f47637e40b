"""Answers that are a bare number: GSM8K's two rules, and those of the generated tasks."""

import re
from decimal import Decimal

GSM8K_WINDOW = 300  # how many of a response's last characters the strict rule searches
_NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_NUMBER_WORD = re.compile(rf"\b(?:{'|'.join(_WORDS)})\b")


def marked_answer(text: str) -> str | None:
    """verl's rule for GSM8K, which is compared as text: `72.` is not `72`."""
    marked = re.findall(r"#### (-?[0-9.,]+)", text[-GSM8K_WINDOW:])
    return marked[-1].replace(",", "") if marked else None


def final_number(text: str) -> Decimal | None:
    """The number after the last `####` that has one, or else the last number."""
    numbers = re.findall(rf"####[\s$*]*({_NUMBER})", text) or re.findall(rf"(?<![\d.])({_NUMBER})", text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def only_number(text: str) -> str | None:
    """A reply that lists several numbers has not answered."""
    numbers = re.findall(r"\d+", text)
    return numbers[0] if len(numbers) == 1 else None


def in_digits(text: str) -> str:
    """With each word for a number up to ten written as that number."""
    return _NUMBER_WORD.sub(lambda word: str(_WORDS.index(word[0])), text.lower())
