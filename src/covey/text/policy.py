"""The roles that run the trainer's model: the policy that learns, and the reference that does not."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from covey import devices
from covey.algorithms.losses import PolicyLoss
from covey.kernels.logprobs import TokenScores
from covey.stats import Metrics, Reduction, Stat, merge, summed, timed
from covey.text.packed import PackedModel
from covey.text.padded import PaddedModel
from covey.text.samples import TextSample
from covey.training.optimizer import Optimizer
from covey.types import Column, Group, Weights, stack, unstack

TextGroups = Sequence[Group[TextSample]]


class MicroBatched:
    """A model, run on as many samples at a time as fit."""

    def __init__(self, model: PackedModel | PaddedModel, max_tokens: int) -> None:
        self.model, self.max_tokens = model, max_tokens
        self.device: torch.device = model.model.device

    def run(self, groups: TextGroups) -> Iterator[tuple[slice, TokenScores]]:
        """Each micro-batch's rows in `stack(groups, ...)`, and its scores at that width."""
        samples = [sample for group in groups for sample in group.samples]
        width = max(group.columns[Column.MASK].shape[1] for group in groups)
        for rows in self.model.split(samples, self.max_tokens):
            scores = self.model(samples[rows])
            yield rows, TokenScores(*(torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in scores))

    @torch.no_grad()
    def annotate(self, groups: TextGroups, logprob: Column, entropy: Column | None = None) -> list[Group[TextSample]]:
        todo = [group for group in groups if logprob not in group.columns]
        if not todo:
            return list(groups)
        done = iter(with_scores(todo, [scores for _, scores in self.run(todo)], logprob, entropy))
        return [group if logprob in group.columns else next(done) for group in groups]


def with_scores(
    groups: TextGroups, parts: Sequence[TokenScores], logprob: Column, entropy: Column | None
) -> list[Group[TextSample]]:
    def collect(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).cpu() if tensors else stack(groups, Column.MASK).float()  # every group is empty

    columns = {logprob: collect([part.logprob for part in parts])}
    if entropy:
        columns[entropy] = collect([part.entropy for part in parts])
    return unstack(groups, columns)


class Reference:
    def __init__(self, model: MicroBatched) -> None:
        self._model = model

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self._model.annotate(groups, Column.REFERENCE_LOGPROB)


class Policy:
    def __init__(
        self, model: MicroBatched, optimizer: Optimizer, loss: PolicyLoss, passes: int, export: Callable[[Path], None]
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._loss, self._passes, self._export = loss, passes, export
        self._version = 0

    @property
    def needs(self) -> frozenset[Column]:
        return self._loss.needs

    def annotate(self, groups: TextGroups) -> list[Group[TextSample]]:
        return self.model.annotate(groups, Column.OLD_LOGPROB, Column.ENTROPY)

    def update(self, minibatches: Sequence[TextGroups], step: int) -> Metrics:
        minibatches = [groups for groups in minibatches if any(group.columns[Column.MASK].any() for group in groups)]
        metrics: list[Metrics] = []
        with timed("old_log_prob", metrics):
            # The first mini-batch meets the step's own weights, so its update's forward pass is its old pass too.
            minibatches[1:] = map(self.annotate, minibatches[1:])
        with timed("update_actor", metrics):
            for _ in range(self._passes):
                for index, groups in enumerate(minibatches):
                    minibatches[index], update_metrics = self._update(groups)
                    metrics.append(update_metrics)
        self._version = step
        constants = {
            "actor/lr": Stat(self.optimizer.settings.lr),
            "actor/kl_coef": Stat(self._loss.settings.kl_coef),
            "perf/max_memory_allocated_gb": Stat(devices.peak_memory(self.model.device) / 2**30, 1, Reduction.MAX),
        }
        return merge([*metrics, constants, _starting_metrics([group for groups in minibatches for group in groups])])

    def weights(self) -> Weights:
        return Weights(self._version, self.optimizer.parameters.items())

    def export(self, folder: Path) -> None:
        self._export(folder)

    def _update(self, groups: TextGroups) -> tuple[TextGroups, Metrics]:
        """One optimiser step. Returns the groups, which now have their old log-probabilities, and its metrics."""
        is_first = not all(Column.OLD_LOGPROB in group.columns for group in groups)
        names = self.needs if is_first else self.needs | {Column.OLD_LOGPROB}
        on_host = {name: stack(groups, name) for name in names}
        columns = {name: devices.upload(values, self.model.device) for name, values in on_host.items()}
        num_tokens = int(on_host[Column.MASK].sum())

        totals, seen = [], []
        for rows, scores in self.model.run(groups):
            seen.append(TokenScores(scores.logprob.detach(), scores.entropy.detach()))
            own = {Column.OLD_LOGPROB: seen[-1].logprob} | {name: values[rows] for name, values in columns.items()}
            loss = self._loss(scores.logprob, scores.entropy, own, num_tokens)
            loss.value.backward()
            totals.append(loss.totals)
        grad_norm = self.optimizer.step()

        if is_first:
            groups = with_scores(groups, seen, Column.OLD_LOGPROB, Column.ENTROPY)
        metrics = {"actor/skipped_updates": summed(int(grad_norm is None))}
        if grad_norm is not None:
            # Each is a mean over this mini-batch's tokens. The step then averages its updates.
            means = torch.stack([torch.stack(list(part.values())) for part in totals]).sum(0) / num_tokens
            metrics |= {f"actor/{name}": Stat(mean) for name, mean in zip(totals[0], means.tolist(), strict=True)}
            metrics["actor/grad_norm"] = Stat(grad_norm)
        return groups, metrics


def _starting_metrics(groups: TextGroups) -> Metrics:
    """How the trainer saw the samples before the step's updates, and how far that is from how the sampler did."""
    if not groups:
        return {}
    mask = stack(groups, Column.MASK)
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
