"""DiffusionNFT and DPO, which learn from finished images, noised again as in pre-training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covey.algorithms.flow import Terms, image_mean
from covey.recipe.diffusion import AdvantageMode, DecaySchedule


def good_probability(advantage: Tensor, mode: AdvantageMode, advantage_clip: float) -> Tensor:
    advantage = advantage.clamp(-advantage_clip, advantage_clip)
    kept = {
        "continuous": advantage,
        "positive_only": advantage.clamp(min=0),
        "negative_only": advantage.clamp(max=0),
        "one_only": (advantage > 0).to(advantage.dtype),
        "binary": advantage.sign(),
    }[mode]
    return (0.5 + kept / (2 * advantage_clip)).clamp(0, 1)


def nft(
    velocity: Tensor,
    old: Tensor,
    clean: Tensor,
    noisy: Tensor,
    sigma: Tensor,
    probability: Tensor,
    *,
    beta: float,
    advantage_clip: float,
    min_weight: float,
) -> Terms:
    """A step from the old velocity should explain the good images, and the opposite step the bad ones."""

    def error(direction: int) -> Tensor:
        miss = noisy - sigma * (old + direction * beta * (velocity - old)) - clean
        return image_mean(miss.square()) / image_mean(miss.detach().abs()).clamp(min=min_weight)

    positive, negative = error(1), error(-1)
    losses = advantage_clip / beta * (probability * positive + (1 - probability) * negative)
    metrics = {
        "policy_loss": losses,
        "positive_loss": positive,
        "negative_loss": negative,
        "old_deviate": image_mean((velocity - old).square()),
        "reward_prob_mean": probability,
    }
    return Terms(losses, metrics)


def old_policy_decay(decay: float | DecaySchedule, step: int) -> float:
    if not isinstance(decay, str):
        return decay
    delayed = min(max(0.0075 * (step - 75), 0.0), 0.999)
    return {"copy": 0.0, "linear_to_0_5": min(step / 1000, 0.5), "delayed_linear_to_0_999": delayed}[decay]


def best_and_worst(rewards: Sequence[float]) -> list[int]:
    """A group's pair. Among ties, the first is chosen and the last rejected."""
    ranked = sorted(range(len(rewards)), key=lambda member: -rewards[member])
    return [ranked[0], ranked[-1]]


def dpo(velocity: Tensor, reference: Tensor, target: Tensor, beta: float) -> Terms:
    """Images alternate: chosen, then rejected. There is a term for each pair."""
    implicit = -beta / 2 * (image_mean((velocity - target).square()) - image_mean((reference - target).square()))
    chosen, rejected = implicit[0::2], implicit[1::2]
    losses = -torch.nn.functional.logsigmoid(chosen - rejected)
    rewards = {"rewards/chosen": chosen, "rewards/rejected": rejected, "rewards/margins": chosen - rejected}
    return Terms(losses, {"dpo_loss": losses, "implicit_acc": chosen > rejected, **rewards})
