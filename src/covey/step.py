"""One step of a run: what its function may call. That is `draw`, `sample` and `update`, and the rest are optional.

Whatever order the calls come in, the sampler is paused while the trainer runs, and going again before it is asked for
anything. The update comes last, because a checkpoint holds the position in the data as it was then.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from covey.data.order import Plan
from covey.errors import UserError
from covey.groups import check_groups, listed
from covey.protocols import Annotator, Roles
from covey.run.checkpoints import Checkpoints
from covey.run.journal import Journal
from covey.run.summaries import lag_metrics
from covey.stats import Metrics, in_phase, summed, timed
from covey.supply import Supply
from covey.types import Column, Draw, Group


@dataclass(frozen=True)
class Run:
    """What a step works with."""

    plan: Plan
    roles: Roles[Any]
    supply: Supply[Any]
    journal: Journal
    checkpoints: Checkpoints


@dataclass(frozen=True)
class Report:
    """It fills as the step goes, so that one that is stopped after its update can still be logged."""

    parts: list[Metrics] = field(default_factory=list)  # to be merged
    logged: Metrics = field(default_factory=dict)  # by the step's function. These replace any of the same name


class Step:
    """What the function given to `covey.train(step=...)` is called with. It must call `update` once."""

    def __init__(self, number: int, run: Run, report: Report) -> None:
        self._number, self._run, self._report = number, run, report
        self._is_paused = self._has_updated = self._is_over = False

    @property
    def number(self) -> int:
        """It counts from 1, across restarts."""
        return self._number

    def draw(self) -> list[Draw]:
        """The next `train.prompts_per_step` prompts. Each call moves on through the data."""
        self._check_order("draw")
        return self._run.supply.next_draws()

    def sample(self, draws: Iterable[Draw]) -> list[Group[Any]]:
        """A scored group for each draw, in their order. A draw that is given again gets new samples."""
        self._check_order("sample")
        if not (draws := _checked_draws(draws)):
            return []
        if self._is_paused:
            self._resume_sampler()
        with in_phase("gen"):  # the buffer times it, apart from the scoring that outlasts it
            groups, timing = self._run.supply.for_training(draws, self._number, self._run.journal.sampling)
        self._report.parts.append(timing)
        return groups

    def annotate(self, groups: Iterable[Group[Any]]) -> list[Group[Any]]:
        """Fill every column that the recipe's update needs, up to the advantages. Filled ones are left as they are."""
        return self._annotated(groups, self._run.roles.annotators, "annotate")

    def update(self, groups: Iterable[Group[Any]]) -> None:
        """Annotate the groups, and train the policy and any critic on them, in the recipe's mini-batches."""
        if not (groups := self._annotated(groups, self._run.roles.annotators, "update")):
            raise UserError("step.update was given no groups. Sample more, or pass some with advantages of 0.")
        run, step, metrics = self._run, self._number, self._report.parts
        self._has_updated = True
        with timed("record", metrics):
            metrics.append(run.journal.record_training(step, groups, run.roles.scores_training))
            if run.plan.recipe.train.max_lag or run.plan.recipe.train.step_function:  # which may keep old groups
                metrics.append(lag_metrics(*run.supply.lags(groups)))
        with run.journal.dumping(step, groups), run.checkpoints.updating(step, metrics):
            if run.roles.critic:
                metrics.append(run.roles.critic.update(run.plan.cut(groups, step, for_critic=True), step))
            if run.plan.updates_policy(step):
                metrics.append(run.roles.policy.update(run.plan.cut(groups, step), step))
        self._resume_sampler()

    def log(self, name: str, value: SupportsFloat) -> None:
        """Report a metric of this step. It replaces any of the same name, covey's own included."""
        self._check_not_over("log")
        self._report.logged[name] = summed(_checked_number(name, value))

    @property
    def policy(self) -> Annotator[Any]:
        """Its `annotate(groups)` fills `Column.OLD_LOGPROB` and, for text, `Column.ENTROPY`."""
        return _Model(self, "old_log_prob", self._run.roles.policy)

    @property
    def reference(self) -> Annotator[Any]:
        """Its `annotate(groups)` fills `Column.REFERENCE_LOGPROB` or, for diffusion, `Column.REFERENCE_MEAN`."""
        if self._run.roles.reference is None:
            raise UserError(
                "This run has no step.reference. It has one if algorithm.kl_coef or kl_penalty.coef is above 0, "
                "unless diffusion.method is nft or dpo. A supervised run has one only for dpo."
            )
        return _Model(self, "ref", self._run.roles.reference)

    @property
    def critic(self) -> Annotator[Any]:
        """Its `annotate(groups)` fills `Column.VALUE`."""
        if self._run.roles.critic is None:
            raise UserError("This run has no step.critic. Set critic.enabled=true.")
        return _Model(self, "values", self._run.roles.critic)

    def _annotated(
        self, groups: Iterable[Group[Any]], annotators: Sequence[tuple[str, Annotator[Any]]], method: str
    ) -> list[Group[Any]]:
        self._check_order(method)
        if not (groups := self._checked(groups, method)):
            return []
        self._pause_sampler()
        # Not the mask, which the sampler correction narrows.
        given = [{name: g.columns[name] for name in g.columns.keys() - {Column.MASK}} for g in groups]
        for phase, annotator in annotators:
            with timed(phase, self._report.parts):
                filled = annotator.annotate(groups)
            groups = [group.with_columns(its_own) for group, its_own in zip(filled, given, strict=True)]
        return groups

    def _pause_sampler(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            with timed("release", self._report.parts):
                self._run.roles.sampler.pause()
                self._run.roles.release()

    def _resume_sampler(self) -> None:
        with timed("update_weights", self._report.parts):
            self._report.parts.append(load_sampler(self._run))
        self._is_paused = False

    def _checked(self, groups: Iterable[Group[Any]], method: str) -> list[Group[Any]]:
        groups = listed(groups, Group, method)
        check_groups(groups, method)
        if groups and Column.WEIGHT in groups[0].columns and not self._run.plan.recipe.correction.weights:
            raise UserError(
                "The loss reads Column.WEIGHT only if correction.weights is set. Multiply the advantages instead."
            )
        return self._run.supply.told_apart(groups)

    def _check_order(self, method: str) -> None:
        self._check_not_over(method)
        if self._has_updated:
            raise UserError(
                f"Step {self._number} called {method} after its update, when only step.log may follow. A step calls "
                "update once: for several optimiser steps, set train.prompts_per_update or train.passes."
            )

    def _check_not_over(self, method: str) -> None:
        if self._is_over:
            raise UserError(f"{method} was called on step {self._number}, which is over. Use the present step.")


StepFunction = Callable[[Step], object]


def take_step(function: StepFunction, number: int, run: Run, report: Report) -> None:
    step = Step(number, run, report)
    function(step)
    step._is_over = True
    if run.checkpoints.step != number:
        raise UserError(f"The step function returned from step {number} with no update. It must call step.update.")
    run.supply.end_step()


def load_sampler(run: Run) -> Metrics:
    weights = run.roles.policy.weights()
    run.supply.note_version(weights.version)
    return run.roles.sampler.load(weights) or {}


@dataclass(frozen=True)
class _Model:
    """A role with weights, as a step's function sees it."""

    step: Step
    phase: str
    role: Annotator[Any]

    def annotate(self, groups: Iterable[Group[Any]]) -> list[Group[Any]]:
        return self.step._annotated(groups, [(self.phase, self.role)], "annotate")


def _checked_draws(draws: Iterable[Draw]) -> list[Draw]:
    draws = listed(draws, Draw, "sample")
    if wrong := [draw for draw in draws if not isinstance(draw.n, int) or draw.n < 1 or draw.validation]:
        raise UserError(
            f"step.sample was given a draw with n={wrong[0].n!r} and validation={wrong[0].validation}. "
            "It takes training draws, each for a whole number of samples, 1 or more."
        )
    return draws


def _checked_number(name: str, value: SupportsFloat) -> float:
    try:
        number = value if type(value) is int else float(value)
    except (TypeError, ValueError, RuntimeError):  # the last is torch's, for a tensor of many
        number = math.nan
    if not isinstance(name, str) or not math.isfinite(number):
        raise UserError(f"step.log takes a name and one finite number, but was given {name!r} and {value!r:.80}.")
    return number
