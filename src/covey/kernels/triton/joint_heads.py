"""Normalising, turning and joining two streams' heads. A program takes one token, whose heads are a tile's rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SIZES = ["num_text", "num_tokens"]


def forward(text: Tensor, image: Tensor, norms: Tensor, turns: Tensor, epsilon: float) -> Tensor:
    joined = image.new_empty(len(image), len(turns), *image.shape[2:])
    _join_kernel[(len(image) * len(turns),)](
        text, image, norms, turns, joined, text.shape[1], len(turns), epsilon, **_tile(image)
    )
    return joined


def backward(
    grad: Tensor, text: Tensor, image: Tensor, norms: Tensor, turns: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of both streams, and each token's part in that of its norm."""
    found = torch.empty_like(text), torch.empty_like(image), turns.new_empty(len(image), *turns.shape)
    _part_kernel[(len(image) * len(turns),)](
        grad, text, image, norms, turns, *found, text.shape[1], len(turns), epsilon, **_tile(image)
    )
    return found


def _tile(states: Tensor) -> dict[str, int]:
    heads, dim = states.shape[2:]
    return {"HEADS": heads, "DIM": dim, "HEIGHT": triton.next_power_of_2(heads), "WIDTH": triton.next_power_of_2(dim)}


@triton.jit
def _place(num_text: tl.tensor, num_tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's token: its row once joined, its position, whether it is text, and its row in its own stream."""
    row = tl.program_id(0).to(tl.int64)
    sample, position = row // num_tokens, row % num_tokens
    is_text = position < num_text
    own_row = tl.where(is_text, sample * num_text + position, row - (sample + 1) * num_text)
    return row, position, is_text, own_row


@triton.jit
def _load_either(
    is_text: tl.tensor, text_ptr: tl.tensor, image_ptr: tl.tensor, cells: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """A branch, since not every card can choose between pointers."""
    if is_text:  # noqa: SIM108
        states = tl.load(text_ptr + cells, real, other=0.0)
    else:
        states = tl.load(image_ptr + cells, real, other=0.0)
    return states.to(tl.float32)


@triton.jit
def _turn(tile: tl.tensor, turns: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """Multiply each pair of neighbours, as a complex number, by its turn, or by the conjugate if SIGN is -1."""
    real, imaginary = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
    cos, sin = tl.split(tl.reshape(turns, (1, tile.shape[1] // 2, 2)))
    return tl.reshape(tl.join(real * cos - imaginary * (SIGN * sin), imaginary * cos + real * (SIGN * sin)), tile.shape)


@triton.jit(do_not_specialize=_SIZES)
def _join_kernel(
    text_ptr: tl.tensor,
    image_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    joined_ptr: tl.tensor,
    num_text: tl.tensor,
    num_tokens: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, position, is_text, own_row = _place(num_text, num_tokens)
    heads, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    cells, real = heads * DIM + columns, (heads < HEADS) & (columns < DIM)
    states = _load_either(is_text, text_ptr, image_ptr, own_row * (HEADS * DIM) + cells, real)
    weight = tl.load(norms_ptr + tl.where(is_text, 0, DIM) + columns, columns < DIM, other=0.0).to(tl.float32)
    turns = tl.load(turns_ptr + position * DIM + columns, columns < DIM, other=0.0)
    scale = tl.rsqrt(tl.sum(states * states, 1) / DIM + epsilon)[:, None]
    tl.store(joined_ptr + row * (HEADS * DIM) + cells, _turn(states * scale * weight, turns, 1), real)


@triton.jit(do_not_specialize=_SIZES)
def _part_kernel(
    grad_ptr: tl.tensor,
    text_ptr: tl.tensor,
    image_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    grad_text_ptr: tl.tensor,
    grad_image_ptr: tl.tensor,
    grad_norm_ptr: tl.tensor,
    num_text: tl.tensor,
    num_tokens: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, position, is_text, own_row = _place(num_text, num_tokens)
    heads, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    cells, real = heads * DIM + columns, (heads < HEADS) & (columns < DIM)
    own_cells = own_row * (HEADS * DIM) + cells
    states = _load_either(is_text, text_ptr, image_ptr, own_cells, real)
    weight = tl.load(norms_ptr + tl.where(is_text, 0, DIM) + columns, columns < DIM, other=0.0).to(tl.float32)
    turns = tl.load(turns_ptr + position * DIM + columns, columns < DIM, other=0.0)
    grad = _turn(tl.load(grad_ptr + row * (HEADS * DIM) + cells, real, other=0.0).to(tl.float32), turns, -1)

    scale = tl.rsqrt(tl.sum(states * states, 1) / DIM + epsilon)[:, None]
    unit = states * scale
    tl.store(grad_norm_ptr + row * DIM + columns, tl.sum(grad * unit, 0)[None, :], columns < DIM)
    grad *= weight
    grad = scale * (grad - unit * (tl.sum(grad * unit, 1)[:, None] / DIM))
    if is_text:
        tl.store(grad_text_ptr + own_cells, grad, real)
    else:
        tl.store(grad_image_ptr + own_cells, grad, real)
