"""A metric over a run's steps, and how to tell its trend from chance."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from statistics import median_low

PATIENCE = 5  # steps that a sign must last, since one batch of prompts may be odd
MEMORY = 50


class Series:
    """A metric's first values and its latest."""

    def __init__(self) -> None:
        self.first: list[float] = []
        self.count, self.is_current = 0, False
        self._latest: deque[float] = deque(maxlen=MEMORY)

    def add(self, value: float) -> None:
        if self.count < PATIENCE:
            self.first.append(value)
        self._latest.append(value)
        self.count, self.is_current = self.count + 1, True

    def last(self, count: int = MEMORY) -> list[float]:
        return list(islice(reversed(self._latest), count))[::-1]

    def lasting(self, count: int, test: Callable[[float], bool]) -> list[float]:
        """The last `count` values if all pass the test and the newest is this step's, or else none."""
        if not self.is_current or self.count < count or not test(self._latest[-1]):
            return []
        values = self.last(count)
        return values if all(map(test, values)) else []

    def ends(self) -> tuple[list[float], list[float]]:
        """The first few values and the last few, with none in both."""
        return self.first[: self.count // 2], self.last(min(PATIENCE, (self.count + 1) // 2))


def mean(values: Sequence[float]) -> float:
    return sum(value / len(values) for value in values)  # `fmean` raises if the sum overflows


def rise(before: Sequence[float], after: Sequence[float]) -> float:
    """How far the mean has moved up, in standard errors."""
    if min(len(before), len(after)) < 2 or not (change := mean(after) - mean(before)):
        return 0.0
    error = math.hypot(_standard_error(before), _standard_error(after))
    return change / error if error else math.copysign(math.inf, change)


def _standard_error(values: Sequence[float]) -> float:
    centre = mean(values)
    return math.hypot(*(value - centre for value in values)) / math.sqrt(len(values) * (len(values) - 1))


def chance_margin(results: Sequence[float], best: float) -> float:
    """How far below their best validation's results may lie by chance."""
    # Second differences see the scatter and not the trend. Their median is 1.65 deviations, and the best is an outlier.
    bends = [abs(a - 2 * b + c) for a, b, c in zip(results, results[1:], results[2:], strict=False)]
    scatter = 3 * median_low(bends) if len(bends) > 1 else 0
    return max(scatter, (0.05 if len(bends) > 5 else 0.15) * abs(best))
