"""Flash attention over a packed stream, forward and backward.

Query i sees key j exactly when j <= i < seen_until[j]. A key head's queries are rows: token after token, and within a
token each query head that shares it. So a tile of rows spans few tokens, and nearly all of its keys need no mask.

Tiles are cut with no regard for segments, so the grid depends on the token count alone. A tile of queries needs just
two runs of keys, both given by its first token: that token's prompt, and all from the start of that token's segment.
Any later prompt lies in the second run. The backward pass uses no atomics, so it is deterministic.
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

# A prompt's keys are seen by its whole group. Several programs share each tile's queries, or the last to finish would
# keep the device waiting.
KEY_GRAD_PARTS = 4


def forward(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, scale: float, window: int, softcap: float
) -> tuple[Tensor, Tensor]:
    num_tokens, num_key_heads, _ = key.shape
    num_rows = num_tokens * query.shape[1] // num_key_heads
    output = torch.empty_like(query)
    logsumexp = query.new_empty((query.shape[1], num_tokens), dtype=torch.float32)  # laid out as [key heads, rows]
    options = _options(query, key, window, softcap)
    grid = (triton.cdiv(num_rows, options["TILE"]), num_key_heads)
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
    num_tokens, num_key_heads, _ = key.shape
    num_rows = num_tokens * query.shape[1] // num_key_heads
    # The first kernel leaves the second each row's log-sum-exp and output · grad_output, padded so as to need no mask.
    notes = logsumexp.new_zeros(num_key_heads, 2, (num_rows // 128 + 2) * 128)
    shared = (query, key, value, table, grad_output, notes, notes.shape[2])
    options = _options(query, key, window, softcap)

    grad_query = torch.empty_like(query)
    grid = (triton.cdiv(num_rows, options["TILE"]), num_key_heads)
    _query_grad_kernel[grid](*shared, logsumexp, output, grad_query, num_tokens, scale, **options)

    grad_key, grad_value = key.new_empty(2, KEY_GRAD_PARTS, *key.shape)
    num_programs = triton.cdiv(num_tokens, options["TILE"]) * num_key_heads * KEY_GRAD_PARTS
    _key_grad_kernel[(num_programs,)](*shared, grad_key, grad_value, num_tokens, scale, **options, PARTS=KEY_GRAD_PARTS)
    return grad_query, grad_key.sum(0), grad_value.sum(0)


def _options(query: Tensor, key: Tensor, window: int, softcap: float) -> dict[str, Any]:
    _, num_key_heads, dim = key.shape
    row_bytes = tile_width(dim) * query.element_size()
    return {
        "SHARING": query.shape[1] // num_key_heads,
        "KEY_HEADS": num_key_heads,
        "DIM": dim,
        "WIDTH": tile_width(dim),
        "WINDOW": window,
        "SOFTCAP": softcap,
        # Sized for 100 KB of shared memory, the least that a card with bf16 has. Larger tiles gain little on an H200.
        "TILE": 64 if row_bytes <= 256 and query.element_size() == 2 else 32 if row_bytes <= 512 else 16,
        "num_stages": 3 if row_bytes <= 128 else 2,
    }


@triton.jit
def _query_heads(
    rows: tl.tensor, key_head: tl.tensor, num_tokens: tl.tensor, SHARING: tl.constexpr, KEY_HEADS: tl.constexpr
) -> tl.tensor:
    """Where these rows are in [tokens x heads, dim]. Those past the end repeat the last, which spares loads a mask."""
    rows = tl.minimum(rows, num_tokens * SHARING - 1).to(tl.uint32)
    return rows + (rows // SHARING * (KEY_HEADS - 1) + key_head) * SHARING


@triton.jit
def _key_heads(keys: tl.tensor, key_head: tl.tensor, num_tokens: tl.tensor, KEY_HEADS: tl.constexpr) -> tl.tensor:
    return tl.minimum(keys, num_tokens - 1) * KEY_HEADS + key_head


@triton.jit
def _segment(table: tl.tensor, token: tl.tensor, num_tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The start and end of a token's prompt, and the start of its own segment."""
    cell = table + token
    return tl.load(cell + 3 * num_tokens), tl.load(cell + 4 * num_tokens), tl.load(cell + 2 * num_tokens)


@triton.jit
def _key_runs(
    table: tl.tensor,
    num_tokens: tl.tensor,
    SHARING: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For this program's tile of queries: the bounds of the first run of keys, and the start of the second.

    Then, with the runs laid end to end: how many keys, in whole tiles, all the queries see; and how many there are.
    """
    first_row = tl.program_id(0) * TILE
    first, last = first_row // SHARING, tl.minimum((first_row + TILE - 1) // SHARING, num_tokens - 1)
    prompt_start, prompt_end, own_start = _segment(table, first, num_tokens)
    if WINDOW:
        own_start = tl.maximum(own_start, first - WINDOW + 1)
        prompt_start = tl.maximum(prompt_start, prompt_end - WINDOW + 1)
        num_clear = 0
    else:
        _, last_prompt_end, last_own_start = _segment(table, last, num_tokens)
        num_clear = tl.where(last_prompt_end == prompt_end, prompt_end - prompt_start, 0)
        num_clear += tl.where(last_own_start == own_start, first + 1 - own_start, 0)
    num_keys = prompt_end - prompt_start + last + 1 - own_start
    return prompt_start, prompt_end, own_start, num_clear // TILE * TILE, num_keys


@triton.jit
def _keys_of_runs(
    start: tl.tensor, prompt_start: tl.tensor, prompt_end: tl.tensor, own_start: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """TILE keys from the two runs, laid end to end."""
    keys = prompt_start + start + tl.arange(0, TILE)
    return tl.where(keys < prompt_end, keys, keys - prompt_end + own_start)


@triton.jit
def _views(
    table: tl.tensor, queries: tl.tensor, num_tokens: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """What each query sees, as columns: the start and end of the keys in its prompt, and of those in its segment."""
    queries = tl.minimum(queries, num_tokens - 1)[:, None]
    prompt_start, prompt_end, own_start = _segment(table, queries, num_tokens)
    if WINDOW:
        prompt_start = tl.maximum(prompt_start, prompt_end + queries - own_start - WINDOW + 1)
        own_start = tl.maximum(own_start, queries - WINDOW + 1)
    return prompt_start, prompt_end, own_start, queries + 1


@triton.jit
def _is_between(keys: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (keys - start).to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32)


@triton.jit
def _is_visible(
    keys: tl.tensor, prompt_start: tl.tensor, prompt_end: tl.tensor, own_start: tl.tensor, own_end: tl.tensor
) -> tl.tensor:
    return _is_between(keys, prompt_start, prompt_end) | _is_between(keys, own_start, own_end)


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
    SHARING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, key_head = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    heads, real = _query_heads(rows, key_head, num_tokens, SHARING, KEY_HEADS), rows < num_tokens * SHARING
    prompt_start, prompt_end, own_start, num_clear, num_keys = _key_runs(table, num_tokens, SHARING, WINDOW, TILE)
    views = _views(table, rows // SHARING, num_tokens, WINDOW)
    query = load_heads(query_ptr, heads, None, DIM, WIDTH)

    peak = tl.full([TILE], FLOOR, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, WIDTH], tl.float32)
    # The masked steps are few. If both loops were pipelined, the assembler would run every product in series.
    for MASKED in tl.static_range(2):
        lower, upper = num_clear if MASKED else 0, num_keys if MASKED else num_clear
        for start in tl.range(lower, upper, TILE, num_stages=1 if MASKED else None):
            keys = _keys_of_runs(start, prompt_start, prompt_end, own_start, TILE)
            key = load_heads(key_ptr, _key_heads(keys, key_head, num_tokens, KEY_HEADS), None, DIM, WIDTH)
            value = load_heads(value_ptr, _key_heads(keys, key_head, num_tokens, KEY_HEADS), None, DIM, WIDTH)
            scores = score(dot(query, tl.trans(key)), scale, SOFTCAP)
            if MASKED:
                scores = tl.where(_is_visible(keys[None, :], *views), scores, -float("inf"))
            peak, total, output = attend(scores, scale, value, peak, total, output)

    total = tl.where(real, total, 1.0)
    store_heads(output_ptr, heads, real, output * (1 / total)[:, None], DIM, WIDTH)
    tl.store(logsumexp_ptr + key_head * num_tokens * SHARING + rows, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["num_tokens"])
def _query_grad_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    table: tl.tensor,
    grad_output_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    notes_width: tl.tensor,
    logsumexp_ptr: tl.tensor,
    output_ptr: tl.tensor,
    grad_query_ptr: tl.tensor,
    num_tokens: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, key_head = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    heads, real = _query_heads(rows, key_head, num_tokens, SHARING, KEY_HEADS), rows < num_tokens * SHARING
    prompt_start, prompt_end, own_start, num_clear, num_keys = _key_runs(table, num_tokens, SHARING, WINDOW, TILE)
    views = _views(table, rows // SHARING, num_tokens, WINDOW)
    query = load_heads(query_ptr, heads, None, DIM, WIDTH)
    grad_output = load_heads(grad_output_ptr, heads, None, DIM, WIDTH)
    delta = tl.sum(load_heads(output_ptr, heads, None, DIM, WIDTH).to(tl.float32) * grad_output.to(tl.float32), 1)
    logsumexp = tl.load(logsumexp_ptr + key_head * num_tokens * SHARING + rows, real, other=0.0)
    tl.store(notes_ptr + key_head * 2 * notes_width + rows, logsumexp, real)
    tl.store(notes_ptr + (key_head * 2 + 1) * notes_width + rows, delta, real)

    grad_query = tl.zeros([TILE, WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        lower, upper = num_clear if MASKED else 0, num_keys if MASKED else num_clear
        for start in tl.range(lower, upper, TILE, num_stages=1 if MASKED else None):
            keys = _keys_of_runs(start, prompt_start, prompt_end, own_start, TILE)
            key = load_heads(key_ptr, _key_heads(keys, key_head, num_tokens, KEY_HEADS), None, DIM, WIDTH)
            value = load_heads(value_ptr, _key_heads(keys, key_head, num_tokens, KEY_HEADS), None, DIM, WIDTH)
            scores = score(dot(query, tl.trans(key)), scale, SOFTCAP)
            grad_weights = dot(grad_output, tl.trans(value))
            weights = tl.exp2(scores * (scale * LOG2_E) - logsumexp[:, None])
            if MASKED:
                weights = tl.where(_is_visible(keys[None, :], *views), weights, 0.0)
            grad_query += dot(through_squash(weights * (grad_weights - delta[:, None]), scores * scale, SOFTCAP), key)

    store_heads(grad_query_ptr, heads, real, grad_query * scale, DIM, WIDTH)


@triton.jit(do_not_specialize=["num_tokens"])
def _key_grad_kernel(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    table: tl.tensor,
    grad_output_ptr: tl.tensor,
    notes_ptr: tl.tensor,
    notes_width: tl.tensor,
    grad_key_ptr: tl.tensor,
    grad_value_ptr: tl.tensor,
    num_tokens: tl.tensor,
    scale: tl.tensor,
    SHARING: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    part, key_head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % KEY_HEADS
    first = tl.program_id(0) // (PARTS * KEY_HEADS) * TILE
    keys = first + tl.arange(0, TILE)
    heads, real = _key_heads(keys, key_head, num_tokens, KEY_HEADS), keys < num_tokens
    first_rows = keys[:, None] * SHARING
    end_rows = tl.load(table + num_tokens + keys, real, other=0)[:, None] * SHARING
    end = tl.max(end_rows)
    notes = notes_ptr + key_head * 2 * notes_width
    key = load_heads(key_ptr, heads, None, DIM, WIDTH)
    value = load_heads(value_ptr, heads, None, DIM, WIDTH)

    grad_key = tl.zeros([TILE, WIDTH], tl.float32)
    grad_value = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(first * SHARING + part * TILE, end, PARTS * TILE):
        rows = start + tl.arange(0, TILE)
        query_heads = _query_heads(rows, key_head, num_tokens, SHARING, KEY_HEADS)
        query = load_heads(query_ptr, query_heads, None, DIM, WIDTH)
        grad_output = load_heads(grad_output_ptr, query_heads, None, DIM, WIDTH)
        logsumexp, delta = tl.load(notes + rows), tl.load(notes + notes_width + rows)
        scores = score(dot(key, tl.trans(query)), scale, SOFTCAP)  # [keys, queries], which saves two transposes
        grad_weights = dot(value, tl.trans(grad_output))
        visible = (first_rows <= rows[None, :]) & (rows[None, :] < end_rows)
        if WINDOW:
            query_depths = tl.load(table + rows // SHARING, rows < end, other=0)
            visible &= query_depths[None, :] - tl.load(table + keys, real, other=0)[:, None] < WINDOW
        weights = tl.where(visible, tl.exp2(scores * (scale * LOG2_E) - logsumexp[None, :]), 0.0)
        grad_value += dot(weights, grad_output)
        grad_key += dot(through_squash(weights * (grad_weights - delta[None, :]), scores * scale, SOFTCAP), query)

    heads += part * num_tokens * KEY_HEADS
    store_heads(grad_key_ptr, heads, real, grad_key * scale, DIM, WIDTH)
    store_heads(grad_value_ptr, heads, real, grad_value, DIM, WIDTH)
