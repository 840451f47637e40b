"""Estimates from a sample of problems."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

CONFIDENCE = 0.95
LEAST_PROBLEMS_FOR_RANGE = 10  # with fewer, the scores that were seen say too little of those that are possible

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)

Range = tuple[float, float]


class Estimate(NamedTuple):
    mean: float
    interval: Range | None


def pass_at_k(num_responses: int, num_passed: int, k: int) -> float:
    """The share of all choices of k responses that hold one that passed, which has no bias (Chen and others, 2021)."""
    return 1 - math.comb(num_responses - num_passed, k) / math.comb(num_responses, k)


def range_of(scores: Sequence[float], num_problems: int) -> Range | None:
    """The least and the most that a response can score, as far as these show it."""
    seen = set(scores)
    if seen <= {0, 1}:
        return 0.0, 1.0
    return (min(seen), max(seen)) if len(seen) > 1 and num_problems >= LEAST_PROBLEMS_FOR_RANGE else None


def estimate(problems: Sequence[Sequence[float]], ends: Range | None) -> Estimate:
    """The mean of all rows, given by problem. The interval is for the mean over further problems of the same kind.

    It is Agresti and Coull's: the normal interval, after adding z^2 / 2 imagined problems at each of the `ends`. The
    plain one is far too narrow where nearly all problems fail or pass, and has no width at all where all do. A problem
    counts once however many rows or responses it has, since those go right and wrong together.
    """
    mean = fmean(value for rows in problems for value in rows)
    if ends is None:
        return Estimate(mean, None)
    count, imagined = len(problems) + _Z**2, _Z**2 / 2
    centre = (len(problems) * mean + imagined * sum(ends)) / count
    usual_rows = fmean(map(len, problems))
    squares = math.fsum((len(rows) / usual_rows * (fmean(rows) - centre)) ** 2 for rows in problems)
    margin = _Z * math.sqrt(squares + imagined * sum((end - centre) ** 2 for end in ends)) / count
    return Estimate(mean, (max(ends[0], centre - margin), min(ends[1], centre + margin)))
