"""The passes over a chunk of logits that lie between the matrix products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey.kernels.triton.common import FLOOR, load_logits, squash, through_squash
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
        BLOCK=BLOCK_SIZE,
        num_warps=8,
    )
    return results


def differentiate(
    logits: Tensor, first: int, targets: Tensor, per_token: Tensor, vocabulary: Vocabulary, temperature: float
) -> Tensor:
    """Overwrite a slice of raw logits, whose first column is token `first`, with its gradient."""
    num_tokens, width = logits.shape
    _gradient_kernel[num_tokens, triton.cdiv(width, BLOCK_SIZE // 2)](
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
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits_ptr + token.to(tl.int64) * STRIDE
    peak = tl.full([], FLOOR, tl.float32)
    total = tl.zeros([], tl.float32)  # the sum of exp(x - peak)
    moment = tl.zeros([], tl.float32)  # the sum of exp(x - peak) * (x - peak)
    for start in range(0, SIZE, BLOCK):
        raw = load_logits(row, start, STRIDE, SIZE, BLOCK)
        scaled = tl.where(raw == -float("inf"), FLOOR, squash(raw, SOFTCAP) * inverse_temperature)
        new_peak = tl.maximum(peak, tl.max(scaled, 0))
        weights, decay = tl.exp(scaled - new_peak), tl.exp(peak - new_peak)
        moment = (moment + total * (peak - new_peak)) * decay + tl.sum(weights * (scaled - new_peak), 0)
        total = total * decay + tl.sum(weights, 0)
        peak = new_peak

    target = squash(tl.load(row + tl.load(targets_ptr + token)).to(tl.float32), SOFTCAP) * inverse_temperature
    tl.store(logprob_ptr + token, target - peak - tl.log(total))
    tl.store(entropy_ptr + token, tl.log(total) - moment / total)
    tl.store(logsumexp_ptr + token, peak + tl.log(total))


@triton.jit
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
    token, num_tokens = tl.program_id(0), tl.num_programs(0)
    logsumexp = tl.load(per_token_ptr + token)
    entropy = tl.load(per_token_ptr + num_tokens + token)
    grad_logprob = tl.load(per_token_ptr + 2 * num_tokens + token)
    grad_entropy = tl.load(per_token_ptr + 3 * num_tokens + token)

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = logits_ptr + token.to(tl.int64) * width + columns
    squashed = squash(tl.load(cells, columns < width, other=0.0).to(tl.float32), SOFTCAP)
    logprobs = squashed * inverse_temperature - logsumexp
    grad = tl.where(first + columns == tl.load(targets_ptr + token), grad_logprob, 0.0)
    grad -= tl.exp(logprobs) * (grad_logprob + grad_entropy * (logprobs + entropy))
    grad = through_squash(grad * inverse_temperature, squashed, SOFTCAP)
    tl.store(cells, tl.where(first + columns < SIZE, grad, 0.0), columns < width)
