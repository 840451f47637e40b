"""Answers that are stored as numbers."""

from decimal import Decimal


def number_as_text(number: int | float | Decimal) -> str:
    """As a response would write it. A table with a gap in its column of answers stores 72 as 72.0."""
    digits = format(Decimal(str(number)), "f")
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
