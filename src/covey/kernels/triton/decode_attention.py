"""Paged attention for one new token. A program serves one sequence and one key head, with all its query heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.triton.common import attend, dot, load_heads, squash, store_heads, tile_width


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
    output = torch.empty_like(query)
    _decode_kernel[num_sequences, num_key_heads](
        query,
        key,
        value,
        address,
        pages,
        prompt_lengths,
        depths,
        output,
        pages.stride(0),
        scale,
        KEY_HEADS=num_key_heads,
        SHARING=sharing,
        HEIGHT=tile_width(sharing),
        DIM=dim,
        WIDTH=tile_width(dim),
        WINDOW=window,
        SOFTCAP=softcap,
        PAGE=page_size,
        TILE=max(16, min(128, 2**14 // (tile_width(dim) * key.element_size()))),  # 16 KB of keys at a time
        num_stages=3,
    )
    return output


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
) -> None:
    sequence, key_head = tl.program_id(0), tl.program_id(1)
    # The hint restores the alignment that a pointer argument would have had. Without it, loads are two bytes wide.
    cache = tl.multiple_of(tl.load(address_ptr).to(key_ptr.dtype), 16)
    pages = pages_ptr + sequence * pages_stride
    prompt_length = tl.load(prompt_lengths_ptr + sequence).to(tl.int32)
    depth = tl.load(depths_ptr + sequence).to(tl.int32)

    own_head = sequence * KEY_HEADS + key_head
    query_heads, real = own_head * SHARING + tl.arange(0, HEIGHT), tl.arange(0, HEIGHT) < SHARING
    query = load_heads(query_ptr, query_heads, real, DIM, WIDTH)

    # The new token goes to the cache for later steps. This step takes it from registers, so needs no barrier.
    columns = tl.arange(0, WIDTH)
    new_key = tl.load(key_ptr + own_head * DIM + columns, columns < DIM, other=0.0)
    new_value = tl.load(value_ptr + own_head * DIM + columns, columns < DIM, other=0.0)
    new_row = _slots(pages, depth, prompt_length, True, PAGE) * 2 * KEY_HEADS + key_head
    tl.store(cache + new_row * DIM + columns, new_key, columns < DIM)
    tl.store(cache + (new_row + KEY_HEADS) * DIM + columns, new_value, columns < DIM)
    peak = squash(tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, SOFTCAP)
    total = tl.full([HEIGHT], 1.0, tl.float32)
    output = tl.zeros([HEIGHT, WIDTH], tl.float32) + new_value.to(tl.float32)[None, :]

    oldest = tl.maximum(0, depth - WINDOW + 1) if WINDOW else 0
    for start in range(oldest, depth, TILE):
        depths = start + tl.arange(0, TILE)
        cached = depths < depth
        rows = _slots(pages, depths, prompt_length, cached, PAGE) * 2 * KEY_HEADS + key_head
        key = load_heads(cache, rows, cached, DIM, WIDTH)
        value = load_heads(cache, rows + KEY_HEADS, cached, DIM, WIDTH)
        scores = squash(dot(query, tl.trans(key)) * scale, SOFTCAP)
        peak, total, output = attend(tl.where(cached[None, :], scores, -float("inf")), value, peak, total, output)

    store_heads(output_ptr, query_heads, real, output / total[:, None], DIM, WIDTH)
