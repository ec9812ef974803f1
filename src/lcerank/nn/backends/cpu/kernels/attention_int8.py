"""Attention with both of its products in int8, for scoring. Every scale comes from the sequence's own tokens.

Keys and values are centred before they are quantised. For keys that leaves the softmax unchanged. For values it
means that the many weights too small for a byte count as a share of the mean value, and are not lost.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lcerank.jit import compile_kernel
from lcerank.nn.backends.cpu.kernels.attention import QUERY_BLOCK_SIZE, compute_row_max, get_key_window, mask_scores
from lcerank.nn.backends.cpu.kernels.functions import exp2
from lcerank.nn.backends.cpu.kernels.linear import quantize_row
from lcerank.nn.backends.cpu.kernels.products import ALIGNMENT, fill_zeros, matmul_slice, transpose_rows_to_panels
from lcerank.nn.backends.cpu.kernels.tile import INT8, TILE_COLUMNS
from lcerank.nn.backends.cpu.kernels.vectors import (
    LANES,
    Matrix,
    Vector,
    allocate,
    inline_function,
    interleave_bytes,
    load,
    maximum,
    minimum,
    reduce_sum,
    round_up,
    splat,
    store,
    store_bytes,
    store_scalar,
    submatrix,
    subroutine,
)

# Rows of `scales`. A product reads the first two as its bias and scale.
_MEAN, _SCALE, _INVERSE_SCALE = range(3)


@subroutine
def _compute_column_scales(x: Matrix, length: int, width: int, scales: Matrix) -> None:
    """Compute each column's mean, and the scale that maps its centred values to signed bytes."""
    sums, minima, maxima = scales, submatrix(scales, 1, 0), submatrix(scales, 2, 0)
    for row in range(length):
        for column in range(0, width, LANES):
            value = load(x, row, column)
            store(sums, 0, column, value + load(sums, 0, column) if row else value)
            store(minima, 0, column, minimum(value, load(minima, 0, column)) if row else value)
            store(maxima, 0, column, maximum(value, load(maxima, 0, column)) if row else value)
    for column in range(0, width, LANES):
        mean = load(sums, 0, column) * (1.0 / length)
        scale = maximum(load(maxima, 0, column) - mean, mean - load(minima, 0, column)) * (1.0 / 127) + 1e-20
        store(scales, _MEAN, column, mean)
        store(scales, _SCALE, column, scale)
        store(scales, _INVERSE_SCALE, column, 1.0 / scale)


@inline_function
def _quantize_value(x: Matrix, row: int, column: int, scales: Matrix) -> Vector:
    return (load(x, row, column) - load(scales, _MEAN, column)) * load(scales, _INVERSE_SCALE, column)


@subroutine
def _quantize_keys_and_values(
    x: Matrix, length: int, hidden_size: int, scales: Matrix, keys: Matrix, values: Matrix, panel_depth: int
) -> None:
    """Quantise the concatenated keys and values in `x`, to rows and to panels of bytes respectively."""
    last_row = length - 1
    for row in range(0, length, INT8):
        # Padding has no weight.
        a, b, c, d = (row, min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row))
        for column in range(0, hidden_size, LANES):
            for token in a, b, c, d:
                store_bytes(keys, token, column >> 2, _quantize_value(x, token, column, scales))
            value_column = hidden_size + column
            words = interleave_bytes(
                _quantize_value(x, a, value_column, scales),
                _quantize_value(x, b, value_column, scales),
                _quantize_value(x, c, value_column, scales),
                _quantize_value(x, d, value_column, scales),
            )
            store(values, column // TILE_COLUMNS * panel_depth + row // INT8, column % TILE_COLUMNS, words)


@subroutine
def _quantize_queries(x: Matrix, row_count: int, head_size: int, key_scales: Matrix, out: Matrix) -> None:
    """Multiply the queries by `key_scales` and the scale of a base-2 softmax, and quantise them."""
    factor = splat(head_size**-0.5 / math.log(2))
    for row in range(row_count):
        for column in range(0, head_size, LANES):
            store(out, row, column, load(x, row, column) * load(key_scales, 0, column) * factor)
    for row in range(row_count):
        quantize_row(submatrix(out, row, 0), head_size, submatrix(out, row, 0))


@subroutine
def _apply_softmax(scores: Matrix, row_count: int, length: int, query_index: int, window_radius: int) -> None:
    """Replace each row of `scores` with its softmax as bytes, scaled so that the maximum is 254."""
    padded_length = round_up(length, ALIGNMENT)
    for row in range(row_count):
        mask_scores(scores, row, length, query_index + row, window_radius)
        store(scores, row, padded_length, compute_row_max(scores, row, padded_length))
    for row in range(row_count):
        row_max, sums = load(scores, row, padded_length), splat(0.0)
        for column in range(0, padded_length, ALIGNMENT):
            a = exp2(load(scores, row, column) - row_max, True) * 254.0
            b = exp2(load(scores, row, column + LANES) - row_max, True) * 254.0
            store_bytes(scores, row, column >> 2, a)
            store_bytes(scores, row, (column + LANES) >> 2, b)
            sums = sums + (a + b)
        store_scalar(scores, row, padded_length // INT8, np.float32(1) / reduce_sum(sums))
        store_scalar(scores, row, padded_length // INT8 + 1, 0.0)


@compile_kernel
def compute_attention(
    qkv: Matrix,
    offsets: NDArray[np.int64],
    prefix_lengths: NDArray[np.int64],
    head_count: int,
    head_size: int,
    window_radius: int,
    out: Matrix,
    scratch: Matrix,
) -> None:
    """Write the output for the first `prefix_lengths[i]` tokens of each sequence i to consecutive rows of `out`."""
    precision, hidden_size = INT8, head_count * head_size
    depth, row_depth = head_size // precision, hidden_size // precision
    scales, scratch = allocate(scratch, 3, 2 * hidden_size)
    queries, scratch = allocate(scratch, QUERY_BLOCK_SIZE, head_size)
    ones, scratch = allocate(scratch, 1, head_size)
    for word in range(0, depth, LANES // precision):
        store_bytes(ones, 0, word, 1.0)
    store_scalar(ones, 0, depth, 1.0)
    store_scalar(ones, 0, depth + 1, 0.0)
    for sequence in range(len(offsets) - 1):
        offset, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        padded_length = round_up(length, ALIGNMENT)
        panel_depth = padded_length // precision
        rows, remaining = allocate(scratch, padded_length, row_depth)
        keys, remaining = allocate(remaining, padded_length // TILE_COLUMNS * row_depth, TILE_COLUMNS)
        values, remaining = allocate(remaining, hidden_size // TILE_COLUMNS * panel_depth, TILE_COLUMNS)
        # For each key: no bias, no scale, and the sum of its bytes.
        key_params, remaining = allocate(remaining, 3, padded_length)
        weights, remaining = allocate(remaining, QUERY_BLOCK_SIZE, padded_length + LANES)
        _compute_column_scales(submatrix(qkv, offset, hidden_size), length, 2 * hidden_size, scales)
        _quantize_keys_and_values(
            submatrix(qkv, offset, hidden_size), length, hidden_size, scales, rows, values, panel_depth
        )
        transpose_rows_to_panels(rows, padded_length, row_depth, keys)
        fill_zeros(key_params, 3, padded_length)
        for column in range(0, padded_length, LANES):
            store(key_params, 1, column, 1.0)
        for head in range(head_count):
            key, column = submatrix(keys, head * depth, 0), head * head_size
            matmul_slice(
                precision, ones, 1, key, padded_length, row_depth, depth, key_params, submatrix(key_params, 2, 0)
            )
            for row in range(0, prefix_lengths[sequence], QUERY_BLOCK_SIZE):
                row_count = min(QUERY_BLOCK_SIZE, prefix_lengths[sequence] - row)
                start, key_count = get_key_window(row, row_count, length, window_radius)
                width, window_keys = (
                    round_up(key_count, ALIGNMENT),
                    submatrix(key, start // TILE_COLUMNS * row_depth, 0),
                )
                _quantize_queries(
                    submatrix(qkv, offset + row, column),
                    row_count,
                    head_size,
                    submatrix(scales, _SCALE, column),
                    queries,
                )
                matmul_slice(
                    precision,
                    queries,
                    row_count,
                    window_keys,
                    width,
                    row_depth,
                    depth,
                    submatrix(key_params, 0, start),
                    weights,
                )
                _apply_softmax(weights, row_count, key_count, row - start, window_radius)
                value = submatrix(values, column // TILE_COLUMNS * panel_depth + start // precision, 0)
                value_params, target = (submatrix(scales, 0, hidden_size + column), submatrix(out, row, column))
                matmul_slice(
                    precision,
                    weights,
                    row_count,
                    value,
                    head_size,
                    panel_depth,
                    width // precision,
                    value_params,
                    target,
                )
        out = submatrix(out, prefix_lengths[sequence], 0)
