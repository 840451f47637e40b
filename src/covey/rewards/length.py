"""DAPO's penalty on responses that come near the length limit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from covey.protocols import Scorer
from covey.types import Failure, Group, Score, T


def overlong_penalty(length: int, limit: int, num_tokens: int, at_limit: float) -> float:
    """0 up to `num_tokens` before the limit, and from there growing in a straight line."""
    return at_limit * max(0, length - (limit - num_tokens)) / num_tokens


@dataclass(frozen=True)
class LengthPenalized(Generic[T]):
    """It lowers the reward. The reward function's own outputs, `score` and `acc` among them, stay as they were."""

    scorer: Scorer[T]
    penalty: Callable[[T], float]

    async def score(self, group: Group[T]) -> list[Score | Failure]:
        results = zip(await self.scorer.score(group), map(self.penalty, group.samples), strict=True)
        return [_lowered(result, penalty) if isinstance(result, Score) else result for result, penalty in results]


def _lowered(score: Score, penalty: float) -> Score:
    details = {"score": score.value, **score.details, "overlong_reward": 0.0 - penalty, "overlong": float(penalty > 0)}
    return Score(score.value - penalty, details)
