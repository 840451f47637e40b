"""Tells the console what is going wrong in a run. Each thing is told once, unless it stops the run."""

import logging
from collections.abc import Mapping, Sequence

from covey.errors import RunError
from covey.recipe import Recipe
from covey.report.diagnoses import EXAMPLES, Diagnosis, Watch
from covey.report.settings import flatten
from covey.run.console import excerpt
from covey.run.folder import History, as_json
from covey.run.summaries import training_metrics
from covey.types import Group, Row, Sample, Score, T

logger = logging.getLogger(__name__)

STEPS_WITHOUT_SCORES = 3


class Alerts:
    def __init__(self, recipe: Recipe, history: History) -> None:
        """What held before a restart is told again only if it still does."""
        self._watch = Watch(flatten(as_json(recipe)))
        for step, values in history.items():
            self._watch.see(step, values)
        self._examples: dict[str, tuple[Row, Sample, Score]] = {}  # from the latest step
        self._steps_without_scores = 0
        self._told: set[str] = set()

    def check_groups(self, groups: Sequence[Group[T]]) -> None:
        for group in groups:
            if group.failures:
                self._warn(
                    "failure",
                    f"{group.failures[0].describe(group.draw.row)} "
                    "Such responses are left out, and counted in reward/failures.",
                )
        self._examples = {name: found for name in EXAMPLES if (found := _example(groups, name))}
        self._steps_without_scores = 0 if self._examples else self._steps_without_scores + 1
        if self._steps_without_scores >= STEPS_WITHOUT_SCORES:
            cause = next((failure.cause for group in groups for failure in group.failures), "it was aborted")
            raise RunError(
                f"No response was scored in {STEPS_WITHOUT_SCORES} steps in a row. For one of them, {cause}."
            )

    def check_metrics(self, step: int, values: Mapping[str, float]) -> None:
        for diagnosis in self._watch.see(step, values):
            if diagnosis.kind not in self._told:
                example = self._examples.get(diagnosis.example or "")
                shown = _shown(*example) if example else ""
                self._warn(diagnosis.kind, f"{diagnosis}{shown}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            logger.warning(message)


def diagnose_groups(recipe: Recipe, groups: Sequence[Group[T]]) -> list[Diagnosis]:
    """What a few scored groups show, by the rules that watch a run."""
    values = {name: stat.value for name, stat in training_metrics(groups).items()}
    return Watch(flatten(as_json(recipe))).glance(values)


def _example(groups: Sequence[Group[T]], name: str) -> tuple[Row, Sample, Score] | None:
    fits = EXAMPLES[name]
    for group in groups:
        for sample, score in zip(group.samples, group.scores, strict=True):
            if fits(score.details):
                return group.draw.row, sample, score
    return None


def _shown(row: Row, sample: Sample, score: Score) -> str:
    record = sample.record()
    return (
        f"\n  prompt:   {excerpt(record['input'])}"
        f"\n  response: {excerpt(str(record['output']))}"
        f"\n  expected: {excerpt(str(row.ground_truth))}"
        f"\n  reward:   {score.value:g}"
    )
