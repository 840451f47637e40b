"""The settings for what a run leaves behind: its folder, its checkpoints, and what trackers get."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from covey.recipe.section import Section, steps_or

Tracker = Literal["file", "tensorboard", "wandb", "mlflow", "swanlab"]
Trackers = Annotated[list[Tracker], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


class RunSettings(Section):
    dir: str | None = None
    """The run folder. By default, a new one in `runs/`, named after the recipe."""
    name: str = "run"
    """Names the default run folder, and the run in trackers. A recipe file gives its own name."""
    reuse_dir: bool = False
    """If `dir` holds a run that is not resumed, move that into `earlier-<n>/`. `checkpoint.every` implies this."""
    trackers: Trackers = []
    """Where else the metrics go."""
    project: str = "covey"
    """The project in trackers."""
    tracked_samples: NonNegativeInt = 0
    """Send trackers this many responses from each validation."""
    dump_samples: bool = True
    """Write every response to the run folder."""
    dump_every: PositiveInt = 1
    """Write the training responses of only every so many steps."""
    samples_dir: str | None = None
    """Write the training responses here instead, even if `dump_samples` is off."""
    validation_dir: str | None = None
    """The same for validation."""
    save_model: bool = True
    """Write the model to the run folder when the run ends or is stopped."""
    max_sampler_kl: PositiveFloat = 0.01
    """Warn if the KL from the sampler to the trainer, `rollout_corr/k3_kl`, is over this."""
    profile_step: PositiveInt | None = None
    """Write a profiler trace of this step to the run folder. Step 1 compiles, so pick a later one."""


class CheckpointSettings(Section):
    every: Annotated[PositiveInt | Literal["epoch", "end"] | None, steps_or("epoch", "end")] = None
    """Save every so many steps or each `epoch`, and after the last step. `end` saves only then."""
    keep: PositiveInt | None = None
    """Keep only this many of the newest."""
    best: str | None = None
    """Also save and keep the step at which this validation metric was highest or, for a loss, lowest."""
    export: bool = False
    """Put a model that Transformers loads in each, at `actor/huggingface`."""
    resume: str = "auto"
    """`auto` goes on from the run folder's latest, if it has one. `never` does not. Or a `global_step_<s>` folder."""
    grace_seconds: PositiveFloat = 300.0
    """After a signal, how long finishing the step's updates and saving may take."""
