"""The role that learns what a response will score, from the state before each of its tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from covey.algorithms.objectives import Loss, ValueLoss
from covey.algorithms.reductions import Counts
from covey.stats import Metrics, Stat, merge, prefixed, timed
from covey.text.passes import MicroBatched, Outputs, TextGroups, counts_of, has_tokens
from covey.text.samples import TextSample
from covey.text.saving import ModelFiles
from covey.training.optimizer import Optimizer
from covey.types import Column, Columns, Group, State


class Critic:
    def __init__(
        self,
        model: MicroBatched,
        optimizer: Optimizer,
        schedule: Callable[[int], float],
        loss: ValueLoss,
        files: ModelFiles,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._schedule, self._loss, self._files = schedule, loss, files

    @property
    def needs(self) -> frozenset[Column]:
        return self._loss.needs

    @property
    def num_updates(self) -> int:
        return self.optimizer.num_updates

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self.model.annotate(groups, Column.VALUE)

    def update(self, minibatches: Sequence[TextGroups], step: int) -> Metrics:
        def loss_of(outputs: Outputs, columns: Columns, counts: Counts) -> Loss:
            return self._loss(outputs[0], columns, counts)

        lr, flops = self._schedule(step), 0
        metrics = [{"critic/lr": Stat(lr)}]
        with timed("update_critic", metrics), self.optimizer.summing():
            for groups in filter(has_tokens, minibatches):
                loss = partial(loss_of, counts=counts_of(groups))
                descent = self.model.descend(groups, self.needs, loss, self.optimizer, lr)
                metrics.append(prefixed("critic/", descent.metrics))
                flops += descent.flops
        found = merge(metrics)
        return found | {"perf/mfu/critic": self.model.utilization(flops, found["timing_s/update_critic"].value)}

    def describe(self, folder: Path) -> None:
        self._files.describe(folder)

    def state(self) -> State:
        return self._files.state(self.optimizer)

    def restore(self, values: Mapping[str, Any]) -> None:
        self.optimizer.restore(values)
