"""The passes over a chunk of logits that lie between the matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.triton.common import FLOOR, LOG2_E, squash, through_squash
from covey.kernels.vocabulary import Vocabulary

BLOCK_SIZE = 4096


def reduce_rows(logits: Tensor, targets: Tensor, vocabulary: Vocabulary, temperature: float) -> tuple[Tensor, ...]:
    """Each row's log-probability of its target, entropy and log-sum-exp."""
    results = tuple(logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
    _reduce_kernel[(len(logits),)](
        logits,
        targets,
        *results,
        1 / temperature,
        STRIDE=logits.stride(0),
        SIZE=vocabulary.size,
        SOFTCAP=vocabulary.softcap,
        LANES=BLOCK_SIZE // 16,
        num_warps=8,
    )
    return results


def differentiate(
    logits: Tensor, first: int, targets: Tensor, per_token: Tensor, vocabulary: Vocabulary, temperature: float
) -> Tensor:
    """Overwrite a slice of raw logits, whose first column is token `first`, with its gradient."""
    num_tokens, width = logits.shape
    _gradient_kernel[(num_tokens * triton.cdiv(width, BLOCK_SIZE // 2),)](
        logits,
        targets,
        per_token,
        width,
        first,
        1 / temperature,
        SIZE=vocabulary.size,
        SOFTCAP=vocabulary.softcap,
        BLOCK=BLOCK_SIZE // 2,
    )
    return logits


@triton.jit
def _reduce_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    logprob_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    inverse_temperature: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each thread keeps sums of its own, in base 2, so that threads meet only at the end."""
    token = tl.program_id(0)
    row = logits_ptr + token.to(tl.int64) * STRIDE
    peaks = tl.full([LANES], FLOOR, tl.float32)
    totals = tl.zeros([LANES], tl.float32)  # the sum of 2^(x - peak)
    moments = tl.zeros([LANES], tl.float32)  # the sum of 2^(x - peak) * (x - peak)
    for start in tl.range(0, SIZE, 8 * LANES, num_stages=4):
        ids = start + 8 * tl.arange(0, LANES)[:, None] + tl.arange(0, 8)[None, :]
        # The row's STRIDE is aligned and SIZE seldom is, so masking the load by SIZE would make it two bytes wide.
        raw = tl.load(row + ids, ids < STRIDE).to(tl.float32)
        scaled = tl.where(ids < SIZE, squash(raw, SOFTCAP) * (inverse_temperature * LOG2_E), FLOOR)
        new_peaks = tl.maximum(peaks, tl.max(scaled, 1))
        shifted, decays = scaled - new_peaks[:, None], tl.exp2(peaks - new_peaks)
        weights = tl.exp2(shifted)
        moments = (moments + totals * (peaks - new_peaks)) * decays + tl.sum(weights * shifted, 1)
        totals, peaks = totals * decays + tl.sum(weights, 1), new_peaks

    peak = tl.max(peaks, 0)
    decays = tl.exp2(peaks - peak)
    total, moment = tl.sum(totals * decays, 0), tl.sum((moments + totals * (peaks - peak)) * decays, 0)
    target = squash(tl.load(row + tl.load(targets_ptr + token)).to(tl.float32), SOFTCAP) * inverse_temperature
    tl.store(logprob_ptr + token, target - peak / LOG2_E - tl.log(total))
    tl.store(entropy_ptr + token, tl.log(total) - moment / total / LOG2_E)
    tl.store(logsumexp_ptr + token, peak / LOG2_E + tl.log(total))


@triton.jit(do_not_specialize=["first"])
def _gradient_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    per_token_ptr: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    inverse_temperature: tl.tensor,
    SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    num_blocks = tl.cdiv(width, BLOCK)
    token, num_tokens = tl.program_id(0) // num_blocks, tl.num_programs(0) // num_blocks
    logsumexp = tl.load(per_token_ptr + token)
    entropy = tl.load(per_token_ptr + num_tokens + token)
    grad_logprob = tl.load(per_token_ptr + 2 * num_tokens + token)
    grad_entropy = tl.load(per_token_ptr + 3 * num_tokens + token)

    columns = tl.program_id(0) % num_blocks * BLOCK + tl.arange(0, BLOCK)
    cells = logits_ptr + token.to(tl.int64) * width + columns
    squashed = squash(tl.load(cells, columns < width, other=0.0).to(tl.float32), SOFTCAP)
    # All that is the same along the row is gathered first: what is done to each logit is most of this kernel's time.
    log2_probs = squashed * (inverse_temperature * LOG2_E) - logsumexp * LOG2_E
    slope = -grad_entropy * inverse_temperature / LOG2_E
    level = -(grad_logprob + grad_entropy * entropy) * inverse_temperature
    grad = tl.exp2(log2_probs) * (slope * log2_probs + level)
    target = tl.load(targets_ptr + token).to(tl.int32) - first
    grad = through_squash(
        tl.where(columns == target, grad + grad_logprob * inverse_temperature, grad), squashed, SOFTCAP
    )
    tl.store(cells, tl.where(columns < SIZE - first, grad, 0.0), columns < width)
