"""Forward and backward passes over groups, in micro-batches. The policy, the reference and the critic all use them."""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from covey import devices
from covey.algorithms.objectives import Loss
from covey.algorithms.reductions import Counts
from covey.stats import Metrics, Stat, summed
from covey.text.packed import Packed
from covey.text.padded import Padded
from covey.text.samples import TextSample
from covey.training.optimizer import Optimizer
from covey.types import Column, Columns, Group, stack, unstack

TextGroups = Sequence[Group[TextSample]]
Outputs = list[Tensor]  # a model's, each [samples, positions]


class MicroBatched:
    """A model, run on as many samples at a time as fit."""

    def __init__(self, model: Packed | Padded, max_tokens: int) -> None:
        self.model, self.max_tokens = model, max_tokens
        self.device: torch.device = model.model.device

    @torch.no_grad()
    def annotate(self, groups: TextGroups, *columns: Column) -> list[Group[TextSample]]:
        """Put the model's first outputs in these columns, for the groups that lack them."""
        todo = [group for group in groups if columns[0] not in group.columns]
        if not todo:
            return list(groups)
        done = iter(with_outputs(todo, [outputs for _, outputs in self._run(todo)], *columns))
        return [group if columns[0] in group.columns else next(done) for group in groups]

    def descend(
        self,
        groups: TextGroups,
        needs: Collection[Column],
        loss_of: Callable[[Outputs, Columns, Counts], Loss],
        optimizer: Optimizer,
        lr: float,
    ) -> tuple[list[Outputs], Metrics]:
        """One optimiser step on a mini-batch. Returns each micro-batch's outputs from before it, and its metrics."""
        on_host = {name: stack(groups, name) for name in needs}
        columns = {name: devices.upload(values, self.device) for name, values in on_host.items()}
        counts = Counts.of(on_host[Column.MASK])
        seen, shares = [], []
        for rows, outputs in self._run(groups):
            seen.append([output.detach() for output in outputs])
            loss = loss_of(outputs, {name: values[rows] for name, values in columns.items()}, counts)
            loss.value.backward()
            shares.append(loss.metrics)
        grad_norm = optimizer.step(lr)

        metrics = {"skipped_updates": summed(int(grad_norm is None))}
        if grad_norm is not None:
            # Each is a figure for this whole mini-batch. The step then averages its updates.
            totals = torch.stack([torch.stack([share[name] for name in shares[0]]) for share in shares]).sum(0)
            metrics |= {name: Stat(total) for name, total in zip(shares[0], totals.tolist(), strict=True)}
            metrics["grad_norm"] = Stat(grad_norm)
        return seen, metrics

    def count_tokens(self, groups: TextGroups) -> int:
        """That a pass runs. Packed, a group's prompt runs once."""
        samples = [sample for group in groups for sample in group.samples]
        prompts = [sample.prompt for sample in samples]
        run = set(prompts) if isinstance(self.model, Packed) else prompts
        return sum(len(prompt.ids) for prompt in run) + sum(len(sample.response_ids) for sample in samples)

    def _run(self, groups: TextGroups) -> Iterator[tuple[slice, Outputs]]:
        """Each micro-batch's rows in `stack(groups, ...)`, and its outputs at that width."""
        samples = [sample for group in groups for sample in group.samples]
        width = max(group.columns[Column.MASK].shape[1] for group in groups)
        for rows in self.model.split(samples, self.max_tokens):
            yield (
                rows,
                [torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in self.model(samples[rows])],
            )


def with_outputs(groups: TextGroups, parts: Sequence[Outputs], *columns: Column) -> list[Group[TextSample]]:
    def collect(index: int) -> Tensor:
        if not parts:  # every group is empty
            return stack(groups, Column.MASK).float()
        return torch.cat([part[index] for part in parts]).cpu()

    return unstack(groups, {column: collect(index) for index, column in enumerate(columns)})


def has_tokens(groups: TextGroups) -> bool:
    return any(group.columns[Column.MASK].any() for group in groups)
