"""Advantage estimators. Each is called once a step, with the arguments that it names.

`rewards`, `mask` and `values` are [responses, positions]. `groups` gives each response a label, which it shares with
the others to its prompt. An estimator returns one advantage for each response or for each position, and may return the
critic's targets with it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.algorithms.masked import masked, whiten
from covey.errors import UserError

EPSILON = 1e-6


def grpo(rewards: Tensor, groups: Tensor, normalize_by_std: bool) -> Tensor:
    def advantages(scores: Tensor) -> Tensor:
        centred = _centred(scores)
        deviation = centred.std(1, keepdim=True) if scores.shape[1] > 1 else 1
        return centred / (deviation + EPSILON) if normalize_by_std else centred

    return _by_group(advantages, groups, rewards.sum(1))


def rloo(rewards: Tensor, groups: Tensor) -> Tensor:
    """Against the mean of the others."""

    def advantages(scores: Tensor) -> Tensor:
        return _centred(scores) * scores.shape[1] / max(1, scores.shape[1] - 1)

    return _by_group(advantages, groups, rewards.sum(1))


def opo(rewards: Tensor, mask: Tensor, groups: Tensor) -> Tensor:
    """Against a mean that weighs each response by its length."""

    def advantages(scores: Tensor, lengths: Tensor) -> Tensor:
        centred = _centred(scores)
        baseline = (lengths * centred).sum(1, keepdim=True) / lengths.sum(1, keepdim=True).clamp(min=1)
        return centred - baseline if scores.shape[1] > 1 else scores

    return _by_group(advantages, groups, rewards.sum(1), mask.sum(1))


def grpo_passk(rewards: Tensor, groups: Tensor, normalize_by_std: bool) -> Tensor:
    """Only the best response counts, by its lead over the next."""

    def advantages(scores: Tensor) -> Tensor:
        if scores.shape[1] < 2:
            return torch.zeros_like(scores)
        lead = (scores - scores.topk(2).values[:, 1:]).clamp(min=0)
        return lead / (scores.std(1, keepdim=True) + EPSILON) if normalize_by_std else lead

    return _by_group(advantages, groups, rewards.sum(1))


def gpg(rewards: Tensor, groups: Tensor) -> Tensor:
    """Scaled up to make good the responses that scored 0."""
    scores = rewards.sum(1)
    return _by_group(_centred, groups, scores) * len(scores) / scores.count_nonzero().clamp(min=1)


def gdpo(
    outputs: Mapping[str, Tensor],
    mask: Tensor,
    groups: Tensor,
    output_weights: Mapping[str, float],
    normalize_by_std: bool,
) -> Tensor:
    """GRPO on each of several rewards apart, so that the one with the widest range does not drown the rest."""
    if missing := sorted(output_weights.keys() - outputs.keys()):
        raise UserError(
            f"algorithm.output_weights names {missing[0]}, but the reward function did not return that as a number for "
            f"every response. It returned {', '.join(outputs)}."
        )
    parts = [weight * grpo(outputs[name][:, None], groups, normalize_by_std) for name, weight in output_weights.items()]
    return whiten(torch.stack(parts).sum(0)[:, None] * mask, mask)


def reinforce_plus_plus_baseline(rewards: Tensor, mask: Tensor, groups: Tensor) -> Tensor:
    return whiten(_by_group(_centred, groups, rewards.sum(1))[:, None] * mask, mask)


def reinforce_plus_plus(rewards: Tensor, mask: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    returns = masked(_discounted_sums(rewards, mask, gamma), mask)
    return whiten(returns, mask), returns


def remax(rewards: Tensor, mask: Tensor, baseline: Tensor) -> tuple[Tensor, Tensor]:
    """Against the score of the greedy response to the same prompt."""
    returns = masked(rewards, mask).flip(1).cumsum(1).flip(1)
    return returns - baseline[:, None] * mask, returns


def gae(rewards: Tensor, mask: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """A response that was cut off is not bootstrapped: its score is all that it gets."""
    nearest_values = _discounted_sums(values, mask, discount=0)
    next_values = torch.nn.functional.pad(nearest_values[:, 1:], (0, 1))
    advantages = _discounted_sums(rewards + gamma * next_values - values, mask, gamma * lam)
    return whiten(advantages, mask), advantages + values


ESTIMATORS: dict[str, Callable[..., Any]] = {
    "grpo": grpo,
    "gae": gae,
    "rloo": rloo,
    "remax": remax,
    "opo": opo,
    "gpg": gpg,
    "gdpo": gdpo,
    "grpo_passk": grpo_passk,
    "reinforce_plus_plus": reinforce_plus_plus,
    "reinforce_plus_plus_baseline": reinforce_plus_plus_baseline,
}


def _centred(scores: Tensor) -> Tensor:
    """Each group's scores, less their mean. A lone member has no baseline, and keeps its score."""
    if scores.shape[1] < 2:
        return scores
    # Measured from a member, a tie is exactly 0. From the mean it is rounding error, which dividing would blow up.
    offsets = scores - scores[:, :1]
    return offsets - offsets.mean(1, keepdim=True)


def _by_group(function: Callable[..., Tensor], groups: Tensor, *columns: Tensor) -> Tensor:
    """Apply `function` to `columns` as [groups, members], once for all the groups of each size."""
    _, labels, sizes = groups.unique(return_inverse=True, return_counts=True)
    order, results = groups.argsort(stable=True), torch.empty_like(columns[0])
    for size in sizes.unique().tolist():
        members = order[sizes[labels[order]] == size].view(-1, size)
        results[members] = function(*(column[members] for column in columns))
    return results


def _discounted_sums(terms: Tensor, mask: Tensor, discount: float) -> Tensor:
    """At each position, the sum from there to the end. Masked positions add nothing, and do not discount."""
    totals, counts = terms.T.clone(memory_format=torch.contiguous_format).numpy(), mask.T.contiguous().numpy()
    total = np.zeros_like(totals[0])
    for position in reversed(range(len(totals))):  # in NumPy, where so small an operation costs a fraction as much
        totals[position] = total = np.where(counts[position], totals[position] + discount * total, total)
    return torch.from_numpy(totals).T.contiguous()
