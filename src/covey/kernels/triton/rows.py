"""What a layer does to each token between its matrix products: adding, normalising, rotating and gating."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey import devices
from covey.kernels.triton.common import early_start, gate, wait_for_inputs

GATE_BLOCK = 2048
MOST_PARTS = 8


def add_and_norm(stream: Tensor, parts: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    assert len(parts) <= MOST_PARTS
    output = torch.empty_like(stream, dtype=weight.dtype)
    block = triton.next_power_of_2(len(weight))
    _norm_kernel[(len(stream),)](
        stream,
        parts,
        weight,
        output,
        len(parts),
        epsilon,
        WIDTH=len(weight),
        BLOCK=block,
        PARTS=MOST_PARTS if parts.dtype == torch.float32 else len(parts),  # one version for any split, compiled early
        num_warps=min(16, max(1, block // 256)),
        **early_start(stream.device),
    )
    return output


def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, norms: tuple[Tensor, Tensor] | None, epsilon: float
) -> None:
    _, num_heads, dim = query.shape
    _rotate_kernel[(len(query),)](
        query,
        key,
        cos,
        sin,
        *(norms or (None, None)),
        epsilon,
        HEADS=num_heads,
        KEY_HEADS=key.shape[1],
        HEIGHT=triton.next_power_of_2(num_heads + key.shape[1]),
        HALF=dim // 2,
        BLOCK=triton.next_power_of_2(dim // 2),
        AS_NUMBERS=not devices.can_choose_pointers(query.device),
        num_warps=2,
        **early_start(query.device),
    )


def gate_in_place(gates: Tensor, ups: Tensor) -> Tensor:
    num_tokens, width = gates.shape
    grid = (num_tokens, triton.cdiv(width, GATE_BLOCK))
    _gate_kernel[grid](gates, ups, WIDTH=width, BLOCK=GATE_BLOCK, **early_start(gates.device))
    return gates


@triton.jit(do_not_specialize=["num_parts"])
def _norm_kernel(
    stream_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    num_parts: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    cells, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    wait_for_inputs(EARLY)
    weight = tl.load(weight_ptr + columns, real, other=0.0).to(tl.float32)
    total = tl.load(stream_ptr + cells, real, other=0.0)
    for part in tl.static_range(PARTS):  # unrolled, so that the loads do not wait for each other
        first = part * tl.num_programs(0) * WIDTH
        is_given = tl.full([BLOCK], part, tl.int32) < num_parts  # a scalar would be no mask to Triton 3.9's interpreter
        total += tl.load(parts_ptr + first + cells, real & is_given, other=0.0).to(tl.float32)
    tl.store(stream_ptr + cells, total, real)
    tl.store(output_ptr + cells, total * tl.rsqrt(tl.sum(total * total, 0) / WIDTH + epsilon) * weight, real)


@triton.jit
def _either(is_first: tl.tensor, first: tl.tensor, second: tl.tensor, AS_NUMBERS: tl.constexpr) -> tl.tensor:
    """Of two pointers, for each element."""
    if AS_NUMBERS:
        chosen = tl.where(is_first, first.to(tl.int64), second.to(tl.int64)).to(first.dtype)
    else:
        chosen = tl.where(is_first, first, second)
    return chosen


@triton.jit
def _rotate_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    AS_NUMBERS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one token. Its query heads, then its key heads, are the rows of one tile."""
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK)[None, :]
    is_query, in_head = heads < HEADS, columns < HALF
    real = (heads < HEADS + KEY_HEADS) & in_head
    queries = query_ptr + (token * HEADS + heads) * 2 * HALF
    cells = _either(is_query, queries, key_ptr + (token * KEY_HEADS + heads - HEADS) * 2 * HALF, AS_NUMBERS) + columns
    wait_for_inputs(EARLY)
    first = tl.load(cells, real, other=0.0).to(tl.float32)
    second = tl.load(cells + HALF, real, other=0.0).to(tl.float32)
    cos = tl.load(cos_ptr + token * 2 * HALF + columns, in_head, other=0.0).to(tl.float32)
    sin = tl.load(sin_ptr + token * 2 * HALF + columns, in_head, other=0.0).to(tl.float32)
    if query_norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        weights = _either(is_query, query_norm_ptr, key_norm_ptr, AS_NUMBERS) + columns
        first *= scale * tl.load(weights, real, other=0.0).to(tl.float32)
        second *= scale * tl.load(weights + HALF, real, other=0.0).to(tl.float32)
    tl.store(cells, first * cos - second * sin, real)
    tl.store(cells + HALF, second * cos + first * sin, real)


@triton.jit
def _gate_kernel(
    gates_ptr: tl.tensor, ups_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    wait_for_inputs(EARLY)
    gates, ups = tl.load(gates_ptr + cells, real, other=0.0), tl.load(ups_ptr + cells, real, other=0.0)
    tl.store(gates_ptr + cells, gate(gates.to(tl.float32), ups.to(tl.float32)), real)
