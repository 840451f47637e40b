"""Tensors that live on the host, and visit the device when they are needed."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from covey import devices

logger = logging.getLogger(__name__)

HOST_SPARE_BYTES = 8 * 2**30  # for a step's samples, and the processes that compile and score
ALIGNMENT = 512  # bytes; a copy that starts off a boundary is slower
CHUNK_SIZE = 2**24  # elements of each row. Copying one takes far longer than queueing the work on it
NUM_STAGES = 3  # one chunk arrives while another is worked on, and a third leaves


def host_zeros(likes: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors of these shapes, in one buffer that is pinned for the device.

    Each has a storage of its own, because a view is refused by safetensors, and saved by torch with all around it.
    """
    sizes = [like.nbytes for like in likes]
    *offsets, total = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    buffer = devices.host_buffer(total, device)
    return [
        torch.frombuffer(buffer, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape)
        if like.numel()
        else torch.zeros(like.shape, dtype=like.dtype)
        for like, offset in zip(likes, offsets, strict=True)
    ]


def host_copies(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    return [home.copy_(tensor.detach()) for tensor, home in zip(tensors, host_zeros(tensors, device), strict=True)]


def park(model: nn.Module, device: torch.device, leave: Iterable[Tensor] = ()) -> None:
    """Move a frozen model to pinned memory, so that `visiting` need not wait for it. Those in `leave` stay put."""
    staying = set(leave)
    tensors = [tensor for tensor in _tensors(model) if tensor not in staying]
    for tensor, home in zip(tensors, host_copies(tensors, device), strict=True):
        tensor.data = home


def park_on_host(models: Sequence[nn.Module], what: str, device: torch.device, num_copies: int = 1) -> None:
    """Pinned memory cannot be paged out, as a mapped file can. So it is taken only where the host has room.

    `num_copies` counts the workers on this host that are doing the same.
    """
    if not devices.is_accelerator(device):
        return
    needed = num_copies * sum(weight.nbytes for model in models for weight in model.parameters()) + HOST_SPARE_BYTES
    if needed > devices.free_memory(torch.device("cpu")):
        logger.warning(f"The host has too little free memory to pin the {what}, so it reaches the device more slowly.")
        return
    for model in models:
        park(model, device)


@contextmanager
def visiting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The host keeps its copy, so leaving costs nothing. A parked model arrives in turn on the caller's queue."""
    homes = [(tensor, tensor.data) for tensor in _tensors(model)]
    try:
        for tensor, home in homes:
            tensor.data = home.to(device, non_blocking=devices.is_accelerator(device) and home.is_pinned())
        yield
    finally:
        for tensor, home in homes:
            tensor.data = home


class Piece(NamedTuple):
    """A stretch of one tensor's elements."""

    number: int  # of the tensor
    start: int
    size: int
    place: int  # in its chunk

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)[self.start : self.start + self.size]

    def within(self, stage: Tensor, dtype: torch.dtype) -> Tensor:
        return stage[self.place : self.place + self.size].view(dtype)[: self.size]


def stream_through(
    rows: Sequence[Sequence[Tensor]],
    device: torch.device,
    change: Callable[[Sequence[Piece], Sequence[list[Tensor]]], None],
) -> None:
    """Let the device change host tensors in place, a chunk at a time. It returns when all are back.

    The rows' tensors match in size. `change` gets a chunk's pieces and, for each row, their copies on the device.
    """
    sizes = [tensor.numel() for tensor in rows[0]]
    chunks = list(_cut(sizes, CHUNK_SIZE))
    width = max(chunk[-1].place + chunk[-1].size for chunk in chunks)
    stages = torch.empty(NUM_STAGES, len(rows), width + -width % ALIGNMENT, dtype=torch.float32, device=device)
    # Work that is still queued may be using the memory that the stages were just given.
    vacated = [devices.Mark(device)] * NUM_STAGES
    try:
        for turn, pieces in zip(itertools.cycle(range(NUM_STAGES)), chunks):
            homes = [[piece.of(row[piece.number]) for piece in pieces] for row in rows]
            staged = [
                [piece.within(stage, row[piece.number].dtype) for piece in pieces]
                for row, stage in zip(rows, stages[turn], strict=True)
            ]
            _copy(homes, staged, device, "up", after=vacated[turn]).hold_queue()
            change(pieces, staged)
            vacated[turn] = _copy(staged, homes, device, "down", after=devices.Mark(device))
    finally:
        for mark in vacated:
            mark.wait()


def _cut(sizes: Sequence[int], chunk_size: int) -> Iterator[list[Piece]]:
    chunk: list[Piece] = []
    used = 0
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            chunk.append(piece := Piece(index, start, min(size - start, chunk_size - used), used))
            start += piece.size
            used += piece.size + -piece.size % (ALIGNMENT // 4)
            if used >= chunk_size:
                yield chunk
                chunk, used = [], 0
    if chunk:
        yield chunk


def _copy(
    sources: list[list[Tensor]], targets: list[list[Tensor]], device: torch.device, direction: str, after: devices.Mark
) -> devices.Mark:
    is_pinned = devices.can_pin(device)
    with devices.copy_queue(device, direction):
        after.hold_queue()
        for source, target in zip(itertools.chain(*sources), itertools.chain(*targets), strict=True):
            target.copy_(source, non_blocking=is_pinned)
        return devices.Mark(device)


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())
