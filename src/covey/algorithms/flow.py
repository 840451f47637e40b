"""Policy gradients on denoising steps: FlowGRPO and its kin.

A loss here takes one step of each image in a micro-batch, and returns a term for each image. `log_ratio` is the step's
log-probability less the old policy's. `shift` is the mean squared distance between the two policies' means.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

STD_FLOOR = 1e-4


class Terms(NamedTuple):
    losses: Tensor
    metrics: dict[str, Tensor]  # each with a value for each image


def image_mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


def flow_advantages(rewards: Sequence[Tensor], repeats: int, normalize: bool, global_std: bool) -> list[Tensor]:
    """By group. Deviations count each reward `repeats` times, once for each trained step, as VeRL-Omni's do."""

    def deviation(values: Tensor) -> Tensor | float:
        return values.repeat(repeats).std() if len(values) > 1 else 1.0

    overall = deviation(torch.cat([*rewards]))
    # Measured from a member, a tied group's advantages are exactly 0, so its passes can be skipped.
    centred = [(group - group[:1]) - (group - group[:1]).mean() for group in rewards]
    if not normalize:
        return centred
    return [group / ((overall if global_std else deviation(group)) + STD_FLOOR) for group in centred]


def flow_grpo(log_ratio: Tensor, advantage: Tensor, clip: float, advantage_clip: float) -> Terms:
    ratio, advantage = log_ratio.exp(), advantage.clamp(-advantage_clip, advantage_clip)
    losses = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip, 1 + clip))
    higher, lower = ratio - 1 > clip, 1 - ratio > clip
    shares = {"pg_clipfrac": higher | lower, "pg_clipfrac_higher": higher, "pg_clipfrac_lower": lower}
    return Terms(losses, {"ppo_kl": -log_ratio, "ratio": ratio, **shares})


def grpo_guard(
    log_ratio: Tensor, shift: Tensor, advantage: Tensor, std: Tensor, delta: Tensor, clip: float, advantage_clip: float
) -> Terms:
    """The ratio is re-centred and scaled to be alike at every step. `std` and `delta` are the whole mini-batch's."""
    root_delta = delta.sqrt().mean()
    scale = root_delta * std.mean()
    losses, metrics = flow_grpo(scale * log_ratio + shift / (2 * scale), advantage, clip, advantage_clip)
    return Terms(losses / root_delta.square(), metrics | {"ppo_kl": -log_ratio})


def flow_dppo(log_ratio: Tensor, divergence: Tensor, advantage: Tensor, threshold: float) -> Terms:
    """In place of a clip: a step that has moved too far from the old policy is not pushed further that way."""
    ratio, far = log_ratio.exp(), divergence >= threshold
    dropped = far & (advantage * (ratio - 1) > 0)
    metrics = {
        "ppo_kl": -log_ratio,
        "approx_kl": log_ratio.square() / 2,
        "ratio": ratio,
        "kl_new_old": divergence,
        "kl_mask_fraction": far,
        "pos_rm_fraction": dropped & (advantage > 0),
        "neg_rm_fraction": dropped & (advantage < 0),
        "masked_fraction": dropped,
        "unmasked_fraction": ~dropped,
    }
    return Terms(torch.where(dropped, 0, -advantage * ratio), metrics)


def gaussian_kl(shift: Tensor, std: Tensor) -> Tensor:
    """For each element of a latent, between two steps that differ only in their means."""
    return shift / (2 * std.square())


def summarize(per_image: Mapping[str, Tensor]) -> dict[str, float]:
    """A mini-batch's metrics, under VeRL-Omni's names."""
    summary: dict[str, Tensor] = {}
    for name, values in per_image.items():
        values = values.double()
        if name in ("ratio", "kl_new_old"):
            summary |= {f"{name}_mean": values.mean(), f"{name}_min": values.min(), f"{name}_max": values.max()}
        else:
            summary[name] = values.mean()
    if len(ratio := per_image.get("ratio", torch.empty(0))) > 1:
        summary["ratio_std"] = ratio.double().std(correction=int("kl_new_old" not in per_image))
    return {name: value.item() for name, value in summary.items()}
