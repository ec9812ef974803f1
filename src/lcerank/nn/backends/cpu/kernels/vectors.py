"""Sixteen 32-bit lanes as a Numba type, and matrices of 32-bit words to load them from.

LLVM maps a vector to one AVX-512 register, two of AVX2 or four of NEON, so code written on them is portable.
A word is one float32, two bfloat16 or four bytes.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_features = cpu_target.target_context.codegen().magic_tuple()[2]  # Numba's target CPU features.
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))

Matrix = tuple[int, int]  # The address of the first word, and the row stride in words.
Vector = Any

# Decorators for functions that only compiled code calls.
_compile: Callable[..., Any] = partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)
subroutine = _compile(no_cpython_wrapper=True)
inline_function = _compile(no_cpython_wrapper=True, forceinline=True)

F32, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()
MATRIX = types.UniTuple(types.int64, 2)
INT = types.int64


def shuffle(builder: Any, a: Any, b: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(indices)), list(indices)))


def broadcast(builder: Any, scalar: Any, lane_count: int = LANES) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, vector, vector, [0] * lane_count)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def get_pointer(builder: Any, matrix: Any, row: Any, column: Any, pointee_type: Any) -> Any:
    address, stride = cgutils.unpack_tuple(builder, matrix, 2)
    word = builder.gep(builder.inttoptr(address, F32.as_pointer()), [builder.add(builder.mul(row, stride), column)])
    return builder.bitcast(word, pointee_type.as_pointer())


def define_intrinsic(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from compiled code. A scalar passed for a vector is broadcast."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def infer_signature(_: Any, argument_types: Any) -> Any:
            cast_types = [
                types.float32 if parameter is VECTOR and argument_type != VECTOR else parameter
                for argument_type, parameter in zip(argument_types, parameters, strict=True)
            ]

            def generate_code(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = []
                for value, argument_type, cast_type, parameter in zip(
                    cgutils.unpack_tuple(builder, packed[0]), argument_types, cast_types, parameters, strict=True
                ):
                    value = context.cast(builder, value, argument_type, cast_type)
                    values.append(value if cast_type is parameter else broadcast(builder, value))
                out = emit(builder, *values)
                return context.get_dummy_value() if result is types.void else out

            return result(types.StarArgTuple.from_types(argument_types)), generate_code

        def infer_variadic_signature(context: Any, *argument_types: Any) -> Any:
            return infer_signature(context, argument_types)

        infer_variadic_signature.__name__ = emit.__name__
        return intrinsic(infer_variadic_signature)

    return decorate


@define_intrinsic(VECTOR, MATRIX, INT, INT)
def load(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    return builder.load(get_pointer(builder, matrix, row, column, FLOATS), align=4)


@define_intrinsic(types.void, MATRIX, INT, INT, VECTOR)
def store(builder: Any, matrix: Any, row: Any, column: Any, value: Any) -> None:
    builder.store(value, get_pointer(builder, matrix, row, column, FLOATS), align=4)


@define_intrinsic(types.float32, MATRIX, INT, INT)
def load_scalar(builder: Any, matrix: Any, row: Any, column: Any) -> Any:
    return builder.load(get_pointer(builder, matrix, row, column, F32))


@define_intrinsic(types.void, MATRIX, INT, INT, types.float32)
def store_scalar(builder: Any, matrix: Any, row: Any, column: Any, value: Any) -> None:
    builder.store(value, get_pointer(builder, matrix, row, column, F32))


@define_intrinsic(VECTOR)
def get_lane_indices(builder: Any) -> Any:
    """Return the vector 0, 1, 2, ..."""
    return FLOATS([float(lane) for lane in range(LANES)])


@define_intrinsic(VECTOR, VECTOR)
def splat(builder: Any, value: Any) -> Any:
    return value


@define_intrinsic(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


@define_intrinsic(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def select_if_less(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), if_true, if_false)


@define_intrinsic(VECTOR, VECTOR)
def absolute(builder: Any, value: Any) -> Any:
    return emit_call(builder, "llvm.fabs.v16f32", FLOATS, value)


@define_intrinsic(VECTOR, VECTOR)
def sqrt(builder: Any, value: Any) -> Any:
    return emit_call(builder, "llvm.sqrt.v16f32", FLOATS, value)


@define_intrinsic(VECTOR, VECTOR, INT)
def _swap_lanes(builder: Any, value: Any, distance: Any) -> Any:
    """Exchange lane i with lane i ^ `distance`, which must be a constant after inlining."""
    for bit in (8, 4, 2, 1):
        swapped = shuffle(builder, value, value, [lane ^ bit for lane in range(LANES)])
        value = builder.select(builder.icmp_signed("==", distance, I64(bit)), swapped, value)
    return value


@define_intrinsic(types.float32, VECTOR)
def _extract_first_lane(builder: Any, value: Any) -> Any:
    return builder.extract_element(value, I32(0))


def _define_bfloat16_packing(indices: Sequence[int]) -> Any:
    @define_intrinsic(VECTOR, VECTOR, VECTOR)
    def pack_pairs(builder: Any, a: Any, b: Any) -> Any:
        # A bfloat16 is the upper half of a float32; adding half a unit in the last place first rounds it.
        rounded = [builder.add(builder.bitcast(x, INTS), INTS([0x8000] * LANES)) for x in (a, b)]
        low, high = (builder.bitcast(x, ir.VectorType(I16, 2 * LANES)) for x in rounded)
        return builder.bitcast(shuffle(builder, low, high, [2 * index + 1 for index in indices]), FLOATS)

    return pack_pairs


concatenate_bfloat16 = _define_bfloat16_packing(range(2 * LANES))  # a0 a1 ... b0 b1 ...
# a0 b0 a1 ...
interleave_bfloat16 = _define_bfloat16_packing([lane + side for lane in range(LANES) for side in (0, LANES)])


def _round_to_low_bits(builder: Any, value: Any) -> Any:
    """Return words whose low bits hold `value` rounded to the nearest integer."""
    return builder.bitcast(builder.fadd(value, FLOATS([1.5 * 2**23] * LANES)), INTS)


@define_intrinsic(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def interleave_bytes(builder: Any, *values: Any) -> Any:
    """Round four vectors to bytes, and interleave them: a0 b0 c0 d0 a1 ..."""
    words = INTS([0] * LANES)
    for byte_index, value in enumerate(values):
        octets = builder.and_(_round_to_low_bits(builder, value), INTS([255] * LANES))
        words = builder.or_(words, builder.shl(octets, INTS([8 * byte_index] * LANES)))
    return builder.bitcast(words, FLOATS)


@define_intrinsic(types.void, MATRIX, INT, INT, VECTOR)
def store_bytes(builder: Any, matrix: Any, row: Any, column: Any, value: Any) -> None:
    """Round lanes to bytes, signed or not, and store them as four words."""
    octets = ir.VectorType(I8, LANES)
    rounded = builder.trunc(_round_to_low_bits(builder, value), octets)
    builder.store(rounded, get_pointer(builder, matrix, row, column, octets), align=4)


@define_intrinsic(VECTOR, INT)
def hash_to_uniform(builder: Any, counter: Any) -> Any:
    """Return numbers in [0, 1) that hash counter, counter + 1, ... (MurmurHash3's finaliser)."""
    bits = builder.add(broadcast(builder, builder.trunc(counter, I32)), INTS(list(range(LANES))))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, INTS([shift] * LANES))), INTS([factor] * LANES))
    high_bits = builder.sitofp(builder.lshr(bits, INTS([8] * LANES)), FLOATS)
    return builder.fmul(high_bits, FLOATS([2.0**-24] * LANES))


@define_intrinsic(types.void, MATRIX, MATRIX)
def transpose_block(builder: Any, source: Any, target: Any) -> None:
    rows = [builder.load(get_pointer(builder, source, I64(row), I64(0), FLOATS), align=4) for row in range(LANES)]
    half = LANES // 2
    interleavings = [[start + lane + side for lane in range(half) for side in (0, LANES)] for start in (0, half)]
    for _ in range(4):  # Four perfect shuffles swap the four bits of the row with those of the column.
        rows = [
            shuffle(builder, rows[row], rows[row + half], indices) for row in range(half) for indices in interleavings
        ]
    for row, value in enumerate(rows):
        builder.store(value, get_pointer(builder, target, I64(row), I64(0), FLOATS), align=4)


def _define_operator(symbol: Any, name: str) -> None:
    apply = define_intrinsic(VECTOR, VECTOR, VECTOR)(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(symbol, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None
    )


for _symbol, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define_operator(_symbol, _name)


@inline_function
def maximum(a: Vector, b: Vector) -> Vector:
    return select_if_less(a, b, b, a)


@inline_function
def minimum(a: Vector, b: Vector) -> Vector:
    return select_if_less(b, a, b, a)


@inline_function
def reduce_sum(value: Vector) -> float:
    value = value + _swap_lanes(value, 8)
    value = value + _swap_lanes(value, 4)
    value = value + _swap_lanes(value, 2)
    return _extract_first_lane(value + _swap_lanes(value, 1))


@inline_function
def reduce_max(value: Vector) -> float:
    value = maximum(value, _swap_lanes(value, 8))
    value = maximum(value, _swap_lanes(value, 4))
    value = maximum(value, _swap_lanes(value, 2))
    return _extract_first_lane(maximum(value, _swap_lanes(value, 1)))


@inline_function
def submatrix(matrix: Matrix, row: int, column: int) -> Matrix:
    return matrix[0] + 4 * (row * matrix[1] + column), matrix[1]


@inline_function
def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


@inline_function
def allocate(scratch: tuple[int, int], rows: int, width: int) -> tuple[Matrix, tuple[int, int]]:
    """Return a matrix at the start of the address range `scratch`, and the remaining range."""
    start, end = scratch
    next_start = start + 4 * round_up(rows * width, LANES)
    if next_start > end:
        raise MemoryError("a kernel's scratch memory is too small")
    return (start, width), (next_start, end)
