"""Running a sampler's noisy steps again, under another policy or with a gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.algorithms.flow import gaussian_kl, image_mean
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.memory import Passes
from covey.diffusion.samples import DiffusionGroup, DiffusionGroups, batches
from covey.diffusion.sde import Schedule
from covey.stats import Stat
from covey.types import Column

Place = tuple[slice, int]  # some members, and one position: an index into any of a group's columns


class Replayed(NamedTuple):
    place: Place
    steps: Tensor
    mean: Tensor
    logprob: Tensor


def steps_of(group: DiffusionGroup) -> Tensor:
    """The denoising step at each position of each member."""
    first = torch.tensor([sample.first_step for sample in group.samples], dtype=torch.long)
    return first[:, None] + torch.arange(group.columns[Column.MASK].shape[1])


@dataclass(frozen=True)
class Replay:
    denoiser: Denoiser
    schedule: Schedule
    guidance: float
    passes: Passes

    def run(self, group: DiffusionGroup, with_gradient: bool) -> Iterator[Replayed]:
        """One micro-batch at one position at a time. The shapes are the same with a gradient and without."""
        if not group.samples:
            return
        denoiser, prompt = self.denoiser, self.denoiser.place(group.samples[0].prompt)
        velocity_of = denoiser.velocity if with_gradient else denoiser.predict
        all_latents, all_steps = group_latents(group).to(denoiser.device), steps_of(group).to(denoiser.device)
        for members in batches(len(group.samples), self.passes.batch_size):
            for position in range(all_steps.shape[1]):
                steps = all_steps[members, position]
                latents, following = (all_latents[members, at].contiguous() for at in (position, position + 1))
                velocity = velocity_of(latents, self.schedule.sigmas[steps], prompt, self.guidance)
                transition = self.schedule.transition(steps, latents, velocity)
                yield Replayed((members, position), steps, transition.mean, transition.logprob(following))

    def columns(self, group: DiffusionGroup) -> tuple[Tensor, Tensor]:
        """The means and the log-probabilities."""
        means, logprobs = empty_columns(group)
        for replayed in self.run(group, with_gradient=False):
            means[replayed.place], logprobs[replayed.place] = replayed.mean.cpu(), replayed.logprob.cpu()
        return means, logprobs


def group_latents(group: DiffusionGroup) -> Tensor:
    return torch.stack([sample.latents for sample in group.samples if sample.latents is not None])


def empty_columns(group: DiffusionGroup) -> tuple[Tensor, Tensor]:
    return torch.empty_like(group.columns[Column.SAMPLER_MEAN]), torch.empty_like(group.columns[Column.SAMPLER_LOGPROB])


class Reference:
    """Also logs how far the policy has moved from it, whether or not that enters the loss."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def annotate(self, groups: DiffusionGroups) -> list[DiffusionGroup]:
        return [group if Column.REFERENCE_MEAN in group.columns else self._annotate(group) for group in groups]

    def _annotate(self, group: DiffusionGroup) -> DiffusionGroup:
        means, _ = self._replay.columns(group)
        shift = image_mean((group.columns[Column.SAMPLER_MEAN] - means).square().flatten(0, 1))
        kl = gaussian_kl(shift, self._replay.schedule.std(steps_of(group).flatten()).cpu())
        metrics = {"actor/reference_kl": Stat(kl.sum().item(), len(kl))}
        return group.with_columns({Column.REFERENCE_MEAN: means}).with_metrics(metrics)
