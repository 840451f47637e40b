"""What every learner of the policy's weights has, and the one that learns from the data's own responses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.algorithms.supervised import SupervisedLoss
from covey.errors import UserError
from covey.stats import Metrics, Stat, merge, prefixed, timed
from covey.text.passes import MicroBatched, TextGroups
from covey.text.samples import TextSample
from covey.text.saving import ModelFiles
from covey.training.learner import BaseLearner
from covey.training.optimizer import Optimizer
from covey.types import Column, Group, State, Weights

OLD_COLUMNS = (Column.OLD_LOGPROB, Column.ENTROPY)


class TextLearner(BaseLearner):
    def __init__(
        self, model: MicroBatched, optimizer: Optimizer, schedule: Callable[[int], float], files: ModelFiles
    ) -> None:
        super().__init__(optimizer)
        self.model, self._schedule, self._files = model, schedule, files
        self._version = 0

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self.model.annotate(groups, *OLD_COLUMNS)

    def weights(self) -> Weights:
        return Weights(self._version, self.optimizer.whole(self.optimizer.parameters))

    def export(self, folder: Path) -> None:
        self._files.export(folder)

    def describe(self, folder: Path) -> None:
        self._files.describe(folder)

    def state(self) -> State:
        state = self._files.state()
        return replace(state, values={**state.values, "version": self._version})

    def restore(self, values: Mapping[str, Any]) -> None:
        super().restore(values)
        self._version = values["version"]

    def _finish(self, step: int, lr: float, flops: int, metrics: Sequence[Metrics]) -> Metrics:
        """Note that the step's updates are made, and sum them up."""
        self._version = step
        found = merge([*metrics, {"actor/lr": Stat(lr), "perf/max_memory_allocated_gb": self.peak_memory()}])
        return found | {"perf/mfu/actor": self.model.utilization(flops, found["timing_s/update_actor"].value)}


class SupervisedPolicy(TextLearner):
    def __init__(
        self,
        model: MicroBatched,
        optimizer: Optimizer,
        schedule: Callable[[int], float],
        loss: SupervisedLoss,
        files: ModelFiles,
    ) -> None:
        super().__init__(model, optimizer, schedule, files)
        self._loss = loss

    def update(self, minibatches: Sequence[TextGroups], step: int) -> Metrics:
        if self.model.keeps_pairs and any(len(group.samples) != 2 for groups in minibatches for group in groups):
            raise UserError("For DPO, each group given to step.update must be one pair: chosen, and then rejected.")
        lr, metrics = self._schedule(step), list[Metrics]()
        with timed("update_actor", metrics):
            descents = self.model.descend_each(minibatches, self._loss.needs, self._loss, self.optimizer, lr)
        metrics += [prefixed("actor/", descent.metrics) for descent in descents]
        flops = sum(descent.flops for descent in descents)
        found = self._finish(step, lr, flops, metrics)
        # verl's supervised trainer, and VeRL-Omni's DPO, have names of their own for these.
        names = {f"train/{name}": f"actor/{name}" for name in ("loss", "lr", "grad_norm")}
        names |= {"actor/dpo_loss": "actor/loss"} if self.model.keeps_pairs else {}
        return found | {theirs: found[ours] for theirs, ours in names.items() if ours in found}
