"""The roles that score tokens with a language model: the policy that learns, and the reference that does not."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey import devices
from covey.algorithms.objectives import Loss, PolicyLoss
from covey.algorithms.reductions import Counts
from covey.protocols import Annotator
from covey.stats import Metrics, Reduction, Stat, merge, prefixed, timed
from covey.text.passes import MicroBatched, Outputs, TextGroups, has_tokens, with_outputs
from covey.text.samples import TextSample
from covey.text.saving import ModelFiles
from covey.training.optimizer import Optimizer
from covey.types import Column, Columns, Group, State, Weights, chosen, stack


class Reference:
    def __init__(self, model: MicroBatched) -> None:
        self._model = model

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self._model.annotate(groups, Column.REFERENCE_LOGPROB)


class Policy:
    def __init__(
        self,
        model: MicroBatched,
        optimizer: Optimizer,
        schedule: Callable[[int], float],
        loss: PolicyLoss,
        files: ModelFiles,
        correction: Annotator[TextSample] | None = None,
    ) -> None:
        """`correction` runs before each update, on the log-probabilities of that moment."""
        self.model, self.optimizer = model, optimizer
        self._schedule, self._loss, self._files, self._correction = schedule, loss, files, correction
        self._version = 0

    @property
    def needs(self) -> frozenset[Column]:
        return self._loss.needs - {Column.OLD_LOGPROB}

    @property
    def num_updates(self) -> int:
        return self.optimizer.num_updates

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self.model.annotate(groups, Column.OLD_LOGPROB, Column.ENTROPY)

    def update(self, minibatches: Sequence[TextGroups], step: int) -> Metrics:
        minibatches, lr = list(filter(has_tokens, minibatches)), self._schedule(step)
        metrics: list[Metrics] = []
        # A group comes again in each pass, perhaps in another mini-batch, and keeps its old log-probabilities.
        known = _by_draw(group for groups in minibatches for group in groups)
        # The first mini-batch meets the step's own weights, so its update's forward pass is its old pass too.
        first = _by_draw(minibatches[0] if minibatches else ())
        if Column.OLD_LOGPROB in self._loss.needs:
            with timed("old_log_prob", metrics):
                for groups in minibatches[1:]:
                    known |= _by_draw(self.annotate([known[draw] for draw in _by_draw(groups) if draw not in first]))
        with timed("update_actor", metrics):
            for index, groups in enumerate(minibatches):
                groups = [known[draw] for draw in _by_draw(groups)]
                seen = self._update(groups, lr, metrics)
                if index == 0 and seen and not _have_old(groups):
                    known |= _by_draw(with_outputs(groups, seen, Column.OLD_LOGPROB, Column.ENTROPY))
        self._version = step
        constants = {
            "actor/lr": Stat(lr),
            "actor/kl_coef": Stat(self._loss.settings.kl_coef),
            "perf/max_memory_allocated_gb": Stat(devices.peak_memory(self.model.device) / 2**30, 1, Reduction.MAX),
        }
        found = merge([*metrics, constants])
        scored = [group for group in known.values() if Column.OLD_LOGPROB in group.columns]
        return found | starting_metrics(scored) | self._utilization(minibatches, found["timing_s/update_actor"].value)

    def weights(self) -> Weights:
        return Weights(self._version, self.optimizer.parameters.items())

    def export(self, folder: Path) -> None:
        self._files.export(folder)

    def describe(self, folder: Path) -> None:
        self._files.describe(folder)

    def state(self) -> State:
        state = self._files.state(self.optimizer)
        return State({**state.values, "version": self._version}, state.tensors, state.origin)

    def restore(self, values: Mapping[str, Any]) -> None:
        self.optimizer.restore(values)
        self._version = values["version"]

    def _update(self, groups: TextGroups, lr: float, metrics: list[Metrics]) -> list[Outputs]:
        if self._correction:
            earlier = {name for group in groups for name in group.metrics}
            groups = self._correction.annotate(self.model.annotate(groups, Column.CURRENT_LOGPROB))
            metrics += [{name: stat for name, stat in g.metrics.items() if name not in earlier} for g in groups]
            if not has_tokens(groups):
                return []

        def loss_of(outputs: Outputs, columns: Columns, counts: Counts) -> Loss:
            logprob, entropy = outputs
            return self._loss(logprob, entropy, {Column.OLD_LOGPROB: logprob.detach(), **columns}, counts)

        needs = self._loss.needs if _have_old(groups) else self.needs
        seen, found = self.model.descend(groups, needs, loss_of, self.optimizer, lr)
        metrics.append(prefixed("actor/", found))
        return seen

    def _utilization(self, minibatches: Sequence[TextGroups], seconds: float) -> Metrics:
        """Of the work that was done: six operations for each weight and token, or four if the weight is frozen."""
        if not (peak := devices.peak_flops(self.model.device)):
            return {}
        num_tokens = sum(map(self.model.count_tokens, minibatches))
        per_token = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in self.model.model.parameters())
        return {"perf/mfu/actor": Stat(per_token * num_tokens / seconds / peak)}


def _by_draw(groups: Iterable[Group[TextSample]]) -> dict[int, Group[TextSample]]:
    return {group.draw.index: group for group in groups}


def _have_old(groups: TextGroups) -> bool:
    return all(Column.OLD_LOGPROB in group.columns for group in groups)


def starting_metrics(groups: TextGroups) -> Metrics:
    """How the trainer saw the samples before the step's updates, and how far that is from how the sampler did."""
    if not groups:
        return {}
    mask = chosen(groups)
    trainer, sampler, entropy = (
        stack(groups, name)[mask].double() for name in (Column.OLD_LOGPROB, Column.SAMPLER_LOGPROB, Column.ENTROPY)
    )
    log_ratio, gap, count = trainer - sampler, (trainer.exp() - sampler.exp()).abs(), len(trainer)
    return {
        "actor/entropy": Stat(entropy.sum().item(), count),
        "training/rollout_probs_diff_mean": Stat(gap.sum().item(), count),
        "training/rollout_probs_diff_max": Stat(gap.max().item(), count, Reduction.MAX),
        "training/rollout_probs_diff_std": Stat(gap.std().item() if count > 1 else 0.0),
        "rollout_corr/kl": Stat(-log_ratio.sum().item(), count),
        "rollout_corr/k3_kl": Stat((log_ratio.expm1() - log_ratio).sum().item(), count),
    }
