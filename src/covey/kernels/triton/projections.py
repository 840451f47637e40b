"""Matrix products for few tokens, where the time goes on launches and on reading the weights.

So matrices that share an input share a launch, and a narrow product is cut along its long side too, until every
processor has weights to read.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from covey import devices
from covey.kernels.triton.common import dot, early_start, gate, wait_for_inputs
from covey.kernels.triton.rows import MOST_PARTS

# Of a program's tile of the output. Fewer rows are no faster, even for two tokens.
ROWS, COLUMNS = 64, 64


def project_three(inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    """The last two matrices have one shape."""
    outputs = [inputs.new_empty(len(inputs), len(weight)) for weight in weights]
    columns = COLUMNS // 2  # these matrices are the smallest, and wider tiles would leave processors idle
    grid = (triton.cdiv(len(inputs), ROWS), sum(triton.cdiv(len(weight), columns) for weight in weights))
    options = {"FIRST_HEIGHT": len(weights[0]), "OTHER_HEIGHT": len(weights[1]), **_options(inputs, 6, columns)}
    _three_kernel[grid](inputs, *weights, *biases, *outputs, len(inputs), **options)
    return outputs


def project_gated(inputs: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    height = len(gate_weight)
    output = inputs.new_empty(len(inputs), height)
    grid = (triton.cdiv(len(inputs), ROWS), triton.cdiv(height, COLUMNS))
    _gated_kernel[grid](inputs, gate_weight, up_weight, output, len(inputs), height, **_options(inputs, 4))
    return output


def project_in_parts(inputs: Tensor, weight: Tensor) -> Tensor:
    height, width = weight.shape
    tiles = (triton.cdiv(len(inputs), ROWS), triton.cdiv(height, COLUMNS))
    to_fill = 2 * devices.num_processors(inputs.device) // (tiles[0] * tiles[1])
    num_parts = max(1, min(to_fill, width // 256, MOST_PARTS))
    output = inputs.new_empty(num_parts, len(inputs), height, dtype=torch.float32)
    _parts_kernel[(*tiles, num_parts)](inputs, weight, output, len(inputs), height, **_options(inputs, 6))
    return output


def _options(inputs: Tensor, num_stages: int, columns: int = COLUMNS) -> dict[str, Any]:
    """So many stages take up to 96 KB of shared memory. Three fit in the 64 KB that AMD's cards have."""
    sizes = {"WIDTH": inputs.shape[1], "ROWS": ROWS, "COLUMNS": columns, "DEPTH": 128 // inputs.element_size()}
    stages = num_stages if devices.is_hopper_class(inputs.device) else 3
    return {**sizes, "num_stages": stages, **early_start(inputs.device)}


@triton.jit
def _load(
    base: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    columns = start + tl.arange(0, DEPTH)[None, :]
    return tl.load(base + rows[:, None] * WIDTH + columns, (rows[:, None] < num_rows) & (columns < WIDTH), other=0.0)


@triton.jit
def _store(
    base: tl.tensor, tile: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> None:
    tl.store(base + rows[:, None] * width + columns[None, :], tile, (rows[:, None] < num_rows) & (columns < width))


@triton.jit(do_not_specialize=["num_rows"])
def _three_kernel(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    second_weight_ptr: tl.tensor,
    third_weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    second_bias_ptr: tl.tensor,
    third_bias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    second_output_ptr: tl.tensor,
    third_output_ptr: tl.tensor,
    num_rows: tl.tensor,
    FIRST_HEIGHT: tl.constexpr,
    OTHER_HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    block, height = tl.program_id(1), FIRST_HEIGHT
    if block >= tl.cdiv(FIRST_HEIGHT, COLUMNS):
        block, height = block - tl.cdiv(FIRST_HEIGHT, COLUMNS), OTHER_HEIGHT
        weight_ptr, output_ptr = second_weight_ptr, second_output_ptr
        if second_bias_ptr is not None:
            bias_ptr = second_bias_ptr
        if block >= tl.cdiv(OTHER_HEIGHT, COLUMNS):
            block -= tl.cdiv(OTHER_HEIGHT, COLUMNS)
            weight_ptr, output_ptr = third_weight_ptr, third_output_ptr
            if third_bias_ptr is not None:
                bias_ptr = third_bias_ptr
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    wait_for_inputs(EARLY)
    if second_bias_ptr is not None:
        total += tl.load(bias_ptr + columns, columns < height, other=0.0).to(tl.float32)[None, :]
    for start in range(0, WIDTH, DEPTH):
        weight = _load(weight_ptr, columns, height, start, WIDTH, DEPTH)
        total += dot(_load(inputs_ptr, rows, num_rows, start, WIDTH, DEPTH), tl.trans(weight))
    _store(output_ptr, total, rows, num_rows, columns, height)


@triton.jit(do_not_specialize=["num_rows"])
def _gated_kernel(
    inputs_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    output_ptr: tl.tensor,
    num_rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gates, ups = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    wait_for_inputs(EARLY)
    for start in range(0, WIDTH, DEPTH):
        inputs = _load(inputs_ptr, rows, num_rows, start, WIDTH, DEPTH)
        gates += dot(inputs, tl.trans(_load(gate_ptr, columns, HEIGHT, start, WIDTH, DEPTH)))
        ups += dot(inputs, tl.trans(_load(up_ptr, columns, HEIGHT, start, WIDTH, DEPTH)))
    _store(output_ptr, gate(gates, ups), rows, num_rows, columns, HEIGHT)


@triton.jit(do_not_specialize=["num_rows"])
def _parts_kernel(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    num_rows: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part, num_steps = tl.program_id(2), tl.cdiv(tl.cdiv(WIDTH, DEPTH), tl.num_programs(2))
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    wait_for_inputs(EARLY)
    for step in range(num_steps):
        start = (part * num_steps + step) * DEPTH
        weight = _load(weight_ptr, columns, HEIGHT, start, WIDTH, DEPTH)
        total += dot(_load(inputs_ptr, rows, num_rows, start, WIDTH, DEPTH), tl.trans(weight))
    _store(output_ptr + part * num_rows * HEIGHT, total, rows, num_rows, columns, HEIGHT)
