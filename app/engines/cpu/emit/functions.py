"""Elementary functions of float32, as vector code. The polynomials are minimax fits."""

import math
from collections.abc import Sequence

from app.compiler.scalars import GELU_TANH_CUBIC, GELU_TANH_SCALE
from app.engines.cpu.emit.values import Value

LOG2_E = 1 / math.log(2)

_ROUNDER = 1.5 * 2**23
"""Adding this leaves the nearest integer in the low bits."""
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH

# 2^f for |f| <= 1/2, to 1e-7
_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073374, 0.00967151249, 0.0013264727)
# e^r for |r| <= ln(2) / 2, to 4e-9
_EXP = (1, 1, 0.499999934, 0.166665201, 0.0416683942, 0.00836878032, 0.00138144668)
# ln((1 + s) / (1 - s)) / s in s^2, for |s| <= 0.172
_LOG = (2, 0.666667765, 0.399775271, 0.298721512)
# tanh(x) / x in x^2, for |x| <= 0.6
_TANH = (1, -0.33333298, 0.133319241, -0.0537838309, 0.0207959738, -0.00589516072)
# erf(x) / x in x^2, for |x| <= 0.9
_ERF = (1.12837915, -0.376125233, 0.112821409, -0.0267789126, 0.00501196739, -0.00060903807)
# log2 of the normal distribution's upper tail, for 0 <= x <= 6, and falling beyond
_TAIL = (
    *(-1, -1.15111228, -0.459131332, -0.0527622031, 0.0074759295),
    *(-0.000461142346, -5.30384398e-05, 1.23113452e-05, -6.90513923e-07),
)
_TAIL_END = 10
# sin(x) / x in x^2, for |x| <= pi / 2
_SIN = (1, -0.166666666, 0.00833333092, -0.000198408432, 2.75240787e-06, -2.38655949e-08)
# Parts of pi. The first three have 8 bits, so their products with a count of half turns are exact.
_PI = (3.140625, 0.00096893310546875, -1.2814998626708984e-06, 1.984187159e-09)

LARGEST_ANGLE = 100_000
"""Beyond it `sin` and `cos` lose digits."""


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.multiply_add(x, coefficient)
    return result


def _bits(x: Value) -> Value:
    return x.convert("bitcast", "i32")


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).convert("bitcast", "float")


def exp2_in_range(x: Value) -> Value:
    """2^x for -127 <= x <= 127. It is 0 at -127, and NaN for NaN."""
    rounded = x + (_ROUNDER + 127)
    return polynomial(x - (rounded - (_ROUNDER + 127)), _EXP2) * _power_of_two(_bits(rounded))


def exp(x: Value) -> Value:
    x = x.at_least(-104.5).at_most(89)
    rounded = x.multiply_add(LOG2_E, _ROUNDER)
    whole = rounded - _ROUNDER
    rest = whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, x))
    # Scaling in two steps reaches both the subnormal numbers and infinity.
    power = _bits(rounded) - _bits(x.like(_ROUNDER))
    half = power >> 1
    return polynomial(rest, _EXP) * _power_of_two(half + 127) * _power_of_two(power - half + 127)


def log(x: Value) -> Value:
    """x = 2^n * m with m near 1, and ln(m) = 2 * atanh((m - 1) / (m + 1))."""
    tiny = x < 2.0**-126
    bits = _bits(tiny.select(x * 2.0**24, x))
    power = (bits - _bits(x.like(math.sqrt(0.5)))) >> 23
    near_one = (bits - (power << 23)).convert("bitcast", "float")
    s = (near_one - 1) / (near_one + 1)
    whole = tiny.select(power - 24, power).convert("sitofp", "float")
    result = whole.multiply_add(
        _LN2_HIGH, whole.multiply_add(_LN2_LOW, s * polynomial(s * s, _LOG))
    )
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x."""
    total = x + 1
    exact = total.equals(1) | x.equals(math.inf)
    return exact.select(x, log(total) * (x / (total - 1)))


def _wave(x: Value, lead: float) -> Value:
    """sin(x + lead * pi): the sine of what whole half turns leave, negated if they are odd."""
    rounded = x.multiply_add(1 / math.pi, lead) + _ROUNDER
    turns, rest = rounded - _ROUNDER - lead, x
    for part in _PI:
        rest = turns.multiply_add(-part, rest)
    value = rest * polynomial(rest * rest, _SIN)
    return (_bits(value) ^ (_bits(rounded) << 31)).convert("bitcast", "float")


def sin(x: Value) -> Value:
    return x.equals(0).select(x, _wave(x, 0))


def cos(x: Value) -> Value:
    return _wave(x, 0.5)


def _decay(size: Value, rate: float) -> Value:
    """e^(-rate * size) for a size that is not negative."""
    return exp2_in_range((size * (-rate * LOG2_E)).at_least(-127))


def sigmoid(x: Value) -> Value:
    small = _decay(x.intrinsic("fabs"), 1)
    return (x < 0).select(small, 1) / (small + 1)


def tanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    small = _decay(size, 2)
    far = ((1 - small) / (1 + small)).intrinsic("copysign", x)
    return (size < 0.6).select(x * polynomial(x * x, _TANH), far)


def _upper_tail(size: Value) -> Value:
    return exp2_in_range(polynomial(size, _TAIL))


def erf(x: Value) -> Value:
    size = x.intrinsic("fabs")
    far = _upper_tail((size * math.sqrt(2)).at_most(_TAIL_END)).multiply_add(-2, 1)
    return (size < 0.9).select(x * polynomial(x * x, _ERF), far.intrinsic("copysign", x))


def gelu(x: Value) -> Value:
    """x * P(N < x) = max(x, 0) - |x| * P(N > |x|)."""
    size = x.intrinsic("fabs").at_most(_TAIL_END)
    return (-size).multiply_add(_upper_tail(size), x.at_least(0))


def gelu_tanh(x: Value) -> Value:
    """(1 + tanh(u)) / 2 = 1 / (1 + e^(-2u))."""
    rate = -2 * GELU_TANH_SCALE * LOG2_E
    exponent = x * polynomial(x * x, (rate, rate * GELU_TANH_CUBIC))
    return (exponent > 100).select(0, x / (exp2_in_range(exponent.at_least(-127)) + 1))
