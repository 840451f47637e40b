"""Sampling in three launches: find each row's cut-off, weigh its blocks, and run the two races."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.triton.common import FLOOR, LOG2_E, load_logits, squash
from covey.kernels.vocabulary import Vocabulary


def sample(
    logits: Tensor,
    positions: Tensor,
    key: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    vocabulary: Vocabulary,
    block_size: int,
) -> tuple[Tensor, Tensor]:
    num_rows, num_blocks = len(logits), triton.cdiv(vocabulary.size, block_size)
    cutoff = torch.empty(num_rows, dtype=torch.float32, device=logits.device)
    weights = cutoff.new_empty(num_rows, 2, num_blocks)
    tokens, logprobs = torch.empty_like(positions), torch.empty_like(cutoff)
    shared = (logits, temperature, cutoff)
    options = {"STRIDE": logits.stride(0), "SIZE": vocabulary.size, "SOFTCAP": vocabulary.softcap}
    bits = 16 if logits.dtype == torch.bfloat16 else 32
    _cutoff_kernel[(num_rows,)](*shared, top_k, top_p, **options, BLOCK=4 * block_size, BITS=bits, num_warps=16)
    _weigh_kernel[num_rows, num_blocks](*shared, weights, **options, BLOCK=block_size, num_warps=2)
    _race_kernel[(num_rows,)](
        *shared,
        weights,
        key,
        positions,
        tokens,
        logprobs,
        **options,
        BLOCK=block_size,
        NUM_BLOCKS=num_blocks,
        ALL_BLOCKS=triton.next_power_of_2(num_blocks),
        num_warps=8,
    )
    return tokens, logprobs


@triton.jit
def _scale(raw: tl.tensor, temperature: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    scaled = squash(raw, SOFTCAP) * (1 / tl.where(temperature == 0, 1.0, temperature))
    return tl.where(raw == -float("inf"), raw, scaled) if SOFTCAP > 0 else scaled


@triton.jit
def _logsumexp(x: tl.tensor) -> tl.tensor:
    peak = tl.maximum(tl.max(x, 0), FLOOR)
    return peak + tl.log(tl.sum(tl.exp2((x - peak) * LOG2_E), 0))


@triton.jit
def _rank(raw: tl.tensor) -> tl.tensor:
    """An unsigned integer that orders as the float does."""
    bits = raw.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _tally(
    row: tl.tensor,
    lowest: tl.tensor,
    temperature: tl.tensor,
    peak: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    MASS: tl.constexpr,
) -> tl.tensor:
    """The number of tokens that rank at least `lowest`, or their unnormalised probability."""
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        raw = load_logits(row, start, STRIDE, SIZE, BLOCK)
        worth = tl.exp(_scale(raw, temperature, SOFTCAP) - peak) if MASS else 1.0
        total += tl.where(_rank(raw) >= lowest, worth, 0.0)
    return tl.sum(total, 0)


@triton.jit
def _highest_rank_keeping(
    target: tl.tensor,
    row: tl.tensor,
    temperature: tl.tensor,
    peak: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    MASS: tl.constexpr,
) -> tl.tensor:
    """Bisect, one bit a pass. That is exact, and far cheaper than sorting the row."""
    lowest = tl.zeros([], tl.uint32)
    bit = tl.full([], 1, tl.uint32) << 31
    for _ in range(BITS):
        enough = _tally(row, lowest | bit, temperature, peak, STRIDE, SIZE, SOFTCAP, BLOCK, MASS) >= target
        lowest = tl.where(enough, lowest | bit, lowest)
        bit >>= 1
    return lowest


@triton.jit
def _cutoff_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    cutoff_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """The smallest raw logit that top-k and top-p keep. A row with neither reads no logits."""
    index = tl.program_id(0)
    row = logits_ptr + index.to(tl.int64) * STRIDE
    temperature, top_p = tl.load(temperature_ptr + index), tl.load(top_p_ptr + index)
    top_k = tl.load(top_k_ptr + index).to(tl.float32)

    lowest = tl.zeros([], tl.uint32)
    if top_k > 0:
        lowest = _highest_rank_keeping(top_k, row, temperature, 0.0, STRIDE, SIZE, SOFTCAP, BLOCK, BITS, False)
    if top_p < 1:
        peak = tl.full([], FLOOR, tl.float32)
        for start in range(0, SIZE, BLOCK):
            peak = tl.maximum(
                peak, tl.max(_scale(load_logits(row, start, STRIDE, SIZE, BLOCK), temperature, SOFTCAP), 0)
            )
        mass = top_p * _tally(row, lowest, temperature, peak, STRIDE, SIZE, SOFTCAP, BLOCK, True)
        lowest = tl.maximum(
            lowest, _highest_rank_keeping(mass, row, temperature, peak, STRIDE, SIZE, SOFTCAP, BLOCK, BITS, True)
        )

    # Undo `_rank`. A rank below that of -inf gives a NaN, which cuts nothing: no logit compares less than it.
    bits = lowest.to(tl.int32, bitcast=True)
    tl.store(cutoff_ptr + index, (bits ^ ((~bits >> 31) | -0x80000000)).to(tl.float32, bitcast=True))


@triton.jit
def _weigh_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    cutoff_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Two log-weights for each block: of all its tokens, to normalise by, and the one that it races with."""
    index, block, num_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    temperature, cutoff = tl.load(temperature_ptr + index), tl.load(cutoff_ptr + index)
    raw = load_logits(logits_ptr + index.to(tl.int64) * STRIDE, block * BLOCK, STRIDE, SIZE, BLOCK)
    scaled = _scale(raw, temperature, SOFTCAP)
    whole = _logsumexp(scaled)
    racing = whole
    if temperature == 0:
        racing = tl.max(scaled, 0)
    elif cutoff > -float("inf"):
        racing = _logsumexp(tl.where(raw < cutoff, -float("inf"), scaled))
    tl.store(weights_ptr + index * 2 * num_blocks + block, whole)
    tl.store(weights_ptr + (index * 2 + 1) * num_blocks + block, racing)


@triton.jit
def _race(log_weights: tl.tensor, key: tl.tensor, counters: tl.tensor, greedy: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64) + counters.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = ((bits >> 41).to(tl.float32) + 0.5) * 2.0**-23
    return tl.argmax(log_weights + tl.where(greedy, 0.0, -tl.log(-tl.log(uniform))), 0)


@triton.jit
def _race_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    cutoff_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    key_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    ALL_BLOCKS: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = logits_ptr + index.to(tl.int64) * STRIDE
    temperature, cutoff = tl.load(temperature_ptr + index), tl.load(cutoff_ptr + index)
    key, counter = tl.load(key_ptr + index), tl.load(positions_ptr + index) << 32

    blocks = tl.arange(0, ALL_BLOCKS)
    weights = weights_ptr + index * 2 * NUM_BLOCKS + blocks
    whole = tl.load(weights, blocks < NUM_BLOCKS, other=-float("inf"))
    racing = tl.load(weights + NUM_BLOCKS, blocks < NUM_BLOCKS, other=-float("inf"))
    start = _race(racing, key, counter + BLOCK + blocks, temperature == 0) * BLOCK

    raw = load_logits(row, start, STRIDE, SIZE, BLOCK)
    kept = tl.where(raw < cutoff, -float("inf"), _scale(raw, temperature, SOFTCAP))
    token = start + _race(kept, key, counter + tl.arange(0, BLOCK), temperature == 0)
    token = tl.minimum(token, SIZE - 1)  # NaN logits must end in a NaN log-probability, not in a stray read

    tl.store(tokens_ptr + index, token)
    tl.store(
        logprobs_ptr + index, _scale(tl.load(row + token).to(tl.float32), temperature, SOFTCAP) - _logsumexp(whole)
    )
