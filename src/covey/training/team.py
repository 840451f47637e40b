"""How the ranks of a pool divide a model, and its work, between them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from covey import devices, pulse
from covey.ranks import ALONE, Place, Ranks
from covey.types import ShardRows

Item = TypeVar("Item")

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 renamed it


@dataclass(frozen=True)
class Team:
    """By default, one process with a whole model."""

    ranks: Ranks = ALONE
    shards: Ranks = ALONE  # they hold one copy of the model between them
    saving: Ranks = ALONE  # the same, for the thread that saves
    sequence: Ranks = ALONE  # they run one micro-batch between them
    batch: Ranks = ALONE  # they run different micro-batches
    mesh: Any = None  # FSDP2's. None if the model is not sharded

    @classmethod
    def form(cls, place: Place, num_shards: int, sequence_parallel: int = 1) -> Self:
        from torch.distributed.device_mesh import DeviceMesh

        ranks, kind = place.ranks, place.device.type
        shards, copies = ranks.runs(num_shards), ranks.across(num_shards)
        if num_shards == ranks.size:
            mesh = DeviceMesh.from_group(shards.group, kind)
        else:
            groups, grid = [copies.group, shards.group], torch.arange(ranks.size).view(-1, num_shards)
            mesh = DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=("copies", "shards"))
        sequence, batch = ranks.runs(sequence_parallel), ranks.across(sequence_parallel)
        # NCCL takes its buffers on first use. That must be before the memory is planned, and the sampler has its cache.
        for each in (shards, copies, sequence, batch):
            each.sum(torch.zeros(1, device=place.device))
        if sequence.size > 1:  # a trade has connections of its own
            sent = torch.zeros(sequence.size, device=place.device)
            dist.all_to_all_single(torch.empty_like(sent), sent, group=sequence.group)
        return cls(ranks, shards, ranks.runs(num_shards), sequence, batch, mesh)

    @property
    def is_sharded(self) -> bool:
        return self.mesh is not None

    @property
    def holds_first_copy(self) -> bool:
        return self.ranks.index < self.shards.size

    def describe(self) -> str:
        copies = self.ranks.size // self.shards.size
        parts = [f"{self.ranks.size} rank{'s' * (self.ranks.size > 1)}, with FSDP2"]
        parts += [f"in {copies} copies of {self.shards.size} shards"] * (copies > 1)
        parts += [f"each sequence split {self.sequence.size} ways"] * (self.sequence.size > 1)
        return ", ".join(parts)

    def deal(self, passes: Sequence[Item], filler: Item | None = None) -> Iterator[tuple[Item, bool]]:
        """This rank's share of the passes, each with whether it counts.

        A sharded pass needs every rank, so a rank that has run out takes a filler, and must give it no weight.
        """
        for start in range(0, len(passes), self.batch.size):
            pulse.beat()
            counts = (own := start + self.batch.index) < len(passes)
            yield passes[own] if counts else passes[start] if filler is None else filler, counts

    def rows(self, total: int, shard: int | None = None) -> ShardRows:
        """Those of a parameter that a shard holds, by default this one. FSDP2 cuts as `torch.chunk` does."""
        size, shard = -(-total // self.shards.size), self.shards.index if shard is None else shard
        return ShardRows(min(shard * size, total), min((shard + 1) * size, total), total)

    def own_rows(self, whole: Tensor) -> Tensor:
        rows = self.rows(len(whole))
        return whole[rows.start : rows.stop]

    def whole(self, part: Tensor, total: int) -> Tensor:
        """A tensor of `total` rows, from each shard's."""
        if self.shards.size == 1:
            return part
        own = self._padded(part, total)
        joined = own.new_empty(self.shards.size * len(own), *own.shape[1:])
        _all_gather(joined, own, self.shards.group)
        return joined[:total]

    def collect(self, parts: Iterable[tuple[str, Tensor, int]]) -> dict[str, Tensor] | None:
        """As `whole`, by name, but on the first rank's host alone, and for the thread that saves."""
        if self.shards.size == 1 or not self.holds_first_copy:
            return {name: part for name, part, _ in parts} if self.ranks.index == 0 else None
        tensors = {}
        for name, part, total in parts:
            own = self._padded(part.cpu(), total)
            pieces = [torch.empty_like(own) for _ in range(self.shards.size)] if self.ranks.index == 0 else None
            dist.gather(own, pieces, dst=0, group=self.saving.group)  # torch_npu's own `gather` has no `group_dst`
            if pieces:
                sizes = [len(self.rows(total, shard)) for shard in range(len(pieces))]
                tensors[name] = torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])
            pulse.beat()
        return tensors if self.ranks.index == 0 else None

    def _padded(self, part: Tensor, total: int) -> Tensor:
        missing = len(self.rows(total, shard=0)) - len(part)
        return torch.cat([part, part.new_zeros(missing, *part.shape[1:])]) if missing else part


UNSHARDED = Team()


@contextmanager
def taking_turns(place: Place, host_bytes: int) -> Iterator[None]:
    """As many of a node's ranks run the block at once as can each take this much. It must make no collective call."""
    room = devices.free_memory(torch.device("cpu")) // 2  # the rest is for what they keep, and for other pools
    at_once = min(place.ranks.gather(max(1, room // max(1, host_bytes))))
    own_turn, last_turn = place.ranks.index % place.pool_per_node // at_once, (place.pool_per_node - 1) // at_once
    for _ in range(own_turn):
        place.ranks.wait()
    yield
    if last_turn:
        devices.reclaim_memory(place.device)
    for _ in range(own_turn, last_turn):
        place.ranks.wait()


@contextmanager
def kept_whole(model: nn.Module) -> Iterator[None]:
    """Each of FSDP2's groups of weights is gathered when it is first used, and stays. None may be updated meanwhile."""
    from torch.distributed.fsdp import FSDPModule

    parts = [module for module in model.modules() if isinstance(module, FSDPModule)]

    def set_resharding(is_on: bool) -> None:
        for part in parts:
            part.set_reshard_after_forward(is_on, recurse=False)
            part.set_reshard_after_backward(is_on, recurse=False)

    set_resharding(False)
    try:
        yield
    finally:
        set_resharding(True)
        for part in parts:
            part.reshard()


def local(tensor: Tensor) -> Tensor:
    """The part of a sharded parameter or gradient that is here. Any other is itself."""
    return tensor.to_local().detach() if hasattr(tensor, "to_local") else tensor  # DTensor is slow to import
