"""Attention within each sequence of a packed batch, and its gradient.

A token's row of `qkv` is its query, key and value. A block of queries is scored at once against all keys in its
window: the block's scores fit the cache, so no online softmax is needed.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lcerank.jit import compile_kernel
from lcerank.nn.backends.cpu.kernels.functions import exp2
from lcerank.nn.backends.cpu.kernels.products import (
    ALIGNMENT,
    fill_zeros,
    get_null_matrix,
    matmul,
    matmul_slice,
    pack_panels,
    pack_rows,
    store_vector_pair,
    transpose_matrix,
    transpose_panels_to_rows,
    transpose_rows_to_panels,
)
from lcerank.nn.backends.cpu.kernels.tile import FP32, TILE_COLUMNS, TILE_ROWS
from lcerank.nn.backends.cpu.kernels.vectors import (
    LANES,
    Matrix,
    Vector,
    allocate,
    fma,
    get_lane_indices,
    inline_function,
    load,
    load_scalar,
    maximum,
    reduce_max,
    reduce_sum,
    round_up,
    select_if_less,
    splat,
    store,
    store_scalar,
    submatrix,
    subroutine,
)

QUERY_BLOCK_SIZE = 3 * TILE_ROWS
_BACKWARD_BLOCK_SIZE = 64


@subroutine
def _pack_centred_keys(
    precision: int, keys: Matrix, length: int, width: int, scale: float, mean: Matrix, rows: Matrix
) -> None:
    """Pack the keys minus their mean as rows, scaled for a base-2 softmax.

    That shifts each query's scores so that their mean is 0. The softmax is unchanged, its sum cannot underflow, and
    it rarely needs a pass to subtract the maximum.
    """
    fill_zeros(mean, 1, width)
    for row in range(length):
        for column in range(0, width, LANES):
            store(mean, 0, column, fma(load(keys, row, column), 1.0 / length, load(mean, 0, column)))
    factor = splat(scale / math.log(2))
    for row in range(length):
        for column in range(0, width, ALIGNMENT):
            a = load(keys, row, column) - load(mean, 0, column)
            b = load(keys, row, column + LANES) - load(mean, 0, column + LANES)
            store_vector_pair(precision, rows, row, column, a * factor, b * factor)


@inline_function
def get_key_window(row: int, row_count: int, length: int, window_radius: int) -> tuple[int, int]:
    """Return the first key that a block of queries attends to, aligned to ALIGNMENT, and the key count."""
    offset = max(row - window_radius, 0) // ALIGNMENT * ALIGNMENT
    return offset, min(row + row_count + window_radius, length) - offset


@inline_function
def mask_scores(scores: Matrix, row: int, length: int, query_index: int, window_radius: int) -> None:
    """Mask the padding after `length`, and the keys further than `window_radius` from `query_index`."""
    low, high = query_index - window_radius, min(query_index + window_radius + 1, length)
    for column in range(0, low, LANES):
        store(scores, row, column, select_if_less(get_lane_indices(), low - column, -1e30, load(scores, row, column)))
    for column in range(high // LANES * LANES, round_up(length, ALIGNMENT), LANES):
        store(scores, row, column, select_if_less(get_lane_indices(), high - column, load(scores, row, column), -1e30))


@inline_function
def compute_row_max(scores: Matrix, row: int, padded_length: int) -> Vector:
    even_maxima = odd_maxima = splat(-1e30)
    for column in range(0, padded_length, ALIGNMENT):
        even_maxima, odd_maxima = (
            maximum(even_maxima, load(scores, row, column)),
            maximum(odd_maxima, load(scores, row, column + LANES)),
        )
    return splat(reduce_max(maximum(even_maxima, odd_maxima)))


@subroutine
def _compute_attention_weights(
    precision: int,
    queries: Matrix,
    row_count: int,
    keys: Matrix,
    length: int,
    depth: int,
    window: tuple[int, int],
    storage_precision: int,
    weights: Matrix,
) -> None:
    """Store exp2(queries @ centred keys) in `storage_precision`, followed in each row by the inverse of its sum.

    `window` is the first query's index among the keys, and the window radius.
    """
    padded_length = round_up(length, ALIGNMENT)
    for subtract_max in range(2):
        matmul(precision, queries, row_count, keys, padded_length, depth, get_null_matrix(), weights)
        for row in range(row_count):
            mask_scores(weights, row, length, window[0] + row, window[1])
            if subtract_max:
                row_max = compute_row_max(weights, row, padded_length)
                for column in range(0, padded_length, LANES):
                    store(weights, row, column, load(weights, row, column) - row_max)
        out_of_range = False
        for row in range(row_count):
            sums = splat(0.0)
            for column in range(0, padded_length, ALIGNMENT):
                a = exp2(load(weights, row, column), precision != FP32)
                b = exp2(load(weights, row, column + LANES), precision != FP32)
                store_vector_pair(storage_precision, weights, row, column, a, b)
                sums = sums + (a + b)
            denominator = reduce_sum(sums)
            # With huge scores, rounding can also leave all of them far below 0.
            out_of_range |= not 2.0**-20 < denominator < 2.0**80
            store_scalar(weights, row, padded_length, np.float32(1) / denominator)
        if not out_of_range:
            return


@subroutine
def _average_values(
    precision: int,
    weights: Matrix,
    row_count: int,
    values: Matrix,
    panel_depth: int,
    length: int,
    width: int,
    out: Matrix,
) -> None:
    depth = (length + precision - 1) // precision
    matmul_slice(precision, weights, row_count, values, width, panel_depth, depth, get_null_matrix(), out)
    for row in range(row_count):
        factor = splat(load_scalar(weights, row, round_up(length, ALIGNMENT)))
        for column in range(0, width, LANES):
            store(out, row, column, load(out, row, column) * factor)


@compile_kernel
def compute_attention(
    precision: int,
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
    hidden_size, depth = head_count * head_size, head_size // precision
    mean, scratch = allocate(scratch, 1, hidden_size)
    for sequence in range(len(offsets) - 1):
        offset, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        padded_length = round_up(length, ALIGNMENT)
        panel_depth = (length + precision - 1) // precision
        rows, remaining = allocate(scratch, padded_length, 2 * head_count * depth + LANES)
        values, remaining = allocate(remaining, hidden_size // TILE_COLUMNS * panel_depth, TILE_COLUMNS)
        keys, remaining = allocate(remaining, padded_length // TILE_COLUMNS * depth, TILE_COLUMNS)
        weights, remaining = allocate(remaining, QUERY_BLOCK_SIZE, padded_length + LANES)
        pack_rows(precision, submatrix(qkv, offset, 0), prefix_lengths[sequence], hidden_size, rows)
        _pack_centred_keys(
            precision,
            submatrix(qkv, offset, hidden_size),
            length,
            hidden_size,
            head_size**-0.5,
            mean,
            submatrix(rows, 0, head_count * depth),
        )
        pack_panels(precision, submatrix(qkv, offset, 2 * hidden_size), length, hidden_size, values, panel_depth)
        for head in range(head_count):
            # Keys past `length` are uninitialised, and their scores are masked.
            transpose_rows_to_panels(submatrix(rows, 0, (head_count + head) * depth), padded_length, depth, keys)
            for row in range(0, prefix_lengths[sequence], QUERY_BLOCK_SIZE):
                row_count = min(QUERY_BLOCK_SIZE, prefix_lengths[sequence] - row)
                start, key_count = get_key_window(row, row_count, length, window_radius)
                query, key = (submatrix(rows, row, head * depth), submatrix(keys, start // TILE_COLUMNS * depth, 0))
                _compute_attention_weights(
                    precision, query, row_count, key, key_count, depth, (row - start, window_radius), precision, weights
                )
                value = submatrix(values, head * head_size // TILE_COLUMNS * panel_depth + start // precision, 0)
                _average_values(
                    precision,
                    weights,
                    row_count,
                    value,
                    panel_depth,
                    key_count,
                    head_size,
                    submatrix(out, row, head * head_size),
                )
        out = submatrix(out, prefix_lengths[sequence], 0)


@compile_kernel
def pool_tokens(
    x: Matrix,
    probes: Matrix,
    offsets: NDArray[np.int64],
    head_count: int,
    hidden_size: int,
    out: Matrix,
    scratch: Matrix,
) -> None:
    """Compute float32 attention from each sequence's `probes`, with its tokens as both keys and values."""
    precision = FP32
    mean, scratch = allocate(scratch, 1, hidden_size)
    for sequence in range(len(offsets) - 1):
        tokens, length = submatrix(x, offsets[sequence], 0), offsets[sequence + 1] - offsets[sequence]
        padded_length = round_up(length, ALIGNMENT)
        rows, remaining = allocate(scratch, padded_length, hidden_size)
        keys, remaining = allocate(remaining, padded_length // TILE_COLUMNS * hidden_size, TILE_COLUMNS)
        weights, remaining = allocate(remaining, head_count, padded_length + LANES)
        _pack_centred_keys(precision, tokens, length, hidden_size, 1.0, mean, rows)
        transpose_rows_to_panels(rows, padded_length, hidden_size, keys)
        full_window = 0, length + head_count
        _compute_attention_weights(
            precision,
            submatrix(probes, sequence * head_count, 0),
            head_count,
            keys,
            length,
            hidden_size,
            full_window,
            precision,
            weights,
        )
        values = rows[0], keys[1]
        pack_panels(precision, tokens, length, hidden_size, values, length)
        _average_values(
            precision,
            weights,
            head_count,
            values,
            length,
            length,
            hidden_size,
            submatrix(out, sequence * head_count, 0),
        )


@subroutine
def _backpropagate_softmax(
    weights: Matrix, score_gradients: Matrix, row_count: int, padded_length: int, head_size: int
) -> None:
    """In place: normalise `weights`, and convert `score_gradients` from their gradient to that of the raw scores."""
    scale = splat(1.0 / math.sqrt(head_size))
    for row in range(row_count):
        inverse_denominator, sums = splat(load_scalar(weights, row, padded_length)), splat(0.0)
        for column in range(0, padded_length, LANES):
            sums = fma(load(weights, row, column), load(score_gradients, row, column), sums)
        mean = reduce_sum(sums) * inverse_denominator
        for column in range(0, padded_length, LANES):
            weight = load(weights, row, column) * inverse_denominator
            store(weights, row, column, weight)
            store(score_gradients, row, column, weight * scale * (load(score_gradients, row, column) - mean))


@compile_kernel
def backpropagate_attention(
    precision: int,
    qkv: Matrix,
    gradient: Matrix,
    offsets: NDArray[np.int64],
    head_count: int,
    head_size: int,
    window_radius: int,
    out: Matrix,
    scratch: Matrix,
) -> None:
    """Write the gradient of `qkv` to `out`. The attention weights are recomputed, so memory is linear in length."""
    hidden_size, depth = head_count * head_size, head_size // precision
    mean, scratch = allocate(scratch, 1, hidden_size)
    for sequence in range(len(offsets) - 1):
        offset, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        padded_length = round_up(length, ALIGNMENT)
        panel_depth = padded_length // precision
        # Concatenated: queries, keys, values and the gradient as rows; queries, keys and the gradient as panels.
        rows, remaining = allocate(scratch, padded_length, 4 * head_count * depth + LANES)
        panels, remaining = allocate(remaining, 3 * hidden_size // TILE_COLUMNS * panel_depth, TILE_COLUMNS)
        keys, remaining = allocate(remaining, padded_length // TILE_COLUMNS * depth, TILE_COLUMNS)
        values, remaining = allocate(remaining, padded_length // TILE_COLUMNS * depth, TILE_COLUMNS)
        # The queries and the gradient, transposed.
        transposed_inputs, remaining = allocate(remaining, 2 * head_size, panel_depth + LANES)
        # The keys' and the values' gradients, transposed.
        sums, remaining = allocate(remaining, 2 * head_size, padded_length + LANES)
        key_value_gradients, remaining = allocate(remaining, padded_length, 2 * head_size)
        weights, remaining = allocate(remaining, _BACKWARD_BLOCK_SIZE, padded_length + LANES)
        score_gradients, remaining = allocate(remaining, _BACKWARD_BLOCK_SIZE, padded_length + LANES)
        block, remaining = allocate(remaining, padded_length // TILE_COLUMNS * _BACKWARD_BLOCK_SIZE, TILE_COLUMNS)
        pack_rows(precision, submatrix(qkv, offset, 0), length, 3 * hidden_size, rows)
        _pack_centred_keys(
            precision,
            submatrix(qkv, offset, hidden_size),
            length,
            hidden_size,
            head_size**-0.5,
            mean,
            submatrix(rows, 0, head_count * depth),
        )
        pack_rows(
            precision, submatrix(gradient, offset, 0), length, hidden_size, submatrix(rows, 0, 3 * head_count * depth)
        )
        fill_zeros(submatrix(rows, length, 0), padded_length - length, rows[1])
        head_depth = head_size // TILE_COLUMNS * panel_depth  # One head's panels.
        pack_panels(precision, submatrix(qkv, offset, 0), length, 2 * hidden_size, panels, panel_depth)
        pack_panels(
            precision,
            submatrix(gradient, offset, 0),
            length,
            hidden_size,
            submatrix(panels, 2 * head_count * head_depth, 0),
            panel_depth,
        )
        for head in range(head_count):
            transpose_rows_to_panels(submatrix(rows, 0, (head_count + head) * depth), padded_length, depth, keys)
            transpose_rows_to_panels(submatrix(rows, 0, (2 * head_count + head) * depth), padded_length, depth, values)
            transpose_panels_to_rows(submatrix(panels, head * head_depth, 0), head_size, panel_depth, transposed_inputs)
            transpose_panels_to_rows(
                submatrix(panels, (2 * head_count + head) * head_depth, 0),
                head_size,
                panel_depth,
                submatrix(transposed_inputs, head_size, 0),
            )
            fill_zeros(sums, 2 * head_size, padded_length)
            for row in range(0, length, _BACKWARD_BLOCK_SIZE):
                row_count = min(_BACKWARD_BLOCK_SIZE, length - row)
                start, key_count = get_key_window(row, row_count, length, window_radius)
                width, panel_offset = round_up(key_count, ALIGNMENT), start // TILE_COLUMNS * depth
                query, window = submatrix(rows, row, head * depth), (row - start, window_radius)
                _compute_attention_weights(
                    precision,
                    query,
                    row_count,
                    submatrix(keys, panel_offset, 0),
                    key_count,
                    depth,
                    window,
                    FP32,
                    weights,
                )
                upstream = submatrix(rows, row, (3 * head_count + head) * depth)
                matmul(
                    precision,
                    upstream,
                    row_count,
                    submatrix(values, panel_offset, 0),
                    width,
                    depth,
                    get_null_matrix(),
                    score_gradients,
                )
                _backpropagate_softmax(weights, score_gradients, row_count, width, head_size)
                block_depth = (row_count + precision - 1) // precision
                for row_offset, source in (0, score_gradients), (head_size, weights):
                    pack_panels(precision, source, row_count, width, block, block_depth)
                    target = submatrix(sums, row_offset, start)
                    matmul(
                        precision,
                        submatrix(transposed_inputs, row_offset, row // precision),
                        head_size,
                        block,
                        width,
                        block_depth,
                        target,
                        target,
                    )
                pack_rows(precision, score_gradients, row_count, width, score_gradients)
                key = submatrix(panels, (head_count + head) * head_depth + start // precision, 0)
                target = submatrix(out, offset + row, head * head_size)
                matmul_slice(
                    precision,
                    score_gradients,
                    row_count,
                    key,
                    head_size,
                    panel_depth,
                    width // precision,
                    get_null_matrix(),
                    target,
                )
            transpose_matrix(sums, 2 * head_size, padded_length, key_value_gradients)
            for row in range(length):
                for column in range(0, head_size, LANES):
                    store(
                        out,
                        offset + row,
                        hidden_size + head * head_size + column,
                        load(key_value_gradients, row, column),
                    )
                    store(
                        out,
                        offset + row,
                        2 * hidden_size + head * head_size + column,
                        load(key_value_gradients, row, head_size + column),
                    )
