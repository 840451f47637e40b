"""Statistics over the positions that a mask picks. Tensors are [responses, positions]."""

import torch
from torch import Tensor


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Selected, not multiplied: a NaN in the padding would survive multiplying."""
    return torch.where(mask, values, 0)


def picked(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask]` on the host, with no gradient. NumPy copies whole runs, where torch first lists every position."""
    return torch.from_numpy(values.detach().numpy()[mask.numpy()])


def response_sum(values: Tensor, mask: Tensor) -> Tensor:
    """[responses, 1], so that it broadcasts back over the positions."""
    return masked(values, mask).sum(1, keepdim=True)


def response_mean(values: Tensor, mask: Tensor) -> Tensor:
    return response_sum(values, mask) / mask.sum(1, keepdim=True).clamp(min=1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """To a mean of 0 and a deviation of 1 over all picked positions. With fewer than two, to 0."""
    counted = picked(values, mask)
    if len(counted) < 2:
        return torch.zeros_like(values)
    return masked((values - counted.mean()) / (counted.var() + 1e-8).sqrt(), mask)
