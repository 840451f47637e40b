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

from covey.kernels.triton.common import (
    FLOOR,
    LOG2_E,
    attend,
    dot,
    load_heads,
    score,
    store_heads,
    through_squash,
    tile_width,
)


def forward(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float, window: int, softcap: float
) -> tuple[Tensor, Tensor]:
    num_tokens, num_heads, _ = query.shape
    output = torch.empty_like(query)
    logsumexp = query.new_empty((num_heads, num_tokens), dtype=torch.float32)
    options, tiles = _options(query, key, window, softcap), _tiles(query, "forward")
    grid = (triton.cdiv(num_tokens, tiles["TILE"]) * num_heads,)
    _forward_kernel[grid](query, key, value, table, output, logsumexp, num_tokens, scale, **options, **tiles)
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
    shared = (query, key, value, table, grad_output, logsumexp, delta)
    tiles = _tiles(query, "queries")
    grid = (triton.cdiv(num_tokens, tiles["TILE"]) * num_heads,)
    _query_grad_kernel[grid](*shared, output, grad_query, num_tokens, scale, **options, **tiles)
    tiles = _tiles(query, "keys")
    grid = (triton.cdiv(num_tokens, tiles["TILE"]) * key.shape[1],)
    _key_grad_kernel[grid](*shared, grad_key, grad_value, num_tokens, scale, **options, **tiles)
    return grad_query, grad_key, grad_value


def _options(query: Tensor, key: Tensor, window: int, softcap: float) -> dict[str, Any]:
    _, num_heads, dim = query.shape
    sizes = {"HEADS": num_heads, "KEY_HEADS": key.shape[1], "DIM": dim, "WIDTH": tile_width(dim)}
    return {**sizes, "WINDOW": window, "SOFTCAP": softcap}


def _tiles(query: Tensor, kernel: str) -> dict[str, Any]:
    """A program owns TILE tokens, and walks over those on the other side STEP at a time."""
    row_bytes = tile_width(query.shape[2]) * query.element_size()
    # Sized for 100 KB of shared memory, the least that a card with bf16 has.
    side = 64 if row_bytes <= 256 and query.element_size() == 2 else 32 if row_bytes <= 512 else 16
    return {"TILE": side, "STEP": side, "num_stages": 3 if row_bytes <= 128 else 2}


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
def _num_clear_keys(
    table: tl.tensor, first: tl.tensor, num_tokens: tl.tensor, WINDOW: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """How many keys, from the start of the two runs, every query in the tile sees. They need no mask."""
    prompt_start, prompt_end, own_start = _key_runs(table, first, num_tokens, 0)
    _, last_prompt_end, last_own_start = _key_runs(table, tl.minimum(first + TILE, num_tokens) - 1, num_tokens, 0)
    in_prompt = tl.where(last_prompt_end == prompt_end, prompt_end - prompt_start, 0)
    return 0 if WINDOW else in_prompt + tl.where(last_own_start == own_start, first - own_start, 0)


@triton.jit
def _keys_of_runs(
    start: tl.tensor, prompt_start: tl.tensor, prompt_end: tl.tensor, own_start: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """STEP keys from the two runs, laid end to end."""
    keys = prompt_start + start + tl.arange(0, STEP)
    return tl.where(keys < prompt_end, keys, keys - prompt_end + own_start)


@triton.jit
def _seen_until(table: tl.tensor, keys: tl.tensor, num_tokens: tl.tensor) -> tl.tensor:
    return tl.load(table + num_tokens + keys, keys < num_tokens, other=0)


@triton.jit
def _mask(
    scores: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    seen_until: tl.tensor,
    num_tokens: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """`queries` and `keys` are a row and a column, in either order. `seen_until` lies as `keys` does."""
    visible = (keys <= queries) & (queries < seen_until)
    if WINDOW:
        query_depths = tl.load(table + queries, queries < num_tokens, other=0)
        visible &= query_depths - tl.load(table + keys, keys < num_tokens, other=0) < WINDOW
    return tl.where(visible, scores, -float("inf"))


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
    STEP: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) // HEADS * TILE, tl.program_id(0) % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    queries = first + tl.arange(0, TILE)
    query = load_heads(query_ptr, queries * HEADS + head, queries < num_tokens, DIM, WIDTH)
    prompt_start, prompt_end, own_start = _key_runs(table, first, num_tokens, WINDOW)
    num_clear = _num_clear_keys(table, first, num_tokens, WINDOW, TILE)

    peak = tl.full([TILE], FLOOR, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, prompt_end - prompt_start + first + TILE - own_start, STEP):
        keys = _keys_of_runs(start, prompt_start, prompt_end, own_start, STEP)
        key = load_heads(key_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        value = load_heads(value_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        scores, seen_until = score(query, key, scale, SOFTCAP), _seen_until(table, keys, num_tokens)
        if start + STEP > num_clear:
            scores = _mask(scores, table, queries[:, None], keys[None, :], seen_until[None, :], num_tokens, WINDOW)
        peak, total, output = attend(scores, value, peak, total, output)

    total = tl.where(queries < num_tokens, total, 1.0)
    store_heads(output_ptr, queries * HEADS + head, queries < num_tokens, output / total[:, None], DIM, WIDTH)
    tl.store(logsumexp_ptr + head * num_tokens + queries, peak + tl.log2(total), queries < num_tokens)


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
    STEP: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) // HEADS * TILE, tl.program_id(0) % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    queries = first + tl.arange(0, TILE)
    rows, real = queries * HEADS + head, queries < num_tokens
    query = load_heads(query_ptr, rows, real, DIM, WIDTH)
    grad_output = load_heads(grad_output_ptr, rows, real, DIM, WIDTH)
    delta = tl.sum(load_heads(output_ptr, rows, real, DIM, WIDTH).to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(delta_ptr + head * num_tokens + queries, delta, real)
    logsumexp = tl.load(logsumexp_ptr + head * num_tokens + queries, real, other=0.0)
    prompt_start, prompt_end, own_start = _key_runs(table, first, num_tokens, WINDOW)
    num_clear = _num_clear_keys(table, first, num_tokens, WINDOW, TILE)

    grad_query = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, prompt_end - prompt_start + first + TILE - own_start, STEP):
        keys = _keys_of_runs(start, prompt_start, prompt_end, own_start, STEP)
        key = load_heads(key_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        value = load_heads(value_ptr, keys * KEY_HEADS + key_head, keys < num_tokens, DIM, WIDTH)
        scores, seen_until = score(query, key, scale, SOFTCAP), _seen_until(table, keys, num_tokens)
        grad_weights = dot(grad_output, tl.trans(value))
        shifted = scores - logsumexp[:, None]
        if start + STEP > num_clear:
            shifted = _mask(shifted, table, queries[:, None], keys[None, :], seen_until[None, :], num_tokens, WINDOW)
        grad_scores = tl.exp2(shifted) * (grad_weights - delta[:, None])
        grad_query += dot(through_squash(grad_scores, scores, SOFTCAP * LOG2_E), key)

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
    STEP: tl.constexpr,
) -> None:
    first, key_head = tl.program_id(0) // KEY_HEADS * TILE, tl.program_id(0) % KEY_HEADS
    keys = first + tl.arange(0, TILE)
    rows, real = keys * KEY_HEADS + key_head, keys < num_tokens
    key = load_heads(key_ptr, rows, real, DIM, WIDTH)
    value = load_heads(value_ptr, rows, real, DIM, WIDTH)
    seen_until = _seen_until(table, keys, num_tokens)
    num_steps = tl.cdiv(tl.max(seen_until, 0) - first, STEP)
    clear_until = 0 if WINDOW else tl.min(seen_until, 0)  # queries between the tile and this see all of its keys

    grad_key = tl.zeros([TILE, WIDTH], tl.float32)
    grad_value = tl.zeros([TILE, WIDTH], tl.float32)
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    for index in range(num_steps * SHARING):
        head = key_head * SHARING + index % SHARING
        start = first + index // SHARING * STEP
        queries = start + tl.arange(0, STEP)
        query = load_heads(query_ptr, queries * HEADS + head, queries < num_tokens, DIM, WIDTH)
        grad_output = load_heads(grad_output_ptr, queries * HEADS + head, queries < num_tokens, DIM, WIDTH)
        logsumexp = tl.load(logsumexp_ptr + head * num_tokens + queries, queries < num_tokens, other=0.0)
        delta = tl.load(delta_ptr + head * num_tokens + queries, queries < num_tokens, other=0.0)
        scores = score(key, query, scale, SOFTCAP)  # [keys, queries], which saves two transposes
        grad_weights = dot(value, tl.trans(grad_output))
        shifted = scores - logsumexp[None, :]
        if (start < first + TILE) | (start + STEP > clear_until):
            shifted = _mask(shifted, table, queries[None, :], keys[:, None], seen_until[:, None], num_tokens, WINDOW)
        weights = tl.exp2(shifted)
        grad_value += dot(weights, grad_output)
        grad_scores = weights * (grad_weights - delta[None, :])
        grad_key += dot(through_squash(grad_scores, scores, SOFTCAP * LOG2_E), query)

    store_heads(grad_key_ptr, rows, real, grad_key * scale, DIM, WIDTH)
    store_heads(grad_value_ptr, rows, real, grad_value, DIM, WIDTH)
