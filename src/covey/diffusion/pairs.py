"""Offline DPO's data in the place of a sampler and a scorer: each row is a chosen and a rejected latent."""

import io
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey.diffusion.families import Family, Text
from covey.diffusion.prompts import Prompt
from covey.diffusion.samples import DiffusionGroup, DiffusionSample
from covey.errors import UserError
from covey.recipe.diffusion import DenoisingSettings
from covey.types import Column, Draw, Failure, Group, Row, Score, Weights

_SIDES = {"win": 1.0, "lose": 0.0}  # each with its default score


class Pairs:
    def __init__(self, family: Family) -> None:
        self._family, self._pooled_width = family, family.skeleton.config.get("pooled_projection_dim")

    async def sample(self, draw: Draw) -> DiffusionGroup:
        return Group(draw, self.read(draw.row), {Column.MASK: torch.ones(2, 1, dtype=torch.bool)})

    async def score(self, group: DiffusionGroup) -> list[Score | Failure]:
        return [Score(value) for value in _scores(group.draw.row)]

    def pause(self) -> None:
        """It never uses the device."""

    def load(self, weights: Weights) -> None:
        """The data does not depend on the policy."""

    def release(self) -> None:
        """It holds nothing on the device."""

    def check(self, rows: Sequence[Row]) -> None:
        """Only the first row's tensors are read, since reading them all would take as long as an epoch."""
        needed = ["img_win_latents", "img_lose_latents", "prompt_embeds"]
        for row in rows:
            _scores(row)
            for column in [*needed, "pooled_prompt_embeds"] if self._pooled_width else needed:
                _value(row, column)
        self.read(rows[0])

    def read(self, row: Row) -> list[DiffusionSample]:
        chosen, rejected = (self._latent(row, f"img_{side}_latents") for side in _SIDES)
        if chosen.shape != rejected.shape:
            raise UserError(f"{row.place}: the latents have two shapes, {[*chosen.shape]} and {[*rejected.shape]}.")
        has_negative = row.others.get("negative_prompt_embeds") is not None
        prompt = Prompt(self._text(row, ""), self._text(row, "negative_") if has_negative else None)
        words = self._family.render(row.messages)
        return [DiffusionSample(words, None, prompt, latent[None]) for latent in (chosen, rejected)]

    def _latent(self, row: Row, column: str) -> Tensor:
        family = self._family
        latent = _tensor(row, column, 3 + family.is_video)
        height, width = (side * family.pixels_per_latent for side in latent.shape[-2:])
        try:
            channels = family.latent_shape(DenoisingSettings(height=height, width=width))[0]
        except UserError:
            raise UserError(
                f"{row.place}: {column} is of {width} x {height} pixels, which this model cannot draw. Resize the pair."
            ) from None
        if len(latent) != channels:
            raise UserError(f"{row.place}: {column} should have {channels} channels first. Use this model's VAE.")
        return latent

    def _text(self, row: Row, prefix: str) -> Text:
        config = self._family.skeleton.config
        states = _embedding(row, f"{prefix}prompt_embeds", 2, config.get("joint_attention_dim") or config.text_dim)
        if row.others.get(column := f"{prefix}prompt_embeds_mask") is not None:
            if len(mask := _tensor(row, column, 1).bool()) != len(states) or not mask.any():
                raise UserError(f"{row.place}: {column} should mark some of the {len(states)} tokens of its text.")
            states = states if self._family.sees_padding else states[mask]
        width = self._pooled_width
        return Text(states, _embedding(row, f"{prefix}pooled_prompt_embeds", 1, width) if width else None)


def _scores(row: Row) -> list[float]:
    given = [row.others.get(f"{side}_score") for side in _SIDES]
    win, lose = (default if score is None else score for score, default in zip(given, _SIDES.values(), strict=True))
    if not all(isinstance(score, int | float) and math.isfinite(score) for score in (win, lose)) or win < lose:
        raise UserError(f"{row.place}: win_score and lose_score should be numbers, the first no lower, not {given}.")
    return [float(win), float(lose)]


def _embedding(row: Row, column: str, num_dimensions: int, width: int) -> Tensor:
    if (tensor := _tensor(row, column, num_dimensions)).shape[-1] != width:
        raise UserError(f"{row.place}: {column} should be {width} wide. Use this model's encoders.")
    return tensor


def _value(row: Row, column: str) -> Any:
    if row.others.get(column) is None:
        raise UserError(f"{row.place} has no {column}. docs/reference/formats.md lists offline DPO's columns.")
    return row.others[column]


def _tensor(row: Row, column: str, num_dimensions: int) -> Tensor:
    value = _value(row, column)
    try:
        tensor = torch.load(io.BytesIO(value), "cpu", weights_only=True) if isinstance(value, bytes) else value
        tensor = torch.as_tensor(tensor).detach().float()
    except Exception:  # the loader and the converter each have their own
        raise UserError(
            f"{row.place}: {column} should be nested lists of numbers, or one tensor as torch.save's bytes."
        ) from None
    while tensor.ndim > num_dimensions and 1 in tensor.shape[:2]:  # a batch of one, or an image's one frame
        tensor = tensor.squeeze(tensor.shape.index(1))
    if tensor.ndim != num_dimensions or not tensor.numel() or not tensor.isfinite().all():
        raise UserError(
            f"{row.place}: {column} should hold finite numbers in {num_dimensions} dimensions, "
            f"but has shape {list(tensor.shape)}, or is not finite."
        )
    return tensor
