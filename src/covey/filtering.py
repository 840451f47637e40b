"""DAPO's filter: a step draws on until it has enough groups that teach something."""

from typing import Any

from covey.errors import RunError, UserError
from covey.recipe.training import TrainSettings
from covey.step import Step
from covey.types import Group, Score


def varied_groups(step: Step, settings: TrainSettings, output: str) -> list[Group[Any]]:
    """The next groups whose responses differ in this `output` of the reward."""
    kept: list[Group[Any]] = []
    for num_batches in range(1, settings.max_filter_rounds + 1):
        kept += [group for group in step.sample(step.draw()) if _varies(group, output)]
        if len(kept) >= settings.prompts_per_step:
            num_drawn = num_batches * settings.prompts_per_step
            step.log("train/num_gen_batches", num_batches)
            step.log("reward/filtered_groups", (num_drawn - len(kept)) / num_drawn)
            return kept[: settings.prompts_per_step]
    raise RunError(
        f"In {settings.max_filter_rounds} batches of prompts, only {len(kept)} groups had responses that differ in "
        f"{output}, and a step needs {settings.prompts_per_step}. The problems are too easy or too "
        "hard for this model, or the reward never varies. To go on drawing, raise train.max_filter_rounds."
    )


def _varies(group: Group[Any], output: str) -> bool:
    """A group of one has nothing to tie with, and stays."""
    return len(group.scores) == 1 or len({_output(score, output) for score in group.scores}) > 1


def _output(score: Score, name: str) -> float | str:
    outputs = {"score": score.value, **score.details, "reward": score.value}
    if name not in outputs:
        raise UserError(f"train.filter_by is {name}, but the reward's outputs are {', '.join(outputs)}.")
    return outputs[name]
