"""A linear layer with an optional GELU before it: weight packing, the forward pass and the gradients."""

import math

from lcerank.jit import compile_kernel
from lcerank.nn.backends.cpu.kernels.functions import compute_gelu_and_derivative, gelu
from lcerank.nn.backends.cpu.kernels.products import (
    ALIGNMENT,
    matmul,
    pack_panels,
    pack_rows,
    transpose_panels_to_rows,
    transpose_rows_to_panels,
)
from lcerank.nn.backends.cpu.kernels.tile import FP32, INT8, TILE_COLUMNS, TILE_ROWS
from lcerank.nn.backends.cpu.kernels.vectors import (
    LANES,
    Matrix,
    allocate,
    fma,
    load,
    maximum,
    minimum,
    reduce_max,
    round_up,
    splat,
    store,
    store_bytes,
    store_scalar,
    submatrix,
    subroutine,
)

BLOCK_WORDS = 48 * 1024  # A block of input rows stays in the L2 cache while the weights are streamed.
BLOCK_TOKENS = 512


@subroutine
def _apply_gelu(x: Matrix, width: int, out: Matrix, approximate: bool) -> None:
    for column in range(0, width, LANES):
        store(out, 0, column, gelu(load(x, 0, column), approximate))


@subroutine
def quantize_row(x: Matrix, width: int, out: Matrix) -> None:
    """Store one row as unsigned bytes, followed by the scale and offset in x = scale * byte + offset. 0 is exact."""
    minima = maxima = splat(0.0)
    for column in range(0, width, 2 * LANES):
        a, b = load(x, 0, column), load(x, 0, column + LANES)
        minima, maxima = minimum(minima, minimum(a, b)), maximum(maxima, maximum(a, b))
    negative_range = reduce_max(0.0 - minima)
    scale = (reduce_max(maxima) + negative_range) / 254.0 + 1e-30  # One level is reserved for rounding the zero point.
    zero_point = math.ceil(negative_range / scale)
    inverse_scale = splat(1.0 / scale)
    for column in range(0, width, LANES):
        store_bytes(out, 0, column >> 2, fma(load(x, 0, column), inverse_scale, zero_point))
    store_scalar(out, 0, width // INT8, scale)
    store_scalar(out, 0, width // INT8 + 1, -zero_point * scale)


@compile_kernel
def pack_weight(
    precision: int,
    weight: Matrix,
    output_size: int,
    input_size: int,
    forward_panels: Matrix,
    backward_panels: Matrix,
    scratch: Matrix,
) -> None:
    """Pack the transpose of `weight` into `forward_panels`, and `weight` into `backward_panels` unless that is null."""
    depth = input_size // precision
    rows, scratch = allocate(scratch, TILE_COLUMNS, depth)
    for row in range(0, output_size, TILE_COLUMNS):
        source = submatrix(weight, row, 0)
        if precision != FP32:
            pack_rows(precision, source, TILE_COLUMNS, input_size, rows)
            source = rows
        transpose_rows_to_panels(source, TILE_COLUMNS, depth, submatrix(forward_panels, row // TILE_COLUMNS * depth, 0))
    if backward_panels[0]:
        pack_panels(precision, weight, output_size, input_size, backward_panels, output_size // precision)


@compile_kernel
def apply_linear(
    precision: int,
    x: Matrix,
    row_count: int,
    input_size: int,
    has_gelu: bool,
    panels: Matrix,
    channel_params: Matrix,
    output_size: int,
    out: Matrix,
    scratch: Matrix,
) -> None:
    """`channel_params` is the bias. In int8 two more rows hold each output's scale and the sum of its weights."""
    depth = input_size // precision
    block_count = (row_count * depth + BLOCK_WORDS - 1) // BLOCK_WORDS
    block_rows = round_up((row_count + block_count - 1) // block_count, TILE_ROWS)
    # The padded stride avoids cache-set conflicts.
    rows, scratch = allocate(scratch, block_rows, depth + LANES)
    activated, scratch = allocate(scratch, 1, input_size)
    for first_row in range(0, row_count, block_rows):
        block_size = min(block_rows, row_count - first_row)
        for row in range(block_size):
            source = submatrix(x, first_row + row, 0)
            if has_gelu:
                _apply_gelu(source, input_size, activated, precision != FP32)
                source = activated
            if precision == INT8:
                quantize_row(source, input_size, submatrix(rows, row, 0))
            else:
                pack_rows(precision, source, 1, input_size, submatrix(rows, row, 0))
        addend = channel_params if precision == INT8 else (channel_params[0], 0)
        matmul(precision, rows, block_size, panels, output_size, depth, addend, submatrix(out, first_row, 0))


@compile_kernel
def backpropagate_gelu(precision: int, x: Matrix, row_count: int, width: int, gradient: Matrix) -> None:
    """In place: multiply `gradient` by the GELU's derivative at `x`, and replace `x` with GELU(x)."""
    for row in range(row_count):
        for column in range(0, width, LANES):
            value, derivative = compute_gelu_and_derivative(load(x, row, column), precision != FP32)
            store(gradient, row, column, load(gradient, row, column) * derivative)
            store(x, row, column, value)


@compile_kernel
def add_weight_gradient(
    precision: int,
    x: Matrix,
    row_count: int,
    input_size: int,
    gradient: Matrix,
    output_size: int,
    weight_gradient: Matrix,
    bias_gradient: Matrix,
    scratch: Matrix,
) -> None:
    """Add gradient.T @ x to `weight_gradient`, and the sum of the rows of `gradient` to `bias_gradient`."""
    max_depth = BLOCK_TOKENS // precision
    x_panels, scratch = allocate(scratch, input_size // TILE_COLUMNS * max_depth, TILE_COLUMNS)
    gradient_panels, scratch = allocate(scratch, output_size // TILE_COLUMNS * max_depth, TILE_COLUMNS)
    transposed_gradient, scratch = allocate(scratch, output_size, max_depth + LANES)
    for first_row in range(0, row_count, BLOCK_TOKENS):
        block_size = min(BLOCK_TOKENS, row_count - first_row)
        depth = round_up(block_size, ALIGNMENT) // precision
        pack_panels(precision, submatrix(x, first_row, 0), block_size, input_size, x_panels, depth)
        pack_panels(precision, submatrix(gradient, first_row, 0), block_size, output_size, gradient_panels, depth)
        transpose_panels_to_rows(gradient_panels, output_size, depth, transposed_gradient)
        for row in range(first_row, first_row + block_size):
            for column in range(0, output_size, LANES):
                store(bias_gradient, 0, column, load(bias_gradient, 0, column) + load(gradient, row, column))
        matmul(
            precision, transposed_gradient, output_size, x_panels, input_size, depth, weight_gradient, weight_gradient
        )
