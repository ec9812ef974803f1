"""The exponential and the normal distribution, as polynomials on vectors.

Each has an exact form for float32, and an `approximate` form with about the rounding error of bfloat16.
"""

import math
from typing import Any

from lcerank.nn.backends.cpu.kernels.vectors import (
    FEATURES,
    FLOATS,
    I16,
    I32,
    INTS,
    LANES,
    VECTOR,
    Vector,
    absolute,
    define_intrinsic,
    emit_call,
    fma,
    inline_function,
    maximum,
    minimum,
    select_if_less,
)


@define_intrinsic(VECTOR, VECTOR, VECTOR)
def _add_to_exponent(builder: Any, value: Any, low_bits: Any) -> Any:
    exponent_bits = builder.shl(builder.bitcast(low_bits, INTS), INTS([23] * LANES))
    return builder.bitcast(builder.add(builder.bitcast(value, INTS), exponent_bits), FLOATS)


@inline_function
def _exact_exp2(x: Vector) -> Vector:
    x = minimum(maximum(x, -60.0), 120.0)  # The lower bound avoids slow subnormal numbers in later products.
    shifted = x + 3 * 2**22  # Rounds x to an integer in the word's low bits.
    fraction = x - (shifted - 3 * 2**22)
    power = fma(fma(fma(0.00132764872, fraction, 0.00967554669), fraction, 0.0555071328), fraction, 0.240221196)
    return _add_to_exponent(fma(fma(power, fraction, 0.693146967), fraction, 1.00000007), shifted)


@define_intrinsic(VECTOR, VECTOR)
def _get_fraction(builder: Any, x: Any) -> Any:
    """x - floor(x)."""
    return emit_call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, I32(9), x, I16(-1), I32(4))


@define_intrinsic(VECTOR, VECTOR, VECTOR)
def _scale_by_exponent(builder: Any, value: Any, x: Any) -> Any:
    """value * 2 ** floor(x)."""
    return emit_call(builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, value, x, value, I16(-1), I32(4))


@inline_function
def _avx512_exp2(x: Vector) -> Vector:
    fraction = _get_fraction(x)
    return _scale_by_exponent(fma(fma(0.337188279, fraction, 0.657640484), fraction, 1.00172325), x)


_approximate_exp2 = _avx512_exp2 if "avx512dq" in FEATURES else _exact_exp2


@inline_function
def exp2(x: Vector, approximate: bool) -> Vector:
    """Return 2 ** x, with relative error 1e-7 (2e-3 if `approximate`), for x in [-60, 120]. Beyond, it may saturate."""
    return _approximate_exp2(x) if approximate else _exact_exp2(x)


@inline_function
def _compute_normal_tail(magnitude: Vector, approximate: bool) -> Vector:
    """Return P(Z > `magnitude`) for a standard normal Z. Its logarithm is fitted by a decreasing polynomial."""
    if approximate:
        return exp2(
            fma(fma(fma(-0.0266811666, magnitude, -0.491811221), magnitude, -1.13714583), magnitude, -1.00106792), True
        )
    log = fma(fma(fma(-0.000500256411, magnitude, 0.00728236716), magnitude, -0.0523432382), magnitude, -0.459414056)
    return exp2(fma(fma(log, magnitude, -1.15105207), magnitude, -1.00000185), False)


@inline_function
def gelu(x: Vector, approximate: bool) -> Vector:
    magnitude = absolute(x)
    return maximum(x, 0.0) - magnitude * _compute_normal_tail(magnitude, approximate)


@inline_function
def compute_gelu_and_derivative(x: Vector, approximate: bool) -> tuple[Vector, Vector]:
    tail = _compute_normal_tail(absolute(x), approximate)
    cdf = select_if_less(x, 0.0, tail, 1.0 - tail)
    density = exp2(fma(x * x, -0.5 / math.log(2), -0.5 * math.log2(2 * math.pi)), approximate)
    return x * cdf, fma(x, density, cdf)
