"""The settings for drawing responses, in training and in validation."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from covey.recipe.section import Section, steps_or

TopK = Annotated[NonNegativeInt, BeforeValidator(lambda value: 0 if value in (-1, None) else value)]
TopP = Annotated[float, Field(gt=0, le=1)]


class SamplingSettings(Section):
    n: PositiveInt = 5
    """Responses to each prompt."""
    max_response_length: PositiveInt = 512
    """In tokens, the end token included. It also applies in validation."""
    max_length: PositiveInt | None = None
    """A further limit, on a prompt and its response together."""
    ignore_eos: bool = False
    """Sample on past end tokens, up to the length limit."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, in the sampler and in the trainer."""
    top_k: TopK = 0
    """Sample among only this many likeliest tokens. 0 is off."""
    top_p: TopP = 1.0
    """Then among only the likeliest tokens that hold this share of the probability. 1 is off."""


class ValidationSettings(Section):
    before_training: bool = True
    """Validate before the first step."""
    every: Annotated[PositiveInt | Literal["epoch"] | None, steps_or("epoch")] = None
    """Validate every so many steps, or after each `epoch`."""
    after_training: bool = True
    """Validate after the last step."""
    only: bool = False
    """Validate once, from the checkpoint if there is one, and do not train."""
    n: PositiveInt = 1
    """Responses to each prompt."""
    temperature: NonNegativeFloat = 0.0
    """0 takes the likeliest token."""
    top_k: TopK = 0
    """As in `sampling`."""
    top_p: TopP = 1.0
    """As in `sampling`."""
    show: NonNegativeInt = 0
    """End the run by showing this many problems, with their first and last answers."""
