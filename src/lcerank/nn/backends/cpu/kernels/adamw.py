"""AdamW over one flat array of weights, in blocks, and the reduction of the replicas' gradients."""

import numpy as np
from numpy.typing import NDArray

from lcerank.jit import compile_kernel
from lcerank.nn.backends.cpu.kernels.vectors import (
    LANES,
    Matrix,
    fma,
    load,
    reduce_sum,
    select_if_less,
    splat,
    sqrt,
    store,
)

BLOCK_SIZE = 64  # Equal to the alignment of the optimizers' flat buffers.

# A block's mode, stored in training states. An inactive block has never had a gradient, so its moments are zero.
INACTIVE, WITHOUT_DECAY, WITH_DECAY = 0, 1, 2


@compile_kernel
def reduce_gradients(
    gradients: Matrix, replica_count: int, block_modes: NDArray[np.uint8], start: int, stop: int
) -> float:
    """Add each replica's gradient to replica 0 and clear it, and return the total's sum of squares."""
    sum_of_squares = 0.0
    for block in range(start, stop):
        if block_modes[block] != INACTIVE:
            sums = splat(0.0)
            for word in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE, LANES):
                gradient = load(gradients, 0, word)
                for replica in range(1, replica_count):
                    gradient = gradient + load(gradients, replica, word)
                    store(gradients, replica, word, 0.0)
                store(gradients, 0, word, gradient)
                sums = fma(gradient, gradient, sums)
            sum_of_squares += reduce_sum(sums)
    return sum_of_squares


@compile_kernel
def update_weights(
    weights: Matrix,
    gradients: Matrix,
    moments: Matrix,
    block_modes: NDArray[np.uint8],
    start: int,
    stop: int,
    clip_factor: float,
    learning_rate: float,
    weight_decay: float,
    step: int,
    hyperparameters: tuple[float, float, float],
) -> None:
    """Apply one AdamW step with replica 0's gradient times `clip_factor`, and clear that gradient."""
    beta1, beta2, epsilon = hyperparameters
    step_size, bias_correction = splat(learning_rate / (1 - beta1**step)), splat(1 / (1 - beta2**step))
    for block in range(start, stop):
        if block_modes[block] != INACTIVE:
            decay_factor = splat(1 - learning_rate * weight_decay if block_modes[block] == WITH_DECAY else 1.0)
            for word in range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE, LANES):
                gradient = load(gradients, 0, word) * clip_factor
                first_moment = fma(load(moments, 0, word), beta1, gradient * (1 - beta1))
                second_moment = fma(load(moments, 1, word), beta2, gradient * gradient * (1 - beta2))
                # A rare word's moments decay to subnormal numbers, which are slow.
                first_moment, second_moment = (
                    select_if_less(first_moment * first_moment, 1e-36, 0.0, first_moment),
                    select_if_less(second_moment, 1e-36, 0.0, second_moment),
                )
                update = step_size * first_moment / (sqrt(second_moment * bias_correction) + epsilon)
                store(weights, 0, word, load(weights, 0, word) * decay_factor - update)
                store(moments, 0, word, first_moment)
                store(moments, 1, word, second_moment)
                store(gradients, 0, word, 0.0)
