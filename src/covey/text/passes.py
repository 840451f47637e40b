"""Forward and backward passes over groups, in micro-batches. The policy, the reference and the critic all use them."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from covey import devices
from covey.algorithms.objectives import Loss
from covey.algorithms.reductions import Counts
from covey.stats import Metrics, Stat, summed
from covey.text.flops import Arithmetic
from covey.text.models import body_of, layers_of
from covey.text.packed import Packed, PackedModel
from covey.text.padded import Padded
from covey.text.samples import TextSample
from covey.training.layers import recompute_layers
from covey.training.memory import MemoryPlan
from covey.training.optimizer import Optimizer
from covey.training.team import UNSHARDED, Team, kept_whole
from covey.types import Column, Columns, Group, stack, unstack

logger = logging.getLogger(__name__)

TextGroups = Sequence[Group[TextSample]]
Outputs = list[Tensor]  # a model's, each [samples, positions]
Result = TypeVar("Result")

SHRINKAGE = 0.75  # of a micro-batch that did not fit


class Descent(NamedTuple):
    """What an optimiser step gives."""

    groups: TextGroups  # with the columns that were asked for
    metrics: Metrics
    flops: int


class _Pass(NamedTuple):
    """A micro-batch that has run."""

    rows: slice  # in `stack(groups, ...)`
    outputs: Outputs  # at that width
    counts: bool  # false if it ran only because other ranks had one to run


class MicroBatched:
    """A model, run on as many samples at a time as fit. If the memory runs out, it learns to take fewer.

    Each rank of a team is given all the groups. It runs its share of the micro-batches, and returns everyone's results.
    """

    def __init__(
        self, model: Packed | Padded, plan: MemoryPlan, team: Team = UNSHARDED, device: torch.device | None = None
    ) -> None:
        """`device` is where it runs, if its weights are not kept there."""
        self.model, self.max_tokens, self.max_scoring_tokens = model, plan.micro_batch_tokens, plan.scoring_tokens
        self.team, self.device = team, device or model.model.device
        self.keeps_pairs = False  # of neighbouring samples in one micro-batch, whatever the limit
        self.keeps_whole = plan.keeps_whole
        self._whole_layers = layers_of(body_of(model.model))  # that keep their activations
        self._running: Sequence[TextSample] = ()  # the micro-batch, while there is one
        self._recompute(plan.num_recomputed)

    @torch.no_grad()
    def annotate(self, groups: TextGroups, *columns: Column) -> list[Group[TextSample]]:
        """Put the model's first outputs in these columns, for the groups that lack them."""
        todo = [group for group in groups if columns[0] not in group.columns]
        if not todo:
            return list(groups)
        passes = self._retrying(
            lambda: [_kept(each, len(columns)) for each in self._run(todo, self.max_scoring_tokens)]
        )
        # With no passes, every group is empty.
        outputs = self._joined(passes, todo).cpu() if passes else [stack(todo, Column.MASK).float()] * len(columns)
        done = iter(unstack(todo, dict(zip(columns, outputs, strict=True))))
        return [group if columns[0] in group.columns else next(done) for group in groups]

    def descend(
        self,
        groups: TextGroups,
        needs: Collection[Column],
        loss_of: Callable[[Outputs, Columns], Loss],
        optimizer: Optimizer,
        lr: float,
        fills: Sequence[Column] = (),
    ) -> Callable[[], Descent]:
        """One optimiser step on a mini-batch. The model's outputs from before it go in the columns that it `fills`.

        The function waits for the results. Until it is called, the host is free to queue the next mini-batch.
        """
        columns = {name: devices.upload(stack(groups, name), self.device) for name in needs}

        def backward_passes() -> tuple[list[_Pass], list[dict[str, Tensor]]]:
            optimizer.drop_gradients()  # of an attempt that ran out of memory
            seen, shares = [], []
            for each in self._run(groups, self.max_tokens):
                seen.append(_kept(each, len(fills)))
                loss = loss_of(each.outputs, {name: values[each.rows] for name, values in columns.items()})
                loss.value.backward(None if each.counts else torch.zeros_like(loss.value))
                shares.append({name: share if each.counts else 0 * share for name, share in loss.metrics.items()})
            return seen, shares

        seen, shares = self._retrying(backward_passes)
        read_totals = devices.download(self.team.batch.sum(_totals(shares)))
        read_outputs = devices.download(self._joined(seen, groups)) if fills else None
        flops = self._arithmetic.count(_samples(groups), shares_prompts=isinstance(self.model, Packed))
        read_norm, names = optimizer.begin_step(lr), list(shares[0])

        @cache
        def finish() -> Descent:
            grad_norm = read_norm()
            metrics = {"skipped_updates": summed(int(grad_norm is None))}
            if grad_norm is not None:
                # Each is a figure for this whole mini-batch. The step then averages its updates.
                metrics |= {name: Stat(total) for name, total in zip(names, read_totals().tolist(), strict=True)}
                metrics["grad_norm"] = Stat(grad_norm)
            filled = unstack(groups, dict(zip(fills, read_outputs(), strict=True))) if read_outputs else groups
            return Descent(filled, metrics, flops)

        return finish

    def descend_each(
        self,
        minibatches: Sequence[TextGroups],
        needs: Collection[Column],
        loss: Callable[[Tensor, Columns, Counts], Loss],
        optimizer: Optimizer,
        lr: float,
    ) -> list[Descent]:
        """A step for each mini-batch that has tokens, on a loss of the model's first output."""

        def loss_of(outputs: Outputs, columns: Columns, counts: Counts) -> Loss:
            return loss(outputs[0], columns, counts)

        with optimizer.summing():
            queued = [
                self.descend(groups, needs, partial(loss_of, counts=counts_of(groups)), optimizer, lr)
                for groups in filter(has_tokens, minibatches)
            ]
        return [finish() for finish in queued]

    def utilization(self, flops: int, seconds: float) -> Stat:
        return Stat(flops / seconds / self.team.ranks.size / devices.peak_flops(self.device, self.model.model.dtype))

    def count_tokens(self, samples: Sequence[TextSample]) -> int:
        """That they take up in one micro-batch."""
        if isinstance(self.model, Padded):
            return len(samples) * max(map(len, samples))
        prompts = {sample.prompt for sample in samples}
        return sum(len(prompt.ids) for prompt in prompts) + sum(len(sample.response_ids) - 1 for sample in samples)

    def split(self, samples: Sequence[TextSample], max_tokens: int) -> list[slice]:
        """As few micro-batches as the limit allows, of about the same size: a small one leaves the device idle."""
        parts = self._greedy_split(samples, max_tokens)
        if self.team.batch.size > 1:
            return self._in_even_rounds(samples, len(parts), max_tokens)
        if len(parts) < 2 or isinstance(self.model, Padded):
            return parts
        sizes = [self.count_tokens(list(members)) for _, members in groupby(samples, lambda sample: sample.prompt)]
        # With room for one more group, each part reaches its share before it is cut, so there are no more of them.
        even = sum(sizes) // len(parts) + max(sizes)
        return self._greedy_split(samples, even) if even < max_tokens else parts

    @cached_property
    def _arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.model.model)

    @property
    def _fewest_samples(self) -> int:
        return 2 if self.keeps_pairs else 1

    def _greedy_split(self, samples: Sequence[TextSample], max_tokens: int) -> list[slice]:
        if not self.keeps_pairs:
            return list(self.model.split(samples, max_tokens))
        starts, used = [0], 0
        for start in range(0, len(samples), 2):
            alone = self.count_tokens(samples[start : start + 2])
            used = (
                self.count_tokens(samples[starts[-1] : start + 2]) if isinstance(self.model, Padded) else used + alone
            )
            if start and used > max_tokens:
                starts.append(start)
                used = alone
        return [slice(*ends) for ends in pairwise([*starts, len(samples)]) if samples]

    def _in_even_rounds(self, samples: Sequence[TextSample], num_needed: int, max_tokens: int) -> list[slice]:
        """The ranks wait for each other in every layer. So: as few rounds as will do, with the least largest part."""
        count = num_needed + -num_needed % self.team.batch.size
        limit = bisect_left(range(max_tokens), True, key=lambda n: len(self._greedy_split(samples, n)) <= count)
        return self._greedy_split(samples, limit)

    def _run(self, groups: TextGroups, max_tokens: int) -> Iterator[_Pass]:
        samples, width = _samples(groups), max(group.columns[Column.MASK].shape[1] for group in groups)
        for rows, counts in self.team.deal(self.split(samples, max_tokens), filler=slice(0, self._fewest_samples)):
            self._running = samples[rows]
            yield _Pass(rows, [pad(part, (0, width - part.shape[1])) for part in self.model(samples[rows])], counts)
        self._running = ()

    def _joined(self, passes: Sequence[_Pass], groups: TextGroups) -> Tensor:
        """[outputs, samples, positions]"""
        if self.team.batch.size == 1:
            return torch.stack([torch.cat(column) for column in zip(*(each.outputs for each in passes), strict=True)])
        first = passes[0].outputs
        table = first[0].new_zeros(len(first), len(_samples(groups)), first[0].shape[1])
        for each in passes:
            if each.counts:
                table[:, each.rows] = torch.stack(each.outputs)
        return self.team.batch.sum(table)

    def _retrying(self, passes: Callable[[], Result]) -> Result:
        remedies: dict[str, str] = {}
        while True:
            try:
                with kept_whole(self.model) if self.keeps_whole else nullcontext():
                    result = passes()
                break
            except torch.OutOfMemoryError:
                if not (remedy := self._take_less()):
                    raise
                remedies |= remedy
            # Only out here is the error gone, and with it the frames that hold the activations.
            devices.reclaim_memory(self.device)
        if remedies:
            logger.warning(
                f"A micro-batch ran out of memory, so from here on {', and '.join(remedies.values())}. The results "
                "are the same. To start that way, set system.micro_batch_tokens or system.recompute."
            )
        return result

    def _take_less(self) -> dict[str, str]:
        """Change one thing, so that the micro-batch that is running will fit. Says what, if anything can be."""
        failed, self._running = self._running, ()
        if self.team.is_sharded:  # the other ranks are in the middle of theirs, and FSDP2 cannot take up a broken pass
            return {}
        if len(failed) > self._fewest_samples:
            limit = max(1, int(self.count_tokens(failed) * SHRINKAGE))
            self.max_tokens = min(self.max_tokens, limit)
            if torch.is_grad_enabled():
                return {"size": f"each holds up to {limit:,} tokens"}
            self.max_scoring_tokens = limit
            return {"size": f"each without gradients holds up to {limit:,} tokens"}
        if not (failed and torch.is_grad_enabled()):
            return {}
        if isinstance(self.model, PackedModel) and self.model.keeps_logits:
            self.model.keeps_logits = False
            return {"logits": "logits are not kept"}
        if not self._whole_layers:
            return {}
        self._recompute(len(self._whole_layers))
        return {"layers": "every layer is recomputed"}

    def _recompute(self, count: int) -> None:
        """The first ones, since by the time that the backward pass is there, the others have freed their memory."""
        if count:
            recompute_layers(self.model.model, self._whole_layers[:count])
            del self._whole_layers[:count]


def counts_of(groups: TextGroups) -> Counts:
    return Counts(*map(sum, zip(*(Counts.of(group.columns[Column.MASK]) for group in groups), strict=True)))


def has_tokens(groups: TextGroups) -> bool:
    return any(group.columns[Column.MASK].any() for group in groups)


def _samples(groups: TextGroups) -> list[TextSample]:
    return [sample for group in groups for sample in group.samples]


def _kept(each: _Pass, num_outputs: int) -> _Pass:
    return each._replace(outputs=[output.detach() for output in each.outputs[:num_outputs]])


def _totals(shares: Sequence[dict[str, Tensor]]) -> Tensor:
    return torch.stack([share[name] for share in shares for name in shares[0]]).view(len(shares), -1).sum(0)
