"""A Llama-shaped layer's operations around attention, for generation: as few launches as may be, and no gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

from covey import devices

# Our products win where the time goes on reading weights, which is up to so many tokens, or on launches, which is up
# to so many multiplications. At arithmetic, the vendor's library is better, and in fp32 it is all arithmetic.
FEW_TOKENS, FEW_MULTIPLICATIONS = 64, 1.2e9
OUR_DTYPES = (torch.bfloat16,)


def add_and_norm(stream: Tensor, parts: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Add `parts`, [parts, tokens, width], to the fp32 `stream` in place. Returns its RMS norm, in `weight`'s type."""
    if devices.runs_triton(stream.device):
        from covey.kernels.triton import rows

        return rows.add_and_norm(stream, parts, weight, epsilon)
    stream += parts.sum(0, dtype=torch.float32)
    return rms_norm(stream, weight.shape, weight.float(), epsilon).to(weight.dtype)


def project_heads(inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """Queries, keys and values, each [tokens, heads x dim]. All three have a bias, or none does."""
    if _is_small(inputs, weights):
        from covey.kernels.triton import projections

        return projections.project_three(inputs, weights, biases)
    return [linear(inputs, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: tuple[Tensor, Tensor] | None, epsilon: float
) -> None:
    """Apply RoPE in place to [tokens, heads, dim], after an RMS norm of each head if there are weights for one.

    `cos` and `sin` are [tokens, dim], and their two halves are the same.
    """
    if devices.runs_triton(query.device):
        from covey.kernels.triton import rows

        rows.rotate(query, key, cos, sin, norms, epsilon)
        return
    for states, norm in zip((query, key), norms or (None, None), strict=True):
        exact = states.float() if norm is None else rms_norm(states.float(), norm.shape, norm.float(), epsilon)
        first, second = exact.chunk(2, dim=-1)
        states.copy_(exact * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None])


def project_gated(inputs: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    if not devices.runs_triton(inputs.device):
        return silu(linear(inputs, gate_weight)) * linear(inputs, up_weight)
    from covey.kernels.triton import projections, rows

    if _is_small(inputs, [gate_weight, up_weight]):
        return projections.project_gated(inputs, gate_weight, up_weight)
    return rows.gate_in_place(linear(inputs, gate_weight), linear(inputs, up_weight))


def project_in_parts(inputs: Tensor, weight: Tensor) -> Tensor:
    """[parts, tokens, width], whose sum is the product. `add_and_norm` adds them at next to no cost."""
    if _is_small(inputs, [weight]):
        from covey.kernels.triton import projections

        return projections.project_in_parts(inputs, weight)
    return linear(inputs, weight)[None]


def _is_small(inputs: Tensor, weights: Sequence[Tensor]) -> bool:
    is_few = len(inputs) <= FEW_TOKENS or len(inputs) * sum(map(torch.numel, weights)) <= FEW_MULTIPLICATIONS
    return is_few and inputs.dtype in OUR_DTYPES and devices.runs_triton(inputs.device)
