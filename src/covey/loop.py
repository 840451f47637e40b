"""The whole run, top to bottom. `step.py` has what each of a step's calls does."""

from collections.abc import Iterator
from contextlib import contextmanager

from covey.errors import WorkerError
from covey.filtering import varied_groups
from covey.recipe.training import TrainSettings
from covey.run import heap
from covey.run.profiling import Profiler
from covey.stats import Metrics, merge, summed, timed
from covey.step import Report, Run, Step, StepFunction, load_sampler, take_step


def train(run: Run, function: StepFunction, profiler: Profiler) -> None:
    """From the start, or from the step that was restored. `function` is `built_in_step`, or the user's own."""
    start = run.checkpoints.step
    with placing_faults(f"Before step {start + 1}"):
        load_sampler(run)
        metrics: list[Metrics] = []
        if run.plan.validates_at_start(start, run.journal.has_validated(start)):
            _validate(run, start, metrics)
        run.checkpoints.offer(run.journal.log(start, merge(metrics)))

    for step in run.plan.steps_after(start):
        report = Report([{"training/global_step": summed(step), "training/epoch": summed(run.supply.epoch)}])
        with placing_faults(f"In step {step}"):
            try:
                with profiler.watching(step), timed("step", report.parts):
                    take_step(function, step, run, report)
                if step == start + 1:
                    heap.settle()
                if run.plan.validates_after(step):
                    _validate(run, step, report.parts)
            finally:
                values = _log(run, step, report)
            run.checkpoints.offer(values)


def built_in_step(settings: TrainSettings, step: Step) -> None:
    groups = varied_groups(step, settings, settings.filter_by) if settings.filter_by else step.sample(step.draw())
    step.update(groups)


def _validate(run: Run, step: int, metrics: list[Metrics]) -> None:
    with timed("testing", metrics):
        groups = run.supply.for_validation(run.journal.sampling)
        for evaluator in run.roles.evaluators:
            groups = evaluator.annotate(groups)
        metrics.append(run.journal.record_validation(step, groups))
        if not run.supply.is_ahead:
            run.roles.release()


def _log(run: Run, step: int, report: Report) -> dict[str, float]:
    """A step whose updates were made is logged even if the run is stopping, since it will not be run again."""
    with run.checkpoints.interrupts.held():
        return run.journal.log(step, merge(report.parts) | report.logged) if run.checkpoints.step == step else {}


@contextmanager
def placing_faults(when: str) -> Iterator[None]:
    """The workers know which of them failed, and in which call, but not how far the run had come."""
    try:
        yield
    except WorkerError as error:
        raise WorkerError(f"{when}: {error}") from error
