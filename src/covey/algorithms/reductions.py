"""Tokens' losses -> one number."""

from typing import NamedTuple, Self

from torch import Tensor

from covey.algorithms.masked import masked, response_mean
from covey.recipe.algorithm import LossReduction


class Counts(NamedTuple):
    """Of the whole mini-batch. Its parts divide by these, so how it is split cannot change the gradient."""

    num_tokens: int
    num_responses: int

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        return cls(int(mask.sum()), len(mask))


def reduce(losses: Tensor, mask: Tensor, reduction: LossReduction, counts: Counts, length: float = 1) -> Tensor:
    """These responses' share of the mini-batch's loss."""
    total = (response_mean(losses, mask) if reduction == "seq-mean-token-mean" else masked(losses, mask)).sum()
    divisors = {
        "token-sum": 1,
        "token-mean": counts.num_tokens,
        "seq-mean-token-sum": counts.num_responses,
        "seq-mean-token-mean": counts.num_responses,
        "seq-mean-token-sum-norm": counts.num_responses * length,
    }
    return total / (divisors[reduction] or 1)
