"""The roles that score tokens with a language model: the policy that learns, and the reference that does not."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext

import torch

from covey.algorithms.masked import picked
from covey.algorithms.objectives import Loss, PolicyLoss
from covey.protocols import Annotator
from covey.stats import Metrics, Reduction, Stat, prefixed, timed
from covey.text.learners import OLD_COLUMNS, TextLearner
from covey.text.passes import Descent, MicroBatched, Outputs, TextGroups, counts_of, has_tokens
from covey.text.samples import TextSample
from covey.text.saving import ModelFiles
from covey.training.offload import visiting
from covey.training.optimizer import Optimizer
from covey.types import Column, Columns, Group, chosen, stack


class Reference:
    def __init__(
        self, model: MicroBatched, visits: torch.device | None = None, column: Column = Column.REFERENCE_LOGPROB
    ) -> None:
        """A model that is parked on the host `visits` a device for its passes. A teacher fills another `column`."""
        self._model, self._visits, self._column = model, visits, column

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        with visiting(self._model.model, self._visits) if self._visits else nullcontext():
            return self._model.annotate(groups, self._column)


class Policy(TextLearner):
    def __init__(
        self,
        model: MicroBatched,
        optimizer: Optimizer,
        schedule: Callable[[int], float],
        loss: PolicyLoss,
        files: ModelFiles,
        correction: Annotator[TextSample] | None = None,
        skips_ties: bool = False,
    ) -> None:
        """`correction` runs before each update, on the log-probabilities of that moment.

        `skips_ties` is for a loss that has no gradient where the advantage is 0.
        """
        super().__init__(model, optimizer, schedule, files)
        self.skips_ties, self._loss, self._correction = skips_ties, loss, correction

    def update(self, minibatches: Sequence[TextGroups], step: int) -> Metrics:
        minibatches, lr = list(filter(has_tokens, minibatches)), self._schedule(step)
        metrics: list[Metrics] = []
        # A group comes again in each pass, perhaps in another mini-batch, and keeps its old log-probabilities.
        known = _by_draw(group for groups in minibatches for group in groups)
        if Column.OLD_LOGPROB in self._loss.needs and minibatches:
            with timed("old_log_prob", metrics):
                # The first mini-batch meets the step's own weights, so its update's forward pass is its old pass too.
                first = _by_draw(self._worth_running(minibatches[0]))
                later = _by_draw(group for groups in minibatches[1:] for group in self._worth_running(groups))
                known |= _by_draw(self.annotate([group for draw, group in later.items() if draw not in first]))
        queued: list[Callable[[], Descent]] = []
        with timed("update_actor", metrics), self.optimizer.summing():
            for groups in minibatches:
                draws = _by_draw(groups)
                if queued and draws.keys() & _by_draw(minibatches[0]):  # only then is there cause to wait for the first
                    known |= _with_old(known, queued[0]().groups)
                queued.append(self._update([known[draw] for draw in draws], lr, not queued, metrics))
        descents = [finish() for finish in queued]
        known |= _with_old(known, descents[0].groups if descents else ())
        metrics += [prefixed("actor/", descent.metrics) for descent in descents]
        metrics.append({"actor/kl_coef": Stat(self._loss.settings.kl_coef)})
        scored = [group for group in known.values() if Column.OLD_LOGPROB in group.columns]
        return self._finish(step, lr, sum(descent.flops for descent in descents), metrics) | starting_metrics(scored)

    def _update(self, groups: TextGroups, lr: float, is_first: bool, metrics: list[Metrics]) -> Callable[[], Descent]:
        if self._correction:
            earlier = {name for group in groups for name in group.metrics}
            groups = self._correction.annotate(self.model.annotate(groups, Column.CURRENT_LOGPROB))
            metrics += [{name: stat for name, stat in g.metrics.items() if name not in earlier} for g in groups]
            if not has_tokens(groups):
                return lambda: Descent([], {}, 0)
        counts, groups = counts_of(groups), self._worth_running(groups)

        def loss_of(outputs: Outputs, columns: Columns) -> Loss:
            logprob, entropy = outputs
            return self._loss(logprob, entropy, {Column.OLD_LOGPROB: logprob.detach(), **columns}, counts)

        needs = self._loss.needs if _have_old(groups) else self._loss.needs - {Column.OLD_LOGPROB}
        fills = OLD_COLUMNS if is_first and not _have_old(groups) else ()
        finish = self.model.descend(groups, needs, loss_of, self.optimizer, lr, fills)
        # A skipped group's ratios are not known, so a mean that needs them is of the tokens that ran.
        scale = counts.num_tokens / counts_of(groups).num_tokens
        return lambda: _scaled(finish(), self._loss.traits.ratio_metrics, scale)

    def _worth_running(self, groups: TextGroups) -> TextGroups:
        """If every group is tied, the smallest runs. That gives AdamW its gradient of 0, and the step its metrics."""
        if not self.skips_ties:
            return groups
        untied = [g for g in groups if (g.columns[Column.MASK] & (g.columns[Column.ADVANTAGE] != 0)).any()]
        return untied or [min((g for g in groups if has_tokens([g])), key=lambda g: self.model.count_tokens(g.samples))]


def _by_draw(groups: Iterable[Group[TextSample]]) -> dict[int, Group[TextSample]]:
    return {group.draw.index: group for group in groups}


def _with_old(known: Mapping[int, Group[TextSample]], updated: TextGroups) -> dict[int, Group[TextSample]]:
    """Only these columns are taken, since a correction's are for that one update."""
    return {
        draw: known[draw].with_columns({name: group.columns[name] for name in OLD_COLUMNS if name in group.columns})
        for draw, group in _by_draw(updated).items()
    }


def _scaled(descent: Descent, names: Collection[str], scale: float) -> Descent:
    means = {name: Stat(stat.total * scale) for name, stat in descent.metrics.items() if name in names}
    return descent._replace(metrics=descent.metrics | means)


def _have_old(groups: TextGroups) -> bool:
    return all(Column.OLD_LOGPROB in group.columns for group in groups)


def starting_metrics(groups: TextGroups) -> Metrics:
    """How the trainer saw the samples before the step's updates, and how far that is from how the sampler did."""
    if not groups:
        return {}
    mask = chosen(groups)

    def values(column: Column) -> torch.Tensor:
        return picked(stack(groups, column), mask).double()

    trainer, sampler = values(Column.OLD_LOGPROB), values(Column.SAMPLER_LOGPROB)
    log_ratio, gap, count = trainer - sampler, (trainer.exp() - sampler.exp()).abs(), len(trainer)
    has_entropy = Column.ENTROPY in groups[0].columns  # not if the user's own step gave the old log-probabilities
    return {
        **({"actor/entropy": Stat(values(Column.ENTROPY).sum().item(), count)} if has_entropy else {}),
        "training/rollout_probs_diff_mean": Stat(gap.sum().item(), count),
        "training/rollout_probs_diff_max": Stat(gap.max().item(), count, Reduction.MAX),
        "training/rollout_probs_diff_std": Stat(gap.std().item() if count > 1 else 0.0),
        "rollout_corr/kl": Stat(-log_ratio.sum().item(), count),
        "rollout_corr/k3_kl": Stat((log_ratio.expm1() - log_ratio).sum().item(), count),
    }
