"""The settings for steps and updates: their sizes, the optimiser and the critic."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from covey.recipe.algorithm import LossReduction
from covey.recipe.section import Section, Share

Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Section):
    prompts_per_step: PositiveInt = 128
    """Prompts sampled in each step."""
    prompts_per_update: PositiveInt | None = None
    """Prompts in each mini-batch. By default, the whole step's."""
    passes: PositiveInt = 1
    """Times that a step goes through its mini-batches."""
    reshuffle: bool = False
    """Deal the groups into new mini-batches for each pass."""
    epochs: PositiveInt = 1
    """Times that the run goes through the rows. Those left over from an epoch's last full step are not drawn."""
    steps: PositiveInt | None = None
    """Run exactly this many steps, however many epochs that takes."""
    max_epochs: PositiveInt | None = None
    """End after this many epochs even so. The rate's schedule still counts `steps`."""
    filter_by: str | None = None
    """DAPO's filter: replace groups whose responses all tie on this output of the reward, such as `acc` or `reward`."""
    max_filter_rounds: PositiveInt = 50
    """Stop the run if this many batches of prompts do not fill one step."""
    max_lag: NonNegativeInt = 0
    """Sample [ahead of training](scaling.md#asynchronous-training), with weights up to this many steps old."""
    step_function: str | None = None
    """Your own [step](reference/python.md#your-own-step), as `file.py:name` or `package.module:name`."""


class OptimizerSettings(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate, at its peak."""
    schedule: Literal["constant", "cosine"] = "constant"
    """What the rate does after warming up. It changes once a step, not once an update."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises over this many steps, from 0 in the first."""
    warmup_ratio: Share = 0.0
    """The same as a share of the run, if `warmup_steps` is 0."""
    min_lr_ratio: Share = 0.0
    """The share of `lr` that `cosine` falls to."""
    cycles: PositiveFloat = 0.5
    """Periods of the cosine in the run."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """Applies to every parameter."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are scaled down to this norm. Null is off."""
    master_weights: bool = True
    """Keep weights, gradient sums and moments in fp32 beside a bf16 model. Off saves memory and loses small updates."""
    max_skipped_updates: PositiveInt = 5
    """An update whose gradient is not finite is skipped. This many in a row stop the run."""


class CriticSettings(Section):
    enabled: bool | None = None
    """Train a critic. By default, only for `algorithm.advantage=gae`."""
    path: str | None = None
    """The model that it starts from, with a new value head unless it has one. By default, `model.path`."""
    config_options: dict[str, Any] | None = None
    """As in `model`. By default, those if it starts from `model.path`, and else none."""
    clip: PositiveFloat = 0.5
    """The value loss is clipped at this distance from the values that the step began with."""
    warmup_steps: NonNegativeInt = 0
    """The policy is not updated in this many first steps."""
    prompts_per_update: PositiveInt | None = None
    """By default, as in `train`."""
    passes: PositiveInt | None = None
    """By default, as in `train`."""
    reshuffle: bool | None = None
    """By default, as in `train`."""
    reduction: LossReduction | None = None
    """By default, as in `algorithm`."""


class CriticOptimizerSettings(OptimizerSettings):
    lr: NonNegativeFloat = 1e-5
    """The critic's learning rate, at its peak."""
