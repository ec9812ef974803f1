"""The innermost matrix product: a tile of accumulators in registers, sized for the target CPU."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from lcerank.nn.backends.cpu.kernels.vectors import (
    F32,
    FEATURES,
    I8,
    I16,
    I32,
    I64,
    INT,
    MATRIX,
    broadcast,
    define_intrinsic,
    emit_call,
    get_pointer,
    shuffle,
)

# A precision is the number of values in a word.
FP32, BF16, INT8 = 1, 2, 4

_HAS_AVX512 = "avx512f" in FEATURES
_TILE_LANES = 16 if _HAS_AVX512 else 8  # A tile is two vectors wide.
TILE_ROWS, TILE_COLUMNS = 8 if _HAS_AVX512 else 6, 2 * _TILE_LANES
NATIVE_BF16 = "avx512bf16" in FEATURES
NATIVE_INT8 = ("avx512vnni" if _HAS_AVX512 else "avxvnni") in FEATURES
_UNROLL = 4
_MAX_UNPREFETCHED_DEPTH = 16  # In words. Only attention's products are this short, and their output is cached.

_FLOATS, _INTS = ir.VectorType(F32, _TILE_LANES), ir.VectorType(I32, _TILE_LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 2 * _TILE_LANES)


def _dot_fp32(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return emit_call(
        builder, f"llvm.fmuladd.v{_TILE_LANES}f32", _FLOATS, *(builder.bitcast(x, _FLOATS) for x in (a, b, sums))
    )


def _dot_bf16(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    if NATIVE_BF16:
        a, b = builder.bitcast(a, _BFLOATS), builder.bitcast(b, _BFLOATS)
        return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, b, a)
    sums = _dot_fp32(builder, sums, *(builder.shl(x, _INTS([16] * _TILE_LANES)) for x in (a, b)))
    return _dot_fp32(builder, sums, *(builder.and_(x, _INTS([-1 << 16] * _TILE_LANES)) for x in (a, b)))


def _dot_int8(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """`a` holds unsigned bytes and `b` signed ones. The accumulators are int32."""
    sums = builder.bitcast(sums, _INTS)
    if NATIVE_INT8:
        return builder.bitcast(
            emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _TILE_LANES}", _INTS, sums, a, b), _FLOATS
        )
    shorts, wide = ir.VectorType(I16, 2 * _TILE_LANES), ir.VectorType(I32, 2 * _TILE_LANES)
    eight = shorts([8] * 2 * _TILE_LANES)
    a, b = builder.bitcast(a, shorts), builder.bitcast(b, shorts)
    for x, y in (a, b), (builder.shl(a, eight), builder.shl(b, eight)):
        products = builder.mul(builder.sext(builder.lshr(x, eight), wide), builder.sext(builder.ashr(y, eight), wide))
        even, odd = (shuffle(builder, products, products, range(start, 2 * _TILE_LANES, 2)) for start in (0, 1))
        sums = builder.add(sums, builder.add(even, odd))
    return builder.bitcast(sums, _FLOATS)


def _dequantize(builder: Any, sums: Any, row: Any, depth: Any, channel_params: Any, column: Any) -> Any:
    """A quantised row ends with its step and offset. `channel_params` has the bias, scale and weight sum."""
    addresses = (builder.gep(row, [builder.add(depth, I64(word))]) for word in range(2))
    step, offset = (broadcast(builder, builder.load(address), _TILE_LANES) for address in addresses)
    bias, scale, weight_sum = (
        builder.load(get_pointer(builder, channel_params, I64(i), column, _FLOATS), align=4) for i in range(3)
    )
    product = builder.fmul(builder.sitofp(builder.bitcast(sums, _INTS), _FLOATS), scale)
    return _dot_fp32(builder, _dot_fp32(builder, bias, weight_sum, offset), product, step)


def _prefetch(builder: Any, address: Any, write: int, locality: int) -> None:
    address = builder.bitcast(address, I8.as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(write), I32(locality), I32(1))


def _get_row_pointer(builder: Any, matrix: Any, row: Any) -> Any:
    """Return a pointer that is opaque to LLVM, which would otherwise increment an index per row on the FMA ports."""
    address, stride = cgutils.unpack_tuple(builder, matrix, 2)
    return builder.inttoptr(builder.add(address, builder.mul(row, builder.shl(stride, I64(2)))), F32.as_pointer())


def _emit_unrolled_loop(builder: Any, trip_count: Any, body: Callable[[Any], None]) -> None:
    unrolled_count = builder.and_(trip_count, I64(-_UNROLL))
    with cgutils.for_range_slice(builder, I64(0), unrolled_count, I64(_UNROLL)) as (index, _):
        for offset in range(_UNROLL):
            body(builder.add(index, I64(offset)))
    with cgutils.for_range_slice(builder, unrolled_count, trip_count, I64(1)) as (index, _):
        body(index)


def _define_tile_kernel(dot: Any) -> Any:
    @define_intrinsic(types.void, MATRIX, INT, MATRIX, INT, MATRIX, MATRIX, MATRIX)
    def multiply_tile(
        builder: Any, left: Any, row_count: Any, panel: Any, depth: Any, addend: Any, out: Any, prefetch_source: Any
    ) -> None:
        """out = addend + left @ panel, for up to TILE_ROWS rows. Each word prefetches a row of `prefetch_source`."""
        # Row indices are clamped to `last_row`, so a partial tile needs no separate code.
        last_row = builder.sub(row_count, I64(1))
        row_indices = [
            builder.select(builder.icmp_signed("<", I64(row), last_row), I64(row), last_row) for row in range(TILE_ROWS)
        ]
        left_pointers, output_pointers = (
            [_get_row_pointer(builder, matrix, row_index) for row_index in row_indices] for matrix in (left, out)
        )
        cells = [(row, I64(column)) for row in range(TILE_ROWS) for column in (0, _TILE_LANES)]
        targets = [
            builder.bitcast(builder.gep(output_pointers[row], [column]), _FLOATS.as_pointer()) for row, column in cells
        ]
        with builder.if_then(builder.icmp_signed(">", depth, I64(_MAX_UNPREFETCHED_DEPTH))):
            for target in targets:
                _prefetch(builder, target, write=1, locality=3)
        sums = [cgutils.alloca_once_value(builder, _FLOATS([0.0] * _TILE_LANES)) for _ in cells]

        def accumulate_word(index: Any) -> None:
            _prefetch(builder, get_pointer(builder, prefetch_source, index, I64(0), F32), write=0, locality=2)
            step = builder.mul(index, I64(TILE_COLUMNS))
            column_pointers = [
                get_pointer(builder, panel, I64(0), builder.add(step, I64(half)), _INTS) for half in (0, _TILE_LANES)
            ]
            columns = [builder.load(half, align=4) for half in column_pointers]
            for row in range(TILE_ROWS):
                word = broadcast(
                    builder, builder.bitcast(builder.load(builder.gep(left_pointers[row], [index])), I32), _TILE_LANES
                )
                for cell, column in zip(sums[2 * row : 2 * row + 2], columns, strict=True):
                    builder.store(dot(builder, builder.load(cell), word, column), cell)

        _emit_unrolled_loop(builder, depth, accumulate_word)
        if dot is _dot_int8:
            for value, (row, column) in zip(sums, cells, strict=True):
                builder.store(
                    _dequantize(builder, builder.load(value), left_pointers[row], depth, addend, column), value
                )
        else:
            with builder.if_then(builder.icmp_signed("!=", builder.extract_value(addend, 0), I64(0))):
                for value, (row, column) in zip(sums, cells, strict=True):
                    addend_vector = builder.load(
                        get_pointer(builder, addend, row_indices[row], column, _FLOATS), align=4
                    )
                    builder.store(builder.fadd(builder.load(value), addend_vector), value)
        for value, target in zip(sums, targets, strict=True):
            builder.store(builder.load(value), target, align=4)

    return multiply_tile


multiply_tile_fp32, multiply_tile_bf16, multiply_tile_int8 = (
    _define_tile_kernel(_dot_fp32),
    _define_tile_kernel(_dot_bf16),
    _define_tile_kernel(_dot_int8),
)
