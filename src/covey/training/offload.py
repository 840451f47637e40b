"""Tensors that live on the host, and visit the device when they are needed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from covey import devices

ALIGNMENT = 512  # bytes; a copy that starts off a boundary is slower


def host_zeros(likes: Sequence[Tensor], device: torch.device, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Tensors of these shapes, in one buffer that is pinned for the device.

    Each has a storage of its own, because a view is refused by safetensors, and saved by torch with all around it.
    """
    sizes = [like.numel() * (dtype or like.dtype).itemsize for like in likes]
    *offsets, total = itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
    buffer = devices.host_buffer(total, device)
    return [
        torch.frombuffer(buffer, dtype=dtype or like.dtype, count=like.numel(), offset=offset).view(like.shape)
        if like.numel()
        else torch.zeros(like.shape, dtype=dtype or like.dtype)
        for like, offset in zip(likes, offsets, strict=True)
    ]


def park(model: nn.Module, device: torch.device, leave: Iterable[Tensor] = ()) -> None:
    """Move a frozen model to pinned memory, so that `visiting` need not wait for it. Those in `leave` stay put."""
    staying = set(leave)
    tensors = [tensor for tensor in _tensors(model) if tensor not in staying]
    for tensor, home in zip(tensors, host_zeros(tensors, device), strict=True):
        tensor.data = home.copy_(tensor.detach())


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


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())
