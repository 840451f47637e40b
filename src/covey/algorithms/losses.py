"""Each token's loss, before any reduction. A policy loss is called on micro-batches, with the arguments that it names.

Tensors are [responses, positions], and hold zeros where the mask is off.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.algorithms.masked import response_mean
from covey.recipe.algorithm import LossReduction

TokenLoss = tuple[Tensor, dict[str, Tensor]]  # with metrics for each token, which are logged as their means


def ppo(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> TokenLoss:
    """The clipped loss, with a second clip that bounds it where the advantage is negative."""
    log_ratio = (logprob - old_logprob).clamp(-20, 20)
    pessimistic, is_clipped = _clipped(log_ratio.exp(), advantage, clip_low, clip_high)
    bound = -advantage * dual_clip
    is_bounded = (advantage < 0) & (pessimistic > bound)
    return torch.where(is_bounded, bound, pessimistic), _metrics(log_ratio, is_clipped, is_bounded)


def gspo(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, mask: Tensor, clip_low: float, clip_high: float
) -> TokenLoss:
    """Clips the whole response's ratio, the geometric mean of its tokens'. Each token keeps its own gradient."""
    log_ratio = logprob - old_logprob
    shared = logprob - logprob.detach() + response_mean(log_ratio, mask).detach()
    loss, is_clipped = _clipped(shared.clamp(max=10).exp(), advantage, clip_low, clip_high)
    return loss, _metrics(log_ratio, is_clipped)


def cispo(logprob: Tensor, old_logprob: Tensor, advantage: Tensor, clip_low: float, clip_high: float) -> TokenLoss:
    """Clips the ratio as a weight, so that every token keeps a gradient."""
    log_ratio = (logprob - old_logprob).clamp(-20, 20).detach()
    weight = log_ratio.exp().clamp(1 - clip_low, 1 + clip_high)
    return -weight * advantage * logprob, _metrics(log_ratio, weight != log_ratio.exp())


def sapo(logprob: Tensor, old_logprob: Tensor, advantage: Tensor, tau_pos: float, tau_neg: float) -> TokenLoss:
    """A smooth gate in place of the clip."""
    log_ratio = (logprob - old_logprob).clamp(-20, 20)
    tau = torch.full_like(advantage, tau_neg).masked_fill(advantage > 0, tau_pos)
    return -advantage * 4 / tau * torch.sigmoid(tau * log_ratio.expm1()), _metrics(log_ratio)


def gpg(logprob: Tensor, advantage: Tensor) -> TokenLoss:
    """Plain REINFORCE."""
    return -advantage * logprob, {}


def geo_mean(
    logprob: Tensor,
    old_logprob: Tensor,
    advantage: Tensor,
    mask: Tensor,
    weights: Tensor,
    clip_low: float,
    clip_high: float,
) -> TokenLoss:
    """GMPO: the geometric mean of a response's ratios, each clipped in log space on the side where it would gain."""
    log_ratio, gains, loses = logprob - old_logprob, advantage > 0, advantage < 0
    clipped = gains * log_ratio.clamp(max=clip_high) + loses * log_ratio.clamp(min=-clip_low)
    ratio = response_mean(clipped + (weights + 1e-10).log(), mask).exp()
    is_outside = (log_ratio < -clip_low) | (log_ratio > clip_high)
    loss = (-response_mean(advantage, mask) * ratio).expand_as(logprob)
    return loss, _metrics(log_ratio, gains & is_outside, loses & is_outside)


class Traits(NamedTuple):
    """What covey may assume of a policy loss. The defaults are safe for any, and are those of a user's own."""

    reduction: LossReduction | None = None  # for one that is defined for each response, whatever the recipe's is
    # Whether the loss and its metrics are 0 wherever the advantage is. A tied group then takes no pass.
    ignores_ties: bool = False
    ratio_metrics: tuple[str, ...] = ("ppo_kl",)  # but for these, which are then means of the tokens that did run


POLICY_LOSSES: dict[str, tuple[Callable[..., Any], Traits]] = {
    "ppo": (ppo, Traits(ignores_ties=True)),
    "gspo": (gspo, Traits("seq-mean-token-mean", ignores_ties=True)),
    "cispo": (cispo, Traits(ignores_ties=True, ratio_metrics=("ppo_kl", "pg_clipfrac"))),
    "sapo": (sapo, Traits("seq-mean-token-mean", ignores_ties=True)),
    "gpg": (gpg, Traits(ignores_ties=True)),
    "geo_mean": (geo_mean, Traits("seq-mean-token-mean", ignores_ties=True)),
}


def value_loss(value: Tensor, old_value: Tensor, returns: Tensor, clip: float) -> TokenLoss:
    """Half the squared error, with no gain from moving more than `clip` away from the old value."""
    plain = (value - returns).square()
    clipped = (value.clamp(old_value - clip, old_value + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, {"vf_clipfrac": clipped > plain, "vpred_mean": value}


def _clipped(ratio: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    plain, clipped = -advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(plain, clipped), clipped > plain


def _metrics(log_ratio: Tensor, clipped: Tensor | None = None, lower: Tensor | None = None) -> dict[str, Tensor]:
    never = torch.zeros_like(log_ratio, dtype=torch.bool)
    return {
        "ppo_kl": -log_ratio,
        "pg_clipfrac": never if clipped is None else clipped,
        "pg_clipfrac_lower": never if lower is None else lower,
    }
