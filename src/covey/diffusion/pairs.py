"""Offline DPO's data in the place of a sampler and a scorer: each row is a chosen and a rejected latent."""

import io
import math
from typing import Any

import torch
from torch import Tensor

from covey.diffusion.families import Family, Text
from covey.diffusion.prompts import Prompt
from covey.diffusion.samples import DiffusionGroup, DiffusionSample
from covey.errors import UserError
from covey.types import Column, Draw, Failure, Group, Row, Score, Weights

_SIDES = {"win": 1.0, "lose": 0.0}  # each with its default score


class Pairs:
    def __init__(self, family: Family) -> None:
        vae = family.source.skeleton("vae").config
        self._family, self._channels = family, vae.get("latent_channels") or vae.z_dim

    async def sample(self, draw: Draw) -> DiffusionGroup:
        return Group(draw, self.read(draw.row), {Column.MASK: torch.ones(2, 1, dtype=torch.bool)})

    async def score(self, group: DiffusionGroup) -> list[Score | Failure]:
        return [Score(value) for value in scores_of(group.draw.row)]

    def load(self, weights: Weights) -> None:
        """The data does not depend on the policy."""

    def release(self) -> None:
        """It holds nothing on the device."""

    def read(self, row: Row) -> list[DiffusionSample]:
        chosen, rejected = (_tensor(row, f"img_{side}_latents", 3 + self._family.is_video) for side in _SIDES)
        if chosen.shape != rejected.shape or len(chosen) != self._channels:
            raise UserError(
                f"{row.place}: the latents have shapes {list(chosen.shape)} and {list(rejected.shape)}, but should "
                f"have one shape, with {self._channels} channels first. Encode both with this model's VAE."
            )
        has_negative = row.others.get("negative_prompt_embeds") is not None
        prompt = Prompt(self._text(row, ""), self._text(row, "negative_") if has_negative else None)
        words = self._family.render(row.messages)
        return [DiffusionSample(words, None, prompt, latent[None]) for latent in (chosen, rejected)]

    def _text(self, row: Row, prefix: str) -> Text:
        config, states = self._family.skeleton.config, _tensor(row, f"{prefix}prompt_embeds", 2)
        if states.shape[1] != (width := config.get("joint_attention_dim") or config.text_dim):
            raise UserError(f"{row.place}: {prefix}prompt_embeds should be {width} wide. Use this model's encoders.")
        if row.others.get(column := f"{prefix}prompt_embeds_mask") is not None:
            if len(mask := _tensor(row, column, 1).bool()) != len(states) or not mask.any():
                raise UserError(f"{row.place}: {column} should mark some of the {len(states)} tokens of its text.")
            states = states[mask]
        is_pooled = config.get("pooled_projection_dim")
        return Text(states, _tensor(row, f"{prefix}pooled_prompt_embeds", 1) if is_pooled else None)


def scores_of(row: Row) -> list[float]:
    given = [row.others.get(f"{side}_score") for side in _SIDES]
    win, lose = (default if score is None else score for score, default in zip(given, _SIDES.values(), strict=True))
    if not all(isinstance(score, int | float) and math.isfinite(score) for score in (win, lose)) or win < lose:
        raise UserError(f"{row.place}: win_score and lose_score should be numbers, the first no lower, not {given}.")
    return [float(win), float(lose)]


def _tensor(row: Row, column: str, num_dimensions: int) -> Tensor:
    value: Any = row.others.get(column)
    if value is None:
        raise UserError(f"{row.place} has no {column}. docs/diffusion.md lists the columns that offline DPO needs.")
    try:
        tensor = torch.load(io.BytesIO(value), "cpu", weights_only=True) if isinstance(value, bytes) else value
        tensor = torch.as_tensor(tensor).detach().float()
    except Exception:  # the loader and the converter each have their own
        raise UserError(
            f"{row.place}: {column} should be nested lists of numbers, or one tensor as torch.save's bytes."
        ) from None
    while tensor.ndim > num_dimensions and len(tensor) == 1:  # a batch of one
        tensor = tensor[0]
    if tensor.ndim != num_dimensions or not tensor.numel() or not tensor.isfinite().all():
        raise UserError(
            f"{row.place}: {column} should hold finite numbers in {num_dimensions} dimensions, "
            f"but has shape {list(tensor.shape)}, or is not finite."
        )
    return tensor
