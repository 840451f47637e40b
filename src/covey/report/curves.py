"""A metric over a run, in a bounded number of points."""

import math
from dataclasses import dataclass
from typing import Any

MAX_POINTS = 1000


@dataclass(slots=True)
class _Point:
    """Of consecutive steps. It keeps their extremes, so a spike shows however long the run is."""

    step: int  # the last
    count: int
    mean: float
    low: float
    high: float

    def absorb(self, later: "_Point") -> "_Point":
        self.step, self.count = later.step, self.count + later.count
        share = later.count / self.count
        self.mean = self.mean * (1 - share) + later.mean * share
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)
        return self


class Curve:
    """Once it has too many points, each pair becomes one."""

    def __init__(self, max_points: int = MAX_POINTS) -> None:
        self._max_points = max_points
        self._points: list[_Point] = []
        self._width = 1  # values in each point
        self._first = self._last = math.nan
        self._num_not_finite, self._not_finite_at = 0, 0

    def add(self, step: int, value: float) -> None:
        if not math.isfinite(value):
            self._num_not_finite, self._not_finite_at = self._num_not_finite + 1, step
            return
        points, point, self._last = self._points, _Point(step, 1, value, value, value), value
        if not points:
            self._first = value
        elif points[-1].count < self._width:
            points[-1].absorb(point)
            return
        elif len(points) == self._max_points:
            self._points = [earlier.absorb(later) for earlier, later in zip(points[::2], points[1::2], strict=True)]
            self._width *= 2
        self._points.append(point)

    def as_json(self) -> dict[str, Any]:
        points = self._points
        curve: dict[str, Any] = {"steps": [p.step for p in points], "values": [_short(p.mean) for p in points]}
        if points:
            curve |= {"first": self._first, "last": self._last, "total": _short(sum(p.mean * p.count for p in points))}
        if self._width > 1:
            curve |= {"lows": [_short(p.low) for p in points], "highs": [_short(p.high) for p in points]}
        if self._num_not_finite:
            curve["notFinite"] = {"count": self._num_not_finite, "step": self._not_finite_at}
        return curve


def _short(value: float) -> float | None:
    rounded = float(f"{value:.5g}")
    return rounded if math.isfinite(rounded) else None
