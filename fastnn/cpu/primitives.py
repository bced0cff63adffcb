"""The primitives of `core/expression.py` in LLVM IR.

In float32 the common functions are polynomials on whole vectors, good to a few units in the last place. The others, and
all in float64, are the C library's, a lane at a time.
"""

import math
import operator
from collections.abc import Callable

from fastnn.cpu.ir import Value, polynomial

_LN2_HIGH = 0.693359375  # so short that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number, which its low bits then hold
_EXPM1 = [1 / math.factorial(power) for power in range(7, 1, -1)]
_ATANH = [2 / power for power in range(9, 1, -2)]
_ERF = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6, -1, -1)]
_NORMAL_TAIL = [0.5 * each for each in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)]


def from_c(name: str, *operands: Value) -> Value:
    code = operands[0].code
    values = code.alike(*(each.to("double") for each in operands))
    results, lanes = code.scratch("double", values[0].lanes), values[0].lanes
    with code.loop(0, lanes) as lane:
        own = [each if lanes == 1 else code.emit("double", 1, f"extractelement {each}, {lane}") for each in values]
        (results + lane).store(code.call(name, own[0], *own))
    return results.load(lanes).to(operands[0].kind)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """s and m, where exp(x) is 2 s (1 + m). s is 0 where that would be subnormal, which is slow to compute with."""
    x = x.at_least(-87.5).at_most(89.0)
    shifted = x.times_plus(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.times_plus(-_LN2_LOW, whole.times_plus(-_LN2_HIGH, x))
    scale = ((shifted.viewed_as("i32") + 126) << 23).viewed_as("float")
    return scale, polynomial(rest, _EXPM1).times_plus(rest * rest, rest)


def exp(x: Value) -> Value:
    if x.kind == "double":
        return from_c("exp", x)
    scale, rest = _exp_parts(x)
    return rest.times_plus(2, 2) * scale


def expm1(x: Value) -> Value:
    if x.kind == "double":
        return from_c("expm1", x)
    scale, rest = _exp_parts(x)
    return scale.times_plus(rest, scale - 0.5) * 2


def log(x: Value) -> Value:
    """x is 2**n m, with m near 1, and log(m) is 2 atanh((m - 1) / (m + 1))."""
    if x.kind == "double":
        return from_c("log", x)
    is_subnormal, root_of_half = x < 2.0**-126, 0x3F3504F3
    bits = is_subnormal.where(x * 2.0**24, x).viewed_as("i32") + (0x3F800000 - root_of_half)
    power = (bits >> 23).to("float") - 127
    power = is_subnormal.where(power - 24, power)
    near_one = ((bits & 0x7FFFFF) + root_of_half).viewed_as("float")
    ratio = (near_one - 1) / (near_one + 1)
    result = power.times_plus(_LN2_HIGH, power.times_plus(_LN2_LOW, ratio * polynomial(ratio * ratio, [*_ATANH, 2])))
    return ((x > 0) & (x < math.inf)).where(result, x.equals(0).where(-math.inf, (x < 0).where(math.nan, x)))


def log1p(x: Value) -> Value:
    if x.kind == "double":
        return from_c("log1p", x)
    rounded = x + 1  # the quotient makes up for what this loses
    return (rounded.equals(1) | x.equals(math.inf)).where(x, log(rounded) * (x / (rounded - 1)))


def tanh(x: Value) -> Value:
    if x.kind == "double":
        return from_c("tanh", x)
    grown = expm1(abs(x).at_most(10.0) * 2)
    return x.code.intrinsic("copysign", grown / (grown + 2), x)


def _normal_tail(x: Value) -> Value:
    """Beyond |x|, by the formula of `core/special.py`."""
    return polynomial(1 / abs(x).times_plus(0.3275911 / math.sqrt(2), 1), _NORMAL_TAIL) * exp(x * x * -0.5)


def normal_cdf(x: Value) -> Value:
    if x.kind == "double":
        return from_c("erfc", x * -math.sqrt(0.5)) * 0.5
    tail = _normal_tail(x)
    return (x < 0).where(tail, 1 - tail)


def erf(x: Value) -> Value:
    if x.kind == "double":
        return from_c("erf", x)
    far = x.code.intrinsic("copysign", _normal_tail(x * math.sqrt(2)).times_plus(-2, 1), x)
    return (abs(x) < 0.6).where(x * polynomial(x * x, _ERF), far)


def _divmod(x: Value, y: Value) -> tuple[Value, Value]:
    """As NumPy's: the quotient is rounded down, and integers give 0 where they would trap."""
    if x.is_float:
        rest = from_c("fmod", x, y)
        quotient = y.equals(0).where(x / y, x.code.intrinsic("rint", (x - rest) / y))
    else:
        traps = y.equals(0) | y.equals(-1)
        quotient = traps.where(x * y, x / traps.where(1, y))
        rest = traps.where(0, x - quotient * y)
    is_over = ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))
    return is_over.where(quotient - 1, quotient), is_over.where(rest + y, rest)


def power(x: Value, y: Value) -> Value:
    if x.is_float:
        return from_c("pow", x, y)
    result = x.code.constant(1, x.kind)
    for bit in range(6):  # a larger exponent overflows, but for 0 and ±1, where only its parity counts
        result, x = ((y >> bit) & 1).to("i1").where(result * x, result), x * x
    return (y >= 64).where(result * x, result)


def maximum(x: Value, y: Value) -> Value:
    return y.differs(y).where(y, x.at_least(y)) if x.is_float else x.at_least(y)


def minimum(x: Value, y: Value) -> Value:
    return y.differs(y).where(y, x.at_most(y)) if x.is_float else x.at_most(y)


def _on_floats(name: str) -> Callable[[Value], Value]:
    return lambda x: x.code.intrinsic(name, x) if x.is_float else x


FORMS: dict[str, Callable[..., Value]] = {
    **{each.__name__: each for each in (exp, expm1, log, log1p, tanh, erf, normal_cdf, power, maximum, minimum)},
    **{name: _on_floats(name) for name in ("floor", "rint", "sqrt")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": lambda x, y: x / y if x.is_float else (x.to("double") / y.to("double")).to(x.kind),
    "floor_divide": lambda x, y: _divmod(x, y)[0],
    "remainder": lambda x, y: _divmod(x, y)[1],
    "negative": operator.neg,
    "absolute": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.invert,
    "where": Value.where,
    "rsqrt": lambda x: 1 / x.code.intrinsic("sqrt", x),
    "sin": lambda x: from_c("sin", x),
    "cos": lambda x: from_c("cos", x),
    "sigmoid": lambda x: 1 / (exp(-x) + 1),
    "normal_pdf": lambda x: exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)),
}

COSTLY = {"exp", "expm1", "log", "log1p", "tanh", "erf", "normal_cdf", "normal_pdf", "sigmoid", "power", "sin", "cos"}


def uniform(stream: Value, position: Value) -> Value:
    """`Noise.at`, of `core/random.py`."""
    bits = position.to("i32") * 0x9E3779B1 + stream.to("i32")
    bits = (bits ^ bits >> 16) * 0x21F0AAAD ^ (stream >> 32).to("i32") + (position >> 32).to("i32")
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return (bits >> 8).to("float") * 2.0**-24
