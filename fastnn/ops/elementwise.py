"""More pointwise ops: choosing, rounding, logic, trigonometry and the rarer activations."""

import math

import numpy as np

from fastnn.core.arrays import Formula
from fastnn.core.cases import Floats, Integers, image
from fastnn.ops import special
from fastnn.ops.pointwise import PASS, define

_POSITIVE = [[Floats((3, 8), between=(0.3, 3))]]
_WIDE = [[Floats((5, 8), scale=3)]]
_FLAGS = Integers((3, 8), 2, bool)
_FLAT = Formula(lambda g: np.zeros_like(g), "0")

define(
    "where",
    Formula(lambda chosen, x, y: np.where(chosen, x, y), "chosen ? x : y"),
    None,
    Formula(lambda g, chosen: np.where(chosen, g, 0), "chosen ? g : 0"),
    Formula(lambda g, chosen: np.where(chosen, 0, g), "chosen ? 0 : g"),
    samples=[[_FLAGS, (2, 3, 8), (8,)], [_FLAGS, -2.0, (3, 8)]],
    result="same",
)
define(  # a tie shares the gradient
    "maximum",
    Formula(lambda x, y: np.maximum(x, y), "maximum(x, y)"),
    Formula(lambda g, x, y: np.where(x == y, g / 2, g * (x > y)), "x == y ? g / 2 : x > y ? g : 0"),
    Formula(lambda g, x, y: np.where(x == y, g / 2, g * (x < y)), "x == y ? g / 2 : x < y ? g : 0"),
    samples=[[(3, 8), (8,)]],
    result="same",
)
define(
    "minimum",
    Formula(lambda x, y: np.minimum(x, y), "minimum(x, y)"),
    Formula(lambda g, x, y: np.where(x == y, g / 2, g * (x < y)), "x == y ? g / 2 : x < y ? g : 0"),
    Formula(lambda g, x, y: np.where(x == y, g / 2, g * (x > y)), "x == y ? g / 2 : x > y ? g : 0"),
    samples=[[(3, 8), (8,)]],
    result="same",
)

define("logical_not", Formula(lambda x: np.logical_not(x), "!x"), samples=[[_FLAGS]], result="bool")
define("logical_and", Formula(lambda x, y: np.logical_and(x, y), "x && y"), samples=[[_FLAGS] * 2], result="bool")
define("logical_or", Formula(lambda x, y: np.logical_or(x, y), "x || y"), samples=[[_FLAGS] * 2], result="bool")

define("sign", Formula(lambda x: np.sign(np.nan_to_num(x)), "(x > 0) - (x < 0)"), _FLAT, samples=_WIDE, result="same")
define("floor", Formula(lambda x: np.floor(x), "floor(x)"), _FLAT, samples=_WIDE)
define("round", Formula(lambda x: np.rint(x), "rint(x)"), _FLAT, samples=_WIDE)
# C rounds a quotient towards zero; Python and PyTorch round it down. A zero divisor must not trap.
_LEFT = "real(real(0.5) ? fmod(double(x), double(y)) : y ? (long long)x % (long long)y : 0)"
_BORROW = f"({_LEFT} != 0 && ({_LEFT} < 0) != (y < 0))"
_DIVISIONS = [[Floats((3, 8), scale=3), 0.75], [Integers((3, 8), 20), -3]]
define(
    "remainder",
    Formula(lambda x, y: np.remainder(x, y), f"{_LEFT} + ({_BORROW} ? y : 0)"),
    PASS,
    Formula(lambda g, x, y: -g * np.floor(x / y), "-g * floor(x / y)"),
    samples=_DIVISIONS,
    result="same",
)
define(
    "floor_divide",
    Formula(
        lambda x, y: np.floor_divide(x, y),
        f"real(0.5) ? real(y ? rint(double((x - {_LEFT}) / y)) - {_BORROW} : x / y)"
        f" : real(y ? (x - {_LEFT}) / y - {_BORROW} : 0)",
    ),
    _FLAT,
    _FLAT,
    samples=_DIVISIONS,
    result="same",
)

define("sin", Formula(lambda x: np.sin(x), "sin(x)"), Formula(lambda g, x: g * np.cos(x), "g * cos(x)"), samples=_WIDE)
define(
    "cos", Formula(lambda x: np.cos(x), "cos(x)"), Formula(lambda g, x: -g * np.sin(x), "-g * sin(x)"), samples=_WIDE
)
define(
    "square",
    Formula(lambda x: x * x, "x * x"),
    Formula(lambda g, x: 2 * g * x, "2 * g * x"),
    samples=_WIDE,
    result="same",
)
define(
    "rsqrt",
    Formula(lambda x: 1 / np.sqrt(x), "1 / sqrt(x)"),
    Formula(lambda g, out: -g * out * out * out / 2, "-g * out * out * out / 2"),
    samples=_POSITIVE,
)
define(
    "log1p",
    Formula(lambda x: np.log1p(x), "log1p(x)"),
    Formula(lambda g, x: g / (1 + x), "g / (1 + x)"),
    samples=_POSITIVE,
)
define(
    "expm1",
    Formula(lambda x: np.expm1(x), "expm1(x)"),
    Formula(lambda g, x: g * np.exp(x), "g * exp(x)"),
    samples=[[(3, 8)]],
)
define(
    "erf",
    Formula(lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x), "erf(x)"),
    Formula(
        lambda g, x: g * np.exp(-x * x) * (2 / math.sqrt(math.pi)), f"g * exp(-x * x) * real({2 / math.sqrt(math.pi)})"
    ),
    samples=[[(3, 8)]],
)

Hardtanh = define(
    "hardtanh",
    Formula(lambda x, low, high: np.clip(x, low, high), "minimum(maximum(x, low), high)"),
    Formula(lambda g, out, low, high: g * ((out > low) & (out < high)), "out > low && out < high ? g : 0"),
    samples=[[image(2, 8, 3, 2, scale=4), 0.0, 6.0]],
)
define(
    "hardsigmoid",
    Formula(lambda x: np.clip(x + 3, 0, 6) / 6, "minimum(maximum(x + 3, real(0)), real(6)) / 6"),
    Formula(lambda g, x: g * (np.abs(x) < 3) / 6, "x > -3 && x < 3 ? g / 6 : 0"),
    samples=_WIDE,
)
define(
    "hardswish",
    Formula(lambda x: x * np.clip(x + 3, 0, 6) / 6, "x * minimum(maximum(x + 3, real(0)), real(6)) / 6"),
    Formula(
        lambda g, x: np.where(x <= -3, 0, np.where(x < 3, g * (x / 3 + 0.5), g)),
        "x <= -3 ? 0 : x < 3 ? g * (x / 3 + real(0.5)) : g",
    ),
    samples=_WIDE,
)
define(
    "elu",
    Formula(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), "x > 0 ? x : alpha * expm1(x)"),
    Formula(lambda g, x, alpha: np.where(x > 0, g, g * alpha * np.exp(x)), "x > 0 ? g : g * alpha * exp(x)"),
    samples=[[(4, 8), 0.7]],
)
define(
    "softplus",
    Formula(
        lambda x, beta, limit: np.where(x * beta > limit, x, np.logaddexp(x * beta, 0) / beta),
        "x * beta > limit ? x : (maximum(x * beta, real(0)) + log1p(exp(-fabs(x * beta)))) / beta",
    ),
    Formula(
        lambda g, x, beta, limit: np.where(x * beta > limit, g, g * special.sigmoid(x * beta)),
        "x * beta > limit ? g : g * sigmoid(x * beta)",
    ),
    samples=[[Floats((4, 8), scale=3), 2.0, 20.0]],
)
define(
    "swiglu",
    Formula(lambda gate, x: gate * special.sigmoid(gate) * x, "gate * sigmoid(gate) * x"),
    Formula(lambda g, gate, x: g * x * special.silu_slope(gate), "g * x * silu_slope(gate)"),
    Formula(lambda g, gate: g * gate * special.sigmoid(gate), "g * gate * sigmoid(gate)"),
    samples=[[(3, 8), (3, 8)]],
)
