"""The whole run, top to bottom."""

from covey.buffer import Buffer
from covey.data.order import Plan
from covey.protocols import Roles
from covey.run.journal import Journal
from covey.stats import Metrics, merge, summed, timed
from covey.types import Draw, Group, T


def train(plan: Plan, roles: Roles[T], buffer: Buffer[T], journal: Journal) -> None:
    def collect(draws: list[Draw], metrics: list[Metrics]) -> list[Group[T]]:
        with journal.sampling(draws) as on_group:
            groups, timing = buffer.take(draws, on_group)
        roles.sampler.release()
        metrics.append(timing)
        return groups

    def validate(step: int, metrics: list[Metrics]) -> None:
        if plan.validates_after(step):
            with timed("testing", metrics):
                metrics.append(journal.record_validation(step, collect(plan.validation_draws(), metrics=[])))

    metrics: list[Metrics] = []
    validate(0, metrics)
    journal.log(0, merge(metrics))

    for step in range(1, plan.num_steps + 1):
        metrics = [{"training/global_step": summed(step), "training/epoch": summed(plan.epoch(step))}]
        with timed("step", metrics):
            groups = collect(plan.draws(step), metrics)
            for phase, annotator in roles.annotators.items():
                with timed(phase, metrics):
                    groups = annotator.annotate(groups)
            metrics.append(roles.policy.update(plan.cut(groups), step))
            with timed("update_weights", metrics):
                roles.sampler.load(roles.policy.weights())
            metrics.append(journal.record_training(step, groups))
        try:
            validate(step, metrics)
        finally:
            journal.log(step, merge(metrics))
