"""Every random choice about an image. Each follows from the seed, the draw and the member, never from a batch slot."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.recipe.diffusion import DenoisingSettings
from covey.seeds import stream
from covey.types import Draw


def normal(shape: Sequence[int], seed: int, *name: int | str) -> Tensor:
    return torch.from_numpy(stream(seed, *name).standard_normal(shape)).float()


def window_size(settings: DenoisingSettings) -> int:
    return settings.window or settings.steps - 1


def shared_window_start(settings: DenoisingSettings, step: int) -> int:
    """MixGRPO's, for all the images of a training step."""
    low, last = settings.window_range[0], settings.window_range[1] - window_size(settings)
    if settings.window_start == "progressive":
        return min(low + window_size(settings) * (step // settings.window_every), last)
    return random.Random(settings.window_seed + step).randint(low, last)


@dataclass(frozen=True)
class Chance:
    """For one draw, in one training step. In validation, every prompt and every step gets the same."""

    settings: DenoisingSettings
    shape: tuple[int, ...]
    seed: int
    draw: Draw
    step: int

    def first_latent(self, member: int) -> Tensor:
        if self.draw.validation:  # as the stock pipeline draws it from this seed
            return torch.randn(self.shape, generator=torch.Generator().manual_seed(self.seed + member))
        return normal(self.shape, self.seed, "latent", self.draw.index, 0 if self.settings.shared_noise else member)

    def window_start(self, member: int) -> int:
        settings = self.settings
        if not settings.window:
            return 0
        if settings.window_start != "image" and not self.draw.validation:
            return shared_window_start(settings, self.step)
        low, high = settings.window_range
        return int(stream(self.seed, "window", self._name, member).randint(low, high - settings.window + 1))

    def noise(self, member: int, position: int) -> Tensor:
        return normal(self.shape, self.seed, "noise", self._name, member, position)

    @property
    def _name(self) -> int | str:
        return "validation" if self.draw.validation else self.draw.index
