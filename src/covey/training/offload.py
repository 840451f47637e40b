"""Frozen models that live on the host, and visit the device when they are needed."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def visiting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The host keeps its copy, so leaving costs nothing."""
    homes = [(tensor, tensor.data) for tensor in itertools.chain(model.parameters(), model.buffers())]
    try:
        for tensor, home in homes:
            tensor.data = home.to(device)
        yield
    finally:
        for tensor, home in homes:
            tensor.data = home
