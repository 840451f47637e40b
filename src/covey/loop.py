"""The whole run, top to bottom."""

from covey.data.order import Plan
from covey.protocols import Roles
from covey.run import heap
from covey.run.checkpoints import Checkpoints
from covey.run.journal import Journal
from covey.run.profiling import Profiler
from covey.stats import Metrics, in_phase, merge, summed, timed
from covey.supply import Supply
from covey.types import T


def train(
    plan: Plan, roles: Roles[T], supply: Supply[T], journal: Journal, checkpoints: Checkpoints, profiler: Profiler
) -> None:
    def learn(step: int, metrics: list[Metrics]) -> None:
        with in_phase("gen"):  # the buffer times it, apart from the scoring that outlasts it
            groups, sampling_metrics = supply.for_training(journal.sampling)
        with timed("release", metrics):
            roles.release()
        for phase, annotator in roles.annotators:
            with timed(phase, metrics):
                groups = annotator.annotate(groups)
        with timed("record", metrics):
            metrics += [sampling_metrics, journal.record_training(step, groups)]
        with journal.dumping(step, groups), checkpoints.updating(step, metrics):
            if roles.critic:
                metrics.append(roles.critic.update(plan.cut(groups, step, for_critic=True), step))
            if plan.updates_policy(step):
                metrics.append(roles.policy.update(plan.cut(groups, step), step))
        with timed("update_weights", metrics):
            roles.sampler.load(roles.policy.weights())

    def validate(step: int, metrics: list[Metrics]) -> None:
        with timed("testing", metrics):
            metrics.append(journal.record_validation(step, supply.for_validation(journal.sampling)))
            roles.release()

    start = checkpoints.step
    metrics: list[Metrics] = []
    roles.sampler.load(roles.policy.weights())
    if plan.validates_at_start(start, journal.has_validated(start)):
        validate(start, metrics)
    checkpoints.offer(journal.log(start, merge(metrics)))

    for step in plan.steps_after(start):
        metrics = [{"training/global_step": summed(step)}]
        try:
            with profiler.watching(step), timed("step", metrics):
                learn(step, metrics)
            if step == start + 1:
                heap.settle()
            if plan.validates_after(step):
                validate(step, metrics)
        finally:
            # A step whose updates were made is logged, even if the run stops here: it will not be run again.
            with checkpoints.interrupts.held():
                values = journal.log(step, merge(metrics)) if checkpoints.step == step else {}
        checkpoints.offer(values)
