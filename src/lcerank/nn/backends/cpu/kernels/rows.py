"""Row-wise kernels: layer normalisation, dropout, GeGLU and rotary position embeddings."""

import math

import numpy as np
from numpy.typing import NDArray

from lcerank.jit import compile_kernel
from lcerank.nn.backends.cpu.kernels.functions import compute_gelu_and_derivative, gelu
from lcerank.nn.backends.cpu.kernels.vectors import (
    LANES,
    Matrix,
    fma,
    hash_to_uniform,
    inline_function,
    load,
    reduce_sum,
    select_if_less,
    splat,
    store,
)


@inline_function
def _compute_moments(x: Matrix, row: int, width: int, epsilon: float) -> tuple[float, float]:
    """Return a row's mean and the inverse of its standard deviation."""
    sums = squares = splat(0.0)
    for column in range(0, width, LANES):
        sums = sums + load(x, row, column)
    mean = reduce_sum(sums) / width
    for column in range(0, width, LANES):
        centred = load(x, row, column) - mean
        squares = fma(centred, centred, squares)
    return mean, 1.0 / math.sqrt(reduce_sum(squares) / width + epsilon)


@compile_kernel
def apply_layer_norm(
    x: Matrix, residual: Matrix, row_count: int, width: int, weight: Matrix, bias: Matrix, epsilon: float, out: Matrix
) -> None:
    """Add `residual`, unless it is null, to `x` in place, and write the normalised sum to `out`."""
    for row in range(row_count):
        for column in range(0, width if residual[0] else 0, LANES):
            store(x, row, column, load(x, row, column) + load(residual, row, column))
        mean, inverse_std = _compute_moments(x, row, width, epsilon)
        for column in range(0, width, LANES):
            normalized = (load(x, row, column) - mean) * inverse_std
            store(out, row, column, fma(normalized, load(weight, 0, column), load(bias, 0, column)))


@compile_kernel
def backpropagate_layer_norm(
    x: Matrix,
    gradient: Matrix,
    row_count: int,
    width: int,
    weight: Matrix,
    epsilon: float,
    weight_gradient: Matrix,
    bias_gradient: Matrix,
    out: Matrix,
) -> None:
    """Write the gradient of `x` to `out`, and accumulate into `weight_gradient` and `bias_gradient`."""
    for row in range(row_count):
        mean, inverse_std = _compute_moments(x, row, width, epsilon)
        sums = products = splat(0.0)
        for column in range(0, width, LANES):
            normalized, upstream = (load(x, row, column) - mean) * inverse_std, load(gradient, row, column)
            store(weight_gradient, 0, column, fma(upstream, normalized, load(weight_gradient, 0, column)))
            store(bias_gradient, 0, column, upstream + load(bias_gradient, 0, column))
            derivative = upstream * load(weight, 0, column)
            sums, products = sums + derivative, fma(derivative, normalized, products)
        mean_derivative, mean_product = reduce_sum(sums) / width, reduce_sum(products) / width
        for column in range(0, width, LANES):
            normalized = (load(x, row, column) - mean) * inverse_std
            derivative = load(gradient, row, column) * load(weight, 0, column)
            store(out, row, column, (derivative - fma(normalized, mean_product, mean_derivative)) * inverse_std)


@compile_kernel
def apply_dropout(x: Matrix, keys: NDArray[np.int64], site: int, width: int, rate: float, out: Matrix) -> None:
    """The mask is a hash of the token's key, the site and the column: never stored, and the same in any batch."""
    for row in range(len(keys)):
        for column in range(0, width, LANES):
            scaled = load(x, row, column) * (1.0 / (1.0 - rate))
            store(
                out, row, column, select_if_less(hash_to_uniform(keys[row] + site * width + column), rate, 0.0, scaled)
            )


@compile_kernel
def apply_geglu(x: Matrix, row_count: int, width: int, approximate: bool, out: Matrix) -> None:
    """`x` is twice as wide as `out`."""
    for row in range(row_count):
        for column in range(0, width, LANES):
            store(out, row, column, gelu(load(x, row, column), approximate) * load(x, row, width + column))


@compile_kernel
def backpropagate_geglu(
    x: Matrix, gradient: Matrix, row_count: int, width: int, approximate: bool, out: Matrix
) -> None:
    for row in range(row_count):
        for column in range(0, width, LANES):
            value, derivative = compute_gelu_and_derivative(load(x, row, column), approximate)
            upstream = load(gradient, row, column)
            store(out, row, column, upstream * derivative * load(x, row, width + column))
            store(out, row, width + column, upstream * value)


@compile_kernel
def apply_rope(x: Matrix, positions: NDArray[np.int64], table: Matrix, head_count: int, direction: float) -> None:
    """Rotate each row's first `head_count` heads in place. A `direction` of -1 gives the backward pass."""
    head_size = table[1]
    half_size = head_size // 2
    for row in range(len(positions)):
        for lane in range(0, half_size, LANES):
            cos, sin = load(table, positions[row], lane), load(table, positions[row], half_size + lane) * direction
            for column in range(lane, head_count * head_size, head_size):
                a, b = load(x, row, column), load(x, row, half_size + column)
                store(x, row, column, a * cos - b * sin)
                store(x, row, half_size + column, fma(a, sin, b * cos))
