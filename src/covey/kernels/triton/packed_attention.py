"""Flash attention over a packed stream, forward and backward.

Query i sees key j exactly when j <= i < seen_until[j]. Tiles are cut from the stream with no regard for segments, so
the grid depends on the token count alone. A tile of queries needs just two runs of keys, both given by its first
token: that token's prompt, and all from the start of that token's segment. Any later prompt lies in the second run.
The backward pass uses no atomics, so it is deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.triton.common import FLOOR, attend, dot, load_heads, squash, store_heads, through_squash, tile_width


def forward(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float, window: int, softcap: float
) -> tuple[Tensor, Tensor]:
    num_tokens, num_heads, _ = query.shape
    output = torch.empty_like(query)
    logsumexp = query.new_empty((num_heads, num_tokens), dtype=torch.float32)
    options = _options(query, key, window, softcap)
    grid = (triton.cdiv(num_tokens, options["TILE"]), num_heads)
    _forward_kernel[grid](query, key, value, table, output, logsumexp, num_tokens, scale, **options)
    return output, logsumexp


def backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
    window: int,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    num_tokens, num_heads, _ = query.shape
    grad_query, grad_key, grad_value = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
    delta = torch.empty_like(logsumexp)  # output · grad_output: the first kernel writes it, and the second reads it
    options = _options(query, key, window, softcap)
    num_tiles = triton.cdiv(num_tokens, options["TILE"])
    shared = (query, key, value, table, grad_output, logsumexp, delta)
    _query_grad_kernel[num_tiles, num_heads](*shared, output, grad_query, num_tokens, scale, **options)
    _key_grad_kernel[num_tiles, key.shape[1]](*shared, grad_key, grad_value, num_tokens, scale, **options)
    return grad_query, grad_key, grad_value


def _options(query: Tensor, key: Tensor, window: int, softcap: float) -> dict[str, Any]:
    width = tile_width(query.shape[2])
    row_bytes = width * query.element_size()
    return {
        "HEADS": query.shape[1],
        "KEY_HEADS": key.shape[1],
        "DIM": query.shape[2],
        "WIDTH": width,
        "WINDOW": window,
        "SOFTCAP": softcap,
        # Sized for 100 KB of shared memory, the least that a card with bf16 has.
        "TILE": 64 if row_bytes <= 256 and query.element_size() == 2 else 32 if row_bytes <= 512 else 16,
        "num_stages": 3 if row_bytes <= 128 else 2,
    }


@triton.jit
def _key_runs(
    table: tl.tensor, first: tl.tensor, num_tokens: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For the tile of queries that starts at `first`: the bounds of the first run, and the start of the second."""
    own_start = tl.load(table + 2 * num_tokens + first)
    prompt_start = tl.load(table + 3 * num_tokens + first)
    prompt_end = tl.load(table + 4 * num_tokens + first)
    if WINDOW:
        own_start = tl.maximum(own_start, first - WINDOW + 1)
        prompt_start = tl.maximum(prompt_start, prompt_end - WINDOW + 1)
    return prompt_start, prompt_end, own_start


@triton.jit
def _keys_of_runs(
    start: tl.tensor, prompt_start: tl.tensor, prompt_end: tl.tensor, own_start: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """TILE keys from the two runs, laid end to end."""
    keys = prompt_start + start + tl.arange(0, TILE)
    return tl.where(keys < prompt_end, keys, keys - prompt_end + own_start)


@triton.jit
def _is_visible(
    table: tl.tensor, queries: tl.tensor, keys: tl.tensor, num_tokens: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    """`queries` and `keys` are a row and a column, in either order."""
    visible = (keys <= queries) & (queries < tl.load(table + num_tokens + keys, keys < num_tokens, other=0))
    if WINDOW:
        query_depths = tl.load(table + queries, queries < num_tokens, other=0)
        visible &= query_depths - tl.load(table + keys, keys < num_tokens, other=0) < WINDOW
    return visible


@triton.jit(do_not_specialize=["num_tokens"])
def _forward_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    table: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    num_tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    queries = first + tl.arange(0, TILE)
    query = load_heads(query_ptr, queries * HEADS + head, queries < num_tokens, DIM, WIDTH)
    prompt_start, prompt_end, own_start = _key_runs(table, first, num_tokens, WINDOW)

    peak = tl.full([TILE], FLOOR, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, prompt_end - prompt_start + first + TILE - own_start, TILE):
        keys = _keys_of_runs(start, prompt_start, prompt_end, own_start, TILE)
        key = load_heads(key_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        value = load_heads(value_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        scores = squash(dot(query, tl.trans(key)) * scale, SOFTCAP)
        visible = _is_visible(table, queries[:, None], keys[None, :], num_tokens, WINDOW)
        peak, total, output = attend(tl.where(visible, scores, -float("inf")), value, peak, total, output)

    total = tl.where(queries < num_tokens, total, 1.0)
    store_heads(output_ptr, queries * HEADS + head, queries < num_tokens, output / total[:, None], DIM, WIDTH)
    tl.store(logsumexp_ptr + head * num_tokens + queries, peak + tl.log(total), queries < num_tokens)


@triton.jit(do_not_specialize=["num_tokens"])
def _query_grad_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    table: tl.tensor,
    grad_output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    output_ptr: tl.tensor,
    grad_query_ptr: tl.tensor,
    num_tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    key_head = head // (HEADS // KEY_HEADS)
    queries = first + tl.arange(0, TILE)
    rows, real = queries * HEADS + head, queries < num_tokens
    query = load_heads(query_ptr, rows, real, DIM, WIDTH)
    grad_output = load_heads(grad_output_ptr, rows, real, DIM, WIDTH)
    delta = tl.sum(load_heads(output_ptr, rows, real, DIM, WIDTH).to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(delta_ptr + head * num_tokens + queries, delta, real)
    logsumexp = tl.load(logsumexp_ptr + head * num_tokens + queries, real, other=0.0)
    prompt_start, prompt_end, own_start = _key_runs(table, first, num_tokens, WINDOW)

    grad_query = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, prompt_end - prompt_start + first + TILE - own_start, TILE):
        keys = _keys_of_runs(start, prompt_start, prompt_end, own_start, TILE)
        key = load_heads(key_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        value = load_heads(value_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        scores = squash(dot(query, tl.trans(key)) * scale, SOFTCAP)
        visible = _is_visible(table, queries[:, None], keys[None, :], num_tokens, WINDOW)
        weights = tl.exp(tl.where(visible, scores - logsumexp[:, None], -float("inf")))
        grad_scores = weights * (dot(grad_output, tl.trans(value)) - delta[:, None])
        grad_query += dot(through_squash(grad_scores, scores, SOFTCAP), key)

    store_heads(grad_query_ptr, rows, real, grad_query * scale, DIM, WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def _key_grad_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    table: tl.tensor,
    grad_output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    grad_key_ptr: tl.tensor,
    grad_value_ptr: tl.tensor,
    num_tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, key_head = tl.program_id(0) * TILE, tl.program_id(1)
    keys = first + tl.arange(0, TILE)
    rows, real = keys * KEY_HEADS + key_head, keys < num_tokens
    key = load_heads(key_ptr, rows, real, DIM, WIDTH)
    value = load_heads(value_ptr, rows, real, DIM, WIDTH)
    num_query_tiles = tl.cdiv(tl.max(tl.load(table + num_tokens + keys, real, other=0), 0) - first, TILE)

    grad_key = tl.zeros([TILE, WIDTH], tl.float32)
    grad_value = tl.zeros([TILE, WIDTH], tl.float32)
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    for index in range(num_query_tiles * SHARING):
        head = key_head * SHARING + index % SHARING
        queries = first + index // SHARING * TILE + tl.arange(0, TILE)
        query = load_heads(query_ptr, queries * HEADS + head, queries < num_tokens, DIM, WIDTH)
        grad_output = load_heads(grad_output_ptr, queries * HEADS + head, queries < num_tokens, DIM, WIDTH)
        logsumexp = tl.load(logsumexp_ptr + head * num_tokens + queries, queries < num_tokens, other=0.0)
        delta = tl.load(delta_ptr + head * num_tokens + queries, queries < num_tokens, other=0.0)
        scores = squash(dot(key, tl.trans(query)) * scale, SOFTCAP)  # [keys, queries], which saves two transposes
        visible = _is_visible(table, queries[None, :], keys[:, None], num_tokens, WINDOW)
        weights = tl.exp(tl.where(visible, scores - logsumexp[None, :], -float("inf")))
        grad_value += dot(weights, grad_output)
        grad_scores = weights * (dot(value, tl.trans(grad_output)) - delta[None, :])
        grad_key += dot(through_squash(grad_scores, scores, SOFTCAP), query)

    store_heads(grad_key_ptr, rows, real, grad_key * scale, DIM, WIDTH)
    store_heads(grad_value_ptr, rows, real, grad_value, DIM, WIDTH)
