"""One denoising step, as a distribution over the next latent. Sampler and trainer both take it from here, in fp32."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.algorithms.flow import image_mean
from covey.recipe.diffusion import SdeType


class Transition(NamedTuple):
    mean: Tensor
    scale: Tensor  # of the noise, for each image
    normalized: bool  # or else the log-probability is just the squared distance, negated

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + per_image(self.scale, noise) * noise

    def logprob(self, following: Tensor) -> Tensor:
        """A mean over each latent's elements, not a sum."""
        distance = image_mean((following - self.mean).square())
        if not self.normalized:
            return -distance
        return -distance / (2 * self.scale.square()) - self.scale.log() - math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Schedule:
    """`steps` gives each image's own step. With a noise level of 0, every kind of step is Euler's."""

    sigmas: Tensor  # the noise fraction before each step, and a last 0
    kind: SdeType
    noise_level: float

    def delta(self, steps: Tensor) -> Tensor:
        return self.sigmas[steps] - self.sigmas[steps + 1]

    def std(self, steps: Tensor) -> Tensor:
        """What KL terms are measured in. For `sde`, it is the noise's scale without the root of the step's size."""
        sigma = self.sigmas[steps]
        if self.kind == "cps":
            return self.sigmas[steps + 1] * math.sin(self.noise_level * math.pi / 2)
        if self.kind == "dance_sde":
            return self.noise_level * self.delta(steps).sqrt()
        return self.noise_level * (sigma / (1 - torch.where(sigma == 1, self.sigmas[1], sigma))).sqrt()

    def euler(self, steps: Tensor, latents: Tensor, velocity: Tensor) -> Tensor:
        return latents - per_image(self.delta(steps), latents) * velocity

    def transition(self, steps: Tensor, latents: Tensor, velocity: Tensor) -> Transition:
        std, delta = self.std(steps), self.delta(steps)
        sigma, following = (per_image(self.sigmas[index], latents) for index in (steps, steps + 1))
        noise = latents + (1 - sigma) * velocity  # what the model takes the latent's noise to be
        if self.kind == "cps":
            kept = (following.square() - per_image(std, latents).square()).sqrt()
            return Transition((1 - following) * (latents - sigma * velocity) + kept * noise, std, normalized=False)
        variance = per_image(std, latents).square() if self.kind == "sde" else self.noise_level**2
        mean = self.euler(steps, latents, velocity + variance * noise / (2 * sigma))
        return Transition(mean, std * delta.sqrt() if self.kind == "sde" else std, normalized=True)


def per_image(values: Tensor, latents: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over its latent."""
    return values.view(-1, *[1] * (latents.ndim - 1))
