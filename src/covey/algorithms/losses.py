"""The policy's loss. Tensors are [responses, positions]."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.recipe.settings import AlgorithmSettings
from covey.types import Column, Columns


class Loss(NamedTuple):
    value: Tensor  # this micro-batch's share of the mini-batch's loss
    totals: dict[str, Tensor]  # each metric's sum over this micro-batch's trained tokens


def clipped_loss(
    log_ratio: Tensor, advantage: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's loss for each token, with a second clip that bounds it where the advantage is negative; and its metrics."""
    log_ratio = log_ratio.clamp(-20, 20)
    ratio = log_ratio.exp()
    unclipped = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - clip_low, 1 + clip_high)
    pessimistic = torch.maximum(unclipped, clipped)
    bound = -advantage * dual_clip
    bounded = (advantage < 0) & (pessimistic > bound)
    loss = torch.where(bounded, bound, pessimistic)
    return loss, {
        "pg_loss": loss,
        "pg_clipfrac": clipped > unclipped,
        "pg_clipfrac_lower": bounded,
        "ppo_kl": -log_ratio,
    }


def low_variance_kl(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """The k3 estimate of KL(policy ‖ reference) at each sampled token."""
    log_ratio = (reference_logprob - logprob).clamp(-20, 20)
    return (log_ratio.expm1() - log_ratio).clamp(-10, 10)


@dataclass(frozen=True)
class PolicyLoss:
    settings: AlgorithmSettings

    @property
    def needs(self) -> frozenset[Column]:
        """The columns that it reads, apart from the policy's own old log-probabilities."""
        reference = [Column.REFERENCE_LOGPROB] if self.settings.kl_coef else []
        return frozenset([Column.MASK, Column.ADVANTAGE, *reference])

    def __call__(self, logprob: Tensor, entropy: Tensor, columns: Columns, num_tokens: int) -> Loss:
        """`num_tokens` counts the whole mini-batch, so how that is split cannot change the gradient."""
        settings, mask = self.settings, columns[Column.MASK]

        def masked(values: Tensor) -> Tensor:
            # Selected, not multiplied, and before any arithmetic: a NaN in the padding would survive either.
            return torch.where(mask, values, 0)

        logprob = masked(logprob)
        token_loss, metrics = clipped_loss(
            logprob - masked(columns[Column.OLD_LOGPROB]),
            masked(columns[Column.ADVANTAGE]),
            settings.clip_low,
            settings.clip_high,
            settings.dual_clip,
        )
        if settings.kl_coef:
            metrics["kl_loss"] = low_variance_kl(logprob, masked(columns[Column.REFERENCE_LOGPROB]))
            token_loss = token_loss + settings.kl_coef * metrics["kl_loss"]
        if settings.entropy_coef:
            token_loss = token_loss - settings.entropy_coef * masked(entropy)
        totals = {name: masked(values.detach()).sum() for name, values in metrics.items()}
        return Loss(masked(token_loss).sum() / max(num_tokens, 1), totals)
