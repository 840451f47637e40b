"""The role that learns what a response will score, from the state before each of its tokens."""

from collections.abc import Callable, Sequence
from pathlib import Path

from covey.algorithms.objectives import ValueLoss
from covey.stats import Metrics, Stat, merge, prefixed, timed
from covey.text.passes import MicroBatched, TextGroups
from covey.text.samples import TextSample
from covey.text.saving import ModelFiles
from covey.training.learner import BaseLearner
from covey.training.optimizer import Optimizer
from covey.types import Column, Group, State


class Critic(BaseLearner):
    def __init__(
        self,
        model: MicroBatched,
        optimizer: Optimizer,
        schedule: Callable[[int], float],
        loss: ValueLoss,
        files: ModelFiles,
    ) -> None:
        super().__init__(optimizer)
        self.model = model
        self._schedule, self._loss, self._files = schedule, loss, files

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self.model.annotate(groups, Column.VALUE)

    def update(self, minibatches: Sequence[TextGroups], step: int) -> Metrics:
        lr = self._schedule(step)
        metrics = [{"critic/lr": Stat(lr)}]
        with timed("update_critic", metrics):
            descents = self.model.descend_each(minibatches, self._loss.needs, self._loss, self.optimizer, lr)
        metrics += [prefixed("critic/", descent.metrics) for descent in descents]
        flops = sum(descent.flops for descent in descents)
        found = merge(metrics)
        return found | {"perf/mfu/critic": self.model.utilization(flops, found["timing_s/update_critic"].value)}

    def describe(self, folder: Path) -> None:
        self._files.describe(folder)

    def state(self) -> State:
        return self._files.state()
