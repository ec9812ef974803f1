"""Matrix products, and the two layouts that they read.

The left operand is *rows*: row-major words, with adjacent values of a row sharing a word. The right operand is
*panels*: consecutive blocks of TILE_COLUMNS columns, with adjacent values of a column sharing a word. *Depth* is the
length of the dot product in words. Each layout is the other's transpose, which allows a transposed operand.
"""

from lcerank.nn.backends.cpu.kernels.tile import (
    BF16,
    FP32,
    INT8,
    TILE_COLUMNS,
    TILE_ROWS,
    multiply_tile_bf16,
    multiply_tile_fp32,
    multiply_tile_int8,
)
from lcerank.nn.backends.cpu.kernels.vectors import (
    LANES,
    Matrix,
    Vector,
    concatenate_bfloat16,
    inline_function,
    interleave_bfloat16,
    load,
    splat,
    store,
    submatrix,
    subroutine,
    transpose_block,
)

ALIGNMENT = 2 * LANES  # Operands are padded to this many values, which fill whole vectors in float32 and bfloat16.


@inline_function
def store_vector_pair(precision: int, rows: Matrix, row: int, column: int, a: Vector, b: Vector) -> None:
    if precision == FP32:
        store(rows, row, column, a)
        store(rows, row, column + LANES, b)
    else:
        store(rows, row, column >> 1, concatenate_bfloat16(a, b))


@subroutine
def pack_rows(precision: int, source: Matrix, row_count: int, width: int, rows: Matrix) -> None:
    for row in range(row_count):
        for column in range(0, width, ALIGNMENT):
            store_vector_pair(
                precision, rows, row, column, load(source, row, column), load(source, row, column + LANES)
            )


@subroutine
def pack_panels(precision: int, source: Matrix, row_count: int, width: int, panels: Matrix, depth: int) -> None:
    """Pack `source` into `panels`, zero-padded from `row_count` to `depth`."""
    for word in range(depth):
        row = word * precision
        for panel in range(width // TILE_COLUMNS):
            for lane in range(0, TILE_COLUMNS, LANES):
                column = panel * TILE_COLUMNS + lane
                value = load(source, row, column) if row < row_count else splat(0.0)
                if precision == BF16:
                    value = interleave_bfloat16(
                        value, load(source, row + 1, column) if row + 1 < row_count else splat(0.0)
                    )
                store(panels, panel * depth + word, lane, value)


@subroutine
def transpose_matrix(source: Matrix, row_count: int, width: int, target: Matrix) -> None:
    for row in range(0, row_count, LANES):
        for column in range(0, width, LANES):
            transpose_block(submatrix(source, row, column), submatrix(target, column, row))


@subroutine
def transpose_rows_to_panels(rows: Matrix, row_count: int, depth: int, panels: Matrix) -> None:
    for panel in range(row_count // TILE_COLUMNS):
        transpose_matrix(
            submatrix(rows, panel * TILE_COLUMNS, 0), TILE_COLUMNS, depth, submatrix(panels, panel * depth, 0)
        )


@subroutine
def transpose_panels_to_rows(panels: Matrix, width: int, depth: int, rows: Matrix) -> None:
    for panel in range(width // TILE_COLUMNS):
        transpose_matrix(
            submatrix(panels, panel * depth, 0), depth, TILE_COLUMNS, submatrix(rows, panel * TILE_COLUMNS, 0)
        )


@subroutine
def fill_zeros(matrix: Matrix, row_count: int, width: int) -> None:
    for row in range(row_count):
        for column in range(0, width, LANES):
            store(matrix, row, column, 0.0)


@inline_function
def get_null_matrix() -> Matrix:
    return 0, 0


@inline_function
def matmul(
    precision: int, rows: Matrix, row_count: int, panels: Matrix, width: int, depth: int, addend: Matrix, out: Matrix
) -> None:
    """out = addend + rows @ panels. `addend` may be `out`, a bias (with a stride of 0) or the null matrix.

    In int8 it is the three rows of channel parameters.
    """
    matmul_slice(precision, rows, row_count, panels, width, depth, depth, addend, out)


@subroutine
def matmul_slice(
    precision: int,
    rows: Matrix,
    row_count: int,
    panels: Matrix,
    width: int,
    panel_depth: int,
    depth: int,
    addend: Matrix,
    out: Matrix,
) -> None:
    """`matmul` on `depth` words of each panel, where a whole panel is `panel_depth` words deep."""
    prefetch_stride = min(TILE_COLUMNS * TILE_ROWS // row_count + 1, LANES)
    for column in range(0, width, TILE_COLUMNS):
        panel = submatrix(panels, column // TILE_COLUMNS * panel_depth, 0)
        for row in range(0, row_count, TILE_ROWS):
            # Each tile prefetches a slice of the next panel, to hide the latency of loading the weights.
            prefetch_source = (
                submatrix(panel, panel_depth, row // TILE_ROWS * prefetch_stride * depth)[0],
                prefetch_stride,
            )
            left, target = submatrix(rows, row, 0), submatrix(out, row, column)
            tile_addend = submatrix(addend, 0 if precision == INT8 else row, column) if addend[0] else addend
            if precision == FP32:
                multiply_tile_fp32(left, row_count - row, panel, depth, tile_addend, target, prefetch_source)
            elif precision == BF16:
                multiply_tile_bf16(left, row_count - row, panel, depth, tile_addend, target, prefetch_source)
            else:
                multiply_tile_int8(left, row_count - row, panel, depth, tile_addend, target, prefetch_source)
