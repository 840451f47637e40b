"""A metric travels with its count and its reduction, so that it comes out the same however the work was split."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import torch

PHASE_PREFIX = "phase: "


class Reduction(Enum):
    MEAN = auto()
    SUM = auto()
    MAX = auto()
    MIN = auto()


@dataclass(frozen=True)
class Stat:
    total: float  # the sum so far, or for MAX and MIN the extreme so far
    count: float = 1
    reduction: Reduction = Reduction.MEAN

    @property
    def value(self) -> float:
        if self.reduction is not Reduction.MEAN:
            return self.total
        return self.total / self.count if self.count else 0.0

    def __add__(self, other: "Stat") -> "Stat":
        assert self.reduction is other.reduction
        combine = _COMBINE[self.reduction]
        return Stat(combine((self.total, other.total)), self.count + other.count, self.reduction)


_COMBINE: dict[Reduction, Callable[[Iterable[float]], float]] = {
    Reduction.MEAN: sum,
    Reduction.SUM: sum,
    Reduction.MAX: max,
    Reduction.MIN: min,
}

Metrics = dict[str, Stat]


def summed(value: float) -> Stat:
    return Stat(value, reduction=Reduction.SUM)


def spread(name: str, values: Iterable[float]) -> Metrics:
    """`name/mean`, `name/max` and `name/min`, or nothing if there are no values."""
    values = list(values)
    if not values:
        return {}
    return {
        f"{name}/mean": Stat(math.fsum(values), len(values)),
        f"{name}/max": Stat(max(values), len(values), Reduction.MAX),
        f"{name}/min": Stat(min(values), len(values), Reduction.MIN),
    }


def prefixed(prefix: str, metrics: Metrics) -> Metrics:
    return {prefix + name: stat for name, stat in metrics.items()}


def merge(parts: Iterable[Mapping[str, Stat]]) -> Metrics:
    merged: Metrics = {}
    for part in parts:
        for name, stat in part.items():
            merged[name] = merged[name] + stat if name in merged else stat
    return merged


@contextmanager
def in_phase(phase: str) -> Iterator[None]:
    """Name the block, in a profiler's trace and on an error from running out of memory."""
    try:
        with torch.profiler.record_function(PHASE_PREFIX + phase):
            yield
    except torch.OutOfMemoryError as error:
        error.add_note(PHASE_PREFIX + phase)
        raise


def phases_of(error: BaseException) -> list[str]:
    """Those that it passed through, from the innermost."""
    return [note.removeprefix(PHASE_PREFIX) for note in getattr(error, "__notes__", ())]


@contextmanager
def timed(phase: str, into: list[Metrics]) -> Iterator[None]:
    """Record the block's wall time. Device work counts only if the block waits for its results."""
    start = time.perf_counter()
    try:
        with in_phase(phase):
            yield
    finally:
        into.append({f"timing_s/{phase}": summed(time.perf_counter() - start)})
