"""Pieces that several kernels use.

They take constants as default arguments. If one read a global, Triton would key its cache of each kernel that calls it
by whether another had called it first.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from covey import devices

# Where a running maximum starts. It is finite so that a tile with nothing visible gives exp(-inf), not exp(nan).
FLOOR = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


def early_start(device: torch.device) -> dict[str, Any]:
    """Launch options for a kernel that calls `wait_for_inputs`."""
    return {"EARLY": True, "launch_pdl": True} if devices.is_hopper_class(device) else {"EARLY": False}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Such a kernel is launched while the one before it still runs, and may touch no memory until this returns."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def gate(gates: tl.tensor, ups: tl.tensor) -> tl.tensor:
    return gates * tl.sigmoid(gates) * ups


@triton.jit
def squash(x: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """SOFTCAP * tanh(x / SOFTCAP), or x if SOFTCAP is 0."""
    if SOFTCAP > 0:
        x = SOFTCAP * (2 * tl.sigmoid(x * (2 / SOFTCAP)) - 1)
    return x


@triton.jit
def through_squash(grad: tl.tensor, squashed: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Carry a gradient back through `squash`."""
    if SOFTCAP > 0:
        grad *= 1 - squashed * squashed * (1 / (SOFTCAP * SOFTCAP))
    return grad


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # Left alone, Triton would round fp32 operands to tf32.
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def score(products: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Attention scores over `scale`. It is applied last, where it costs nothing: see `attend`."""
    if SOFTCAP > 0:
        products = squash(products * scale, SOFTCAP) / scale
    return products


@triton.jit
def attend(
    scores: tl.tensor,
    scale: tl.tensor,
    value: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    LOG2_E: tl.constexpr = LOG2_E,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one tile of keys into a running softmax: its largest score, its denominator and its numerator.

    Peaks are in base 2, since that is the exponential that the hardware has.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
    weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return new_peak, total * decay + tl.sum(weights, 1), output * decay[:, None] + dot(weights, value)


@triton.jit
def load_heads(
    base: tl.tensor, heads: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Rows `heads` of a [rows, DIM] tensor, as a tile padded with zeros to WIDTH, a power of two."""
    columns = tl.arange(0, WIDTH)[None, :]
    real = columns < DIM if wanted is None else wanted[:, None] & (columns < DIM)
    return tl.load(base + heads.to(tl.int64)[:, None] * DIM + columns, real, other=0.0)


@triton.jit
def store_heads(
    base: tl.tensor, heads: tl.tensor, wanted: tl.tensor, tile: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, WIDTH)[None, :]
    tl.store(base + heads.to(tl.int64)[:, None] * DIM + columns, tile, wanted[:, None] & (columns < DIM))


@triton.jit
def load_logits(
    row: tl.tensor, start: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A block of raw logits in fp32, with -inf past the vocabulary's SIZE."""
    ids = start + tl.arange(0, BLOCK)
    # The row's STRIDE is aligned and SIZE seldom is, so masking the load by SIZE would make it two bytes wide.
    return tl.where(ids < SIZE, tl.load(row + ids, ids < STRIDE).to(tl.float32), -float("inf"))


def tile_width(size: int) -> int:
    """The smallest side of a matrix product's tile that holds `size`."""
    return max(16, triton.next_power_of_2(size))
