"""Triton kernels. Tensors are contiguous, and all arithmetic outside matrix products is float32."""

import triton
import triton.language as tl


@triton.jit
def _load_sum(x: tl.tensor, addend: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load `x + addend`, where `addend` may be None."""
    values = tl.load(x + indices, mask, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + indices, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def _normalize_rows(
    values: tl.tensor, mask: tl.tensor, epsilon: float, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the standardised rows of `values`, and their inverse standard deviations."""
    centred = tl.where(mask, values - tl.sum(values, 1)[:, None] / width, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / width + epsilon)
    return centred * inverse_std, inverse_std


@triton.jit(do_not_specialize=["row_count"])
def apply_layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    half_output: tl.tensor,
    row_count: int,
    epsilon: float,
    width: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """Write the layer norm of `x + residual` to both outputs. `residual`, `bias` and `half_output` may be None."""
    rows = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    columns = tl.arange(0, block_columns)[None, :]
    indices, mask = rows * width + columns, (rows < row_count) & (columns < width)
    values, _ = _normalize_rows(_load_sum(x, residual, indices, mask), mask, epsilon, width)
    values *= tl.load(weight + columns, columns < width).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < width).to(tl.float32)
    tl.store(output + indices, values, mask)
    if half_output is not None:
        tl.store(half_output + indices, values, mask)


@triton.jit(do_not_specialize=["row_count"])
def backpropagate_layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    second_gradient: tl.tensor,
    x_gradient: tl.tensor,
    residual_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    bias_gradient: tl.tensor,
    row_count: int,
    epsilon: float,
    width: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """From the outputs' gradients, write the inputs' gradients, and add to `weight_gradient` and `bias_gradient`."""
    columns = tl.arange(0, block_columns)
    scale = tl.load(weight + columns, columns < width, other=0.0)[None, :]
    weight_sums = tl.zeros((block_rows, block_columns), tl.float32)
    bias_sums = tl.zeros((block_rows, block_columns), tl.float32)
    for first_row in range(tl.program_id(0) * block_rows, row_count, tl.num_programs(0) * block_rows):
        rows = first_row + tl.arange(0, block_rows).to(tl.int64)[:, None]
        indices, mask = rows * width + columns[None, :], (rows < row_count) & (columns[None, :] < width)
        upstream = _load_sum(gradient, second_gradient, indices, mask)
        normalized, inverse_std = _normalize_rows(_load_sum(x, residual, indices, mask), mask, epsilon, width)
        weight_sums += upstream * normalized
        bias_sums += upstream
        upstream *= scale
        projection = normalized * tl.sum(upstream * normalized, 1)[:, None] + tl.sum(upstream, 1)[:, None]
        result = (upstream - projection / width) * inverse_std
        tl.store(x_gradient + indices, result, mask)
        if residual is not None:
            tl.store(residual_gradient + indices, result, mask)
    tl.atomic_add(weight_gradient + columns, tl.sum(weight_sums, 0), columns < width, sem="relaxed")
    if bias_gradient is not None:
        tl.atomic_add(bias_gradient + columns, tl.sum(bias_sums, 0), columns < width, sem="relaxed")


@triton.jit(do_not_specialize=["site"])
def apply_dropout(
    x: tl.tensor,
    keys: tl.tensor,
    output: tl.tensor,
    site: int,
    rate: float,
    width: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """The mask is the CPU kernel's: MurmurHash3's finaliser of the row's key, `site` and the column."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block_columns)
    bits = (tl.load(keys + row) + site * width).to(tl.uint32) + columns.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    values = tl.load(x + row * width + columns, columns < width).to(tl.float32) * (1.0 / (1.0 - rate))
    is_dropped = (bits >> 8).to(tl.float32) * 2.0**-24 < rate
    tl.store(output + row * width + columns, tl.where(is_dropped, 0.0, values), columns < width)


@triton.jit(do_not_specialize=["row_count"])
def add_column_sums(
    x: tl.tensor, sums: tl.tensor, row_count: int, width: int, block_rows: tl.constexpr, block_columns: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    columns = tl.program_id(1) * block_columns + tl.arange(0, block_columns)
    values = tl.load(x + rows * width + columns[None, :], (rows < row_count) & (columns[None, :] < width), other=0.0)
    tl.atomic_add(sums + columns, tl.sum(values.to(tl.float32), 0), columns < width, sem="relaxed")


@triton.jit(do_not_specialize=["block_count"])
def compute_attention(
    qkv: tl.tensor,
    offsets: tl.tensor,
    output: tl.tensor,
    block_count: int,
    radius: tl.constexpr,
    head_count: tl.constexpr,
    head_size: tl.constexpr,
    block_queries: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    """Compute attention with an online softmax. A program takes one of `block_count` query blocks of a pair's head."""
    program = tl.program_id(0)
    first_query = program % block_count * block_queries
    head, pair = program // block_count % head_count, program // (block_count * head_count)
    offset = tl.load(offsets + pair)
    length = tl.load(offsets + pair + 1) - offset
    if first_query >= length:
        return
    hidden_size: tl.constexpr = head_count * head_size
    columns = tl.arange(0, head_size)[None, :]
    qkv += offset.to(tl.int64) * (3 * hidden_size) + head * head_size
    output += offset.to(tl.int64) * hidden_size + head * head_size
    query_rows = first_query + tl.arange(0, block_queries)[:, None]
    queries = tl.load(qkv + query_rows * (3 * hidden_size) + columns, query_rows < length, other=0.0)
    row_max = tl.full((block_queries,), -1e30, tl.float32)
    denominator = tl.zeros((block_queries,), tl.float32)
    context = tl.zeros((block_queries, head_size), tl.float32)
    scale: tl.constexpr = 1.4426950408889634 / head_size**0.5  # The softmax is in base 2.
    start, stop = 0, length
    if radius is not None:
        start, stop = tl.maximum(first_query - radius, 0), tl.minimum(first_query + block_queries + radius, length)
    for first_key in range(start, stop, block_keys):
        key_rows = first_key + tl.arange(0, block_keys)
        pointers = qkv + key_rows[:, None] * (3 * hidden_size) + columns
        keys = tl.load(pointers + hidden_size, key_rows[:, None] < length, other=0.0)
        values = tl.load(pointers + 2 * hidden_size, key_rows[:, None] < length, other=0.0)
        is_visible = key_rows[None, :] < length
        if radius is not None:
            is_visible = is_visible & (tl.abs(query_rows - key_rows[None, :]) <= radius)
        scores = tl.where(is_visible, tl.dot(queries, tl.trans(keys)), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, correction = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        denominator = denominator * correction + tl.sum(weights, 1)
        context = tl.dot(weights.to(values.dtype), values, context * correction[:, None])
        row_max = new_max
    tl.store(output + query_rows * hidden_size + columns, context / denominator[:, None], query_rows < length)


@triton.jit(do_not_specialize=["word_start", "word_stop"])
def update_weights(
    weights: tl.tensor,
    half_weights: tl.tensor,
    gradients: tl.tensor,
    first_moments: tl.tensor,
    second_moments: tl.tensor,
    has_decay: tl.tensor,
    gradient_norm: tl.tensor,
    block_count: int,
    word_start: int,
    word_stop: int,
    learning_rate: float,
    word_rate: float,
    weight_decay: float,
    first_correction: float,
    second_correction: float,
    beta1: tl.constexpr,
    beta2: tl.constexpr,
    epsilon: tl.constexpr,
    max_norm: tl.constexpr,
    block_size: tl.constexpr,
    blocks_per_program: tl.constexpr,
) -> None:
    """Apply one AdamW step with the clipped gradient, refresh `half_weights`, and clear `gradients`.

    `has_decay` has a flag for each block. Blocks `word_start` to `word_stop` are the word embeddings.
    """
    blocks = tl.program_id(0).to(tl.int64) * blocks_per_program + tl.arange(0, blocks_per_program)[:, None]
    indices, mask = blocks * block_size + tl.arange(0, block_size)[None, :], blocks < block_count
    rate = learning_rate * tl.where((blocks >= word_start) & (blocks < word_stop), word_rate, 1.0)
    gradient = tl.load(gradients + indices, mask) * tl.minimum(max_norm / (tl.load(gradient_norm) + 1e-6), 1.0)
    first = beta1 * tl.load(first_moments + indices, mask) + (1 - beta1) * gradient
    second = beta2 * tl.load(second_moments + indices, mask) + (1 - beta2) * gradient * gradient
    weight = tl.load(weights + indices, mask) * (1 - rate * weight_decay * tl.load(has_decay + blocks, mask))
    weight -= rate * first_correction * first / (tl.sqrt(second * second_correction) + epsilon)
    tl.store(weights + indices, weight, mask)
    tl.store(half_weights + indices, weight, mask)
    tl.store(first_moments + indices, first, mask)
    tl.store(second_moments + indices, second, mask)
    tl.store(gradients + indices, 0.0, mask)
