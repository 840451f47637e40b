"""The role that learns to draw. What it learns from is its objective's business."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey.algorithms.flow import summarize
from covey.diffusion.memory import Passes
from covey.diffusion.meter import Meter
from covey.diffusion.sampler import as_explorers
from covey.diffusion.samples import DiffusionGroup, DiffusionGroups
from covey.diffusion.saving import ModelFiles
from covey.ranks import Ranks
from covey.stats import Metrics, Reduction, Stat, in_phase, merge, summed
from covey.training.learner import BaseLearner
from covey.training.optimizer import Optimizer
from covey.types import State, Weights

# Back-propagates one mini-batch, and returns its metrics. If memory runs out in it, it can be called again.
Descent = Callable[[], Metrics]


class Objective(ABC):
    @abstractmethod
    def descents(self, minibatches: Sequence[DiffusionGroups], step: int) -> Iterator[Descent]:
        """One for each mini-batch that has something to learn from. The optimiser steps after each."""

    def annotate(self, groups: DiffusionGroups) -> list[DiffusionGroup]:
        return list(groups)

    def after_updates(self, step: int) -> Metrics:
        return {}

    def explorer_weights(self) -> Mapping[str, Tensor]:
        """Of the policy that draws the training images, if that is another. They are sharded as the parameters are."""
        return {}

    def saved_tensors(self) -> dict[str, Mapping[str, Tensor]]:
        """By part, what a checkpoint must hold besides the optimiser's."""
        return {}

    def restored(self) -> None:  # noqa: B027
        """Called once those have been filled."""


class Tally:
    """A mini-batch's metrics, gathered image by image, so that they do not depend on how it was cut."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._values: dict[str, list[Tensor]] = {}

    def add(self, per_image: Mapping[str, Tensor]) -> None:
        for name, values in per_image.items():
            self._values.setdefault(name, []).append(values.detach())

    def metrics(self) -> Metrics:
        """Of all the ranks' images. Every rank calls it."""
        reductions = {"max": Reduction.MAX, "min": Reduction.MIN}
        per_image = {name: torch.cat(values).cpu() for name, values in self._values.items()}  # an NPU has no fp64
        if self._ranks.size > 1:
            parts = [*filter(None, self._ranks.gather(per_image))]
            per_image = {name: torch.cat([part[name] for part in parts]) for name in next(iter(parts), {})}
        summary = summarize(per_image)
        return {
            f"actor/{name}": Stat(value, 1, reductions.get(name.rpartition("_")[2], Reduction.MEAN))
            for name, value in summary.items()
        }


class Policy(BaseLearner):
    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        schedule: Callable[[int], float],
        files: ModelFiles,
        passes: Passes,
        meter: Meter,
    ) -> None:
        super().__init__(optimizer)
        self.objective, self._schedule, self._files = objective, schedule, files
        self._passes, self._meter = passes, meter
        self._version = 0

    def annotate(self, groups: DiffusionGroups) -> list[DiffusionGroup]:
        return self.objective.annotate(groups)

    def update(self, minibatches: Sequence[DiffusionGroups], step: int) -> Metrics:
        minibatches = [kept for groups in minibatches if (kept := [group for group in groups if group.samples])]
        lr = self._schedule(step)
        metrics = [{"actor/lr": Stat(lr)}]
        started, counted = time.perf_counter(), self._meter.total
        with in_phase("update_actor"):
            for descent in self.objective.descents(minibatches, step):
                found = self._within_memory(descent)
                # A pass that was skipped stands for a gradient of 0, on which AdamW still takes its step.
                norm = self.optimizer.step(lr, every_parameter=True)
                metrics.append({"actor/skipped_updates": summed(int(norm is None))})
                metrics.append({} if norm is None else found | {"actor/grad_norm": Stat(norm)})
            merged = merge([*metrics, self.objective.after_updates(step)])
        self._version = step
        # An objective's old pass runs between its updates, and is a phase of its own.
        seconds = time.perf_counter() - started - merged.get("timing_s/old_log_prob", summed(0)).value
        utilizations = self.optimizer.team.ranks.gather((self._meter.total - counted) / seconds / self._meter.peak)
        return merged | {
            "timing_s/update_actor": summed(seconds),
            "perf/mfu/actor": Stat(sum(utilizations) / len(utilizations)),
            "perf/max_memory_allocated_gb": self.peak_memory(),
        }

    def weights(self) -> Weights:
        own, explorers = map(self.optimizer.whole, (self.optimizer.parameters, self.objective.explorer_weights()))
        return Weights(self._version, itertools.chain(own, as_explorers(explorers)))

    def export(self, folder: Path) -> None:
        self._files.export(folder)

    def describe(self, folder: Path) -> None:
        self._files.describe(folder)

    def state(self) -> State:
        state = self.optimizer.training_state()
        tensors = {**state.tensors, **self.objective.saved_tensors()}
        return State({**state.values, "version": self._version}, tensors, self._files.origin, state.rows)

    def restore(self, values: Mapping[str, Any]) -> None:
        super().restore(values)
        self.objective.restored()
        self._version = values["version"]

    def _within_memory(self, descent: Descent) -> Metrics:
        """A backward pass that was cut short has left part of itself in the sums, so the mini-batch starts again."""
        while True:
            try:
                return descent()
            except torch.OutOfMemoryError:
                if not self._passes.retreat():
                    raise
            self.optimizer.drop_gradients()
