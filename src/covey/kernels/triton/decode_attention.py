"""Paged attention for one new token.

A program serves one sequence and one key head, with all its query heads. A group's members are launched side by side,
so their prompt's keys come from memory once and from the chip's cache after that. When there are too few sequences to
fill the device, each one's keys are cut into spans, and a second kernel merges the spans' results.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey import devices
from covey.kernels.triton.common import (
    FLOOR,
    LOG2_E,
    attend,
    dot,
    early_start,
    load_heads,
    score,
    store_heads,
    tile_width,
    wait_for_inputs,
)

MOST_SPANS = 32


def decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    address: Tensor,
    pages: Tensor,
    prompt_lengths: Tensor,
    depths: Tensor,
    scale: float,
    window: int,
    softcap: float,
    page_size: int,
) -> Tensor:
    num_sequences, num_key_heads, dim = key.shape
    sharing = query.shape[1] // num_key_heads
    num_spans, tuning = _tuning(key, min(pages.shape[1] * page_size, window or 2**31))
    output = torch.empty_like(query)
    shared = {"DIM": dim, "WIDTH": tile_width(dim), **early_start(query.device)}
    results, logsumexp = output, None
    if num_spans > 1:
        results = query.new_empty(*query.shape[:2], num_spans, dim, dtype=torch.float32)
        logsumexp = results.new_empty(results.shape[:3])
    _decode_kernel[num_sequences * num_key_heads, num_spans](
        query,
        key,
        value,
        address,
        pages,
        prompt_lengths,
        depths,
        results,
        logsumexp,
        pages.stride(0),
        scale,
        KEY_HEADS=num_key_heads,
        SHARING=sharing,
        HEIGHT=tile_width(sharing),
        WINDOW=window,
        SOFTCAP=softcap,
        PAGE=page_size,
        **shared,
        **tuning,
    )
    if num_spans > 1:
        _merge_kernel[(query.shape[:2].numel(),)](results, logsumexp, output, num_spans, SPANS=MOST_SPANS, **shared)
    return output


def _tuning(key: Tensor, most_keys: int) -> tuple[int, dict[str, Any]]:
    """The number of spans, and the kernel's options."""
    to_fill = devices.num_processors(key.device) // key.shape[:2].numel()
    # A program with a processor to itself takes long strides. Where they queue, more small ones fit at once.
    tile, num_warps = (128, 4) if to_fill else (64, 2)
    most_bytes, num_stages = (2**15, 5) if devices.is_hopper_class(key.device) else (2**14, 3)
    tile = max(16, min(tile, most_bytes // (tile_width(key.shape[2]) * key.element_size())))
    num_spans = max(1, min(to_fill, triton.cdiv(most_keys, tile), MOST_SPANS))
    return num_spans, {"TILE": tile, "num_warps": num_warps, "num_stages": num_stages}


@triton.jit
def _slots(
    pages: tl.tensor, depths: tl.tensor, prompt_length: tl.tensor, wanted: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    places = tl.where(depths < prompt_length, depths, depths - prompt_length + tl.cdiv(prompt_length, PAGE) * PAGE)
    return tl.load(pages + places // PAGE, wanted, other=0).to(tl.int64) * PAGE + places % PAGE


@triton.jit(do_not_specialize=["pages_stride"])
def _decode_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    address_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    prompt_lengths_ptr: tl.tensor,
    depths_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    pages_stride: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    HEIGHT: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    own_head, span, num_spans = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence, key_head = own_head // KEY_HEADS, own_head % KEY_HEADS
    wait_for_inputs(EARLY)
    # The hint restores the alignment that a pointer argument would have had. Without it, loads are two bytes wide.
    cache = tl.multiple_of(tl.load(address_ptr).to(key_ptr.dtype), 16)
    pages = pages_ptr + sequence * pages_stride
    prompt_length = tl.load(prompt_lengths_ptr + sequence).to(tl.int32)
    depth = tl.load(depths_ptr + sequence).to(tl.int32)

    query_heads, real = own_head * SHARING + tl.arange(0, HEIGHT), tl.arange(0, HEIGHT) < SHARING
    query = load_heads(query_ptr, query_heads, real, DIM, WIDTH)
    # These are not needed until the end, but most programs are so short that waiting for them there would show.
    columns = tl.arange(0, WIDTH)
    new_key = tl.load(key_ptr + own_head * DIM + columns, columns < DIM, other=0.0)
    new_value = tl.load(value_ptr + own_head * DIM + columns, columns < DIM, other=0.0)
    new_row = _slots(pages, depth, prompt_length, True, PAGE) * 2 * KEY_HEADS + key_head

    peak = tl.full([HEIGHT], FLOOR, tl.float32)
    total = tl.zeros([HEIGHT], tl.float32)
    output = tl.zeros([HEIGHT, WIDTH], tl.float32)
    oldest = tl.maximum(0, depth - WINDOW + 1) if WINDOW else 0
    span_length = tl.cdiv(depth - oldest, num_spans * TILE) * TILE
    first = oldest + span * span_length
    for start in range(first, tl.minimum(depth, first + span_length), TILE):
        depths = start + tl.arange(0, TILE)
        cached = depths < depth
        rows = _slots(pages, depths, prompt_length, cached, PAGE) * 2 * KEY_HEADS + key_head
        key = load_heads(cache, rows, cached, DIM, WIDTH)
        value = load_heads(cache, rows + KEY_HEADS, cached, DIM, WIDTH)
        scores = tl.where(cached[None, :], score(dot(query, tl.trans(key)), scale, SOFTCAP), -float("inf"))
        peak, total, output = attend(scores, scale, value, peak, total, output)

    # The new token goes to the cache for later steps. This step takes it from registers, so needs no barrier. It falls
    # to the last span, which has the least else to do.
    if span == num_spans - 1:
        tl.store(cache + new_row * DIM + columns, new_key, columns < DIM)
        tl.store(cache + (new_row + KEY_HEADS) * DIM + columns, new_value, columns < DIM)
        own = score(tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1), scale, SOFTCAP) * scale * LOG2_E
        new_peak = tl.maximum(peak, own)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(own - new_peak)
        output = output * decay[:, None] + weight[:, None] * new_value.to(tl.float32)[None, :]
        peak, total = new_peak, total * decay + weight

    total = tl.where(total == 0, 1.0, total)  # an empty span, whose peak gives it no weight
    store_heads(output_ptr, query_heads * num_spans + span, real, output / total[:, None], DIM, WIDTH)
    if logsumexp_ptr is not None:
        tl.store(logsumexp_ptr + query_heads * num_spans + span, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["num_spans"])
def _merge_kernel(
    results_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    output_ptr: tl.tensor,
    num_spans: tl.tensor,
    SPANS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    head, spans, columns = tl.program_id(0), tl.arange(0, SPANS), tl.arange(0, WIDTH)
    wait_for_inputs(EARLY)
    logsumexp = tl.load(logsumexp_ptr + head * num_spans + spans, spans < num_spans, other=-float("inf"))
    results = load_heads(results_ptr, head * num_spans + spans, spans < num_spans, DIM, WIDTH)
    weights = tl.exp2(logsumexp - tl.max(logsumexp, 0))
    merged = tl.sum(weights[:, None] * results, 0) / tl.sum(weights, 0)
    tl.store(output_ptr + head * DIM + columns, merged, columns < DIM)
