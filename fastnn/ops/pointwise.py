"""Pointwise ops. Each is one entry: its formula, from which its derivatives follow unless it states them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, Shaped
from fastnn.core.cases import Case, Floats, Input, Integers, image
from fastnn.core.expression import Formula, Scalar, argument, erf, normal_cdf, rsqrt, sigmoid
from fastnn.core.op import Op, Spec, register

Function = Callable[..., Any]


@dataclass(frozen=True)
class Pointwise(Op):
    """`derivatives` has a formula for each argument of `value`, or None.

    Each names what it needs: `g` (the gradient of the result), `out` (the result) or an argument of `value`.
    Only those are kept for the backward pass.
    """

    value: ClassVar[Formula]
    derivatives: ClassVar[Sequence[Formula | None]]
    is_derived: ClassVar[bool]  # they follow from `value`, with no convention of their own
    result: ClassVar[str]
    samples: ClassVar[Sequence[Sequence[Input]]]

    def infer(self, *operands: Shaped | Scalar) -> Spec:
        shapes = [operand.shape for operand in operands if not arrays.is_scalar(operand)]
        try:
            return Spec(np.broadcast_shapes(*shapes), self._dtype(operands))
        except ValueError:
            self.require(False, f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            raise

    def _dtype(self, operands: Sequence[Shaped | Scalar]) -> dtypes.DType:
        if self.result == "bool":
            return dtypes.boolean
        return arrays.result_dtype(*operands, *([0.0] if self.result == "float" else []))

    def forward(self, ctx: Context, *operands: Array | Scalar) -> Array:
        out = arrays.pointwise(self.value, *operands, dtype=self._dtype(operands))
        known = {**dict(zip(self.value.arguments, operands, strict=True)), "out": out}
        wanted = [formula for formula, needed in zip(self.derivatives, ctx.needs, strict=False) if needed]
        ctx.save({name: known[name] for each in wanted if each for name in each.arguments if name != "g"})
        return out

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, ...]:
        known = {**ctx.saved[0], "g": g}
        gradients: list[Array | None] = []
        for formula, needed in zip(self.derivatives, ctx.needs, strict=False):
            if formula is None or not needed:
                gradients.append(None)
            elif formula.is_traceable and formula.expr == argument("g"):
                gradients.append(g)
            else:
                gradients.append(arrays.pointwise(formula, *map(known.__getitem__, formula.arguments), dtype=g.dtype))
        return tuple(gradients)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        return (Case(cls(), *inputs) for inputs in cls.samples)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        if cls.name in ("add", "relu", "gelu_tanh"):
            yield Case(cls(), *[(16384, 4096)] * len(cls.value.arguments))


_ANY = [[(3, 5)], [image(2, 8, 3, 2)], [()]]
_PAIRS: list[list[Input]] = [[(3, 8), (3, 8)], [(2, 1, 5), (3, 1)], [image(2, 8, 2, 3), (8, 1, 1)]]
_PAIRS += [[(4, 3), 0.7], [-1.5, (4, 3)]]


def define(
    name: str,
    value: Formula | Function,
    *derivatives: Formula | Function | None,
    samples: Sequence[Sequence[Input]] | None = None,
    result: str = "float",
) -> type[Pointwise]:
    """Register a pointwise op. `result` is its dtype: `float`, `bool`, or `same` to keep integers whole.

    State `derivatives` only where a convention at a corner, or what backward should keep, differs from the formula's.
    """
    formula, *slopes = (Formula(each) if callable(each) else each for each in (value, *derivatives))
    assert formula is not None
    if not slopes and result != "bool":
        slopes = [formula.derivative(name) for name in formula.arguments]
    fields: dict[str, object] = {"name": name, "value": formula, "derivatives": slopes, "result": result}
    fields["is_derived"] = not derivatives and result != "bool"
    fields["samples"] = samples or (_ANY if len(formula.arguments) == 1 else _PAIRS)
    return register(type(name.title().replace("_", ""), (Pointwise,), fields))


_POSITIVE = [[Floats((3, 8), between=(0.3, 3))]]
_WIDE = [[Floats((5, 8), scale=3)]]
_AWAY_FROM_ZERO = Floats((3, 1), between=(0.5, 2))
_FLAGS = Integers((3, 8), 2, bool)
_DIVISIONS: list[list[Input]] = [[Floats((3, 8), scale=3), 0.75], [Integers((3, 8), 20), -3]]

# Arithmetic.
Add = define("add", arrays.SUM, result="same")
define("sub", lambda x, y: x - y, result="same")
define("mul", arrays.MULTIPLY, result="same")
define("div", lambda x, y: x / y, samples=[[(3, 8), _AWAY_FROM_ZERO], [(3, 8), 0.7], [2, _AWAY_FROM_ZERO]])
define(
    "pow",
    lambda x, y: x**y,
    samples=[[(3, 8), 2], [_AWAY_FROM_ZERO, (3, 4)], [_AWAY_FROM_ZERO, -0.5], [2.0, (5,)]],
    result="same",
)
define("remainder", lambda x, y: np.remainder(x, y), samples=_DIVISIONS, result="same")
define("floor_divide", lambda x, y: np.floor_divide(x, y), samples=_DIVISIONS, result="same")
define("clone", arrays.IDENTITY, result="same")
define("neg", lambda x: -x, result="same")
define("abs", lambda x: np.abs(x), result="same")
define("sign", lambda x: np.where(x > 0, 1, np.where(x < 0, -1, 0)), samples=_WIDE, result="same")
define("square", lambda x: x * x, lambda g, x: 2 * g * x, samples=_WIDE, result="same")
define("floor", lambda x: np.floor(x), samples=_WIDE)
define("round", lambda x: np.rint(x), samples=_WIDE)

# Functions.
define("exp", lambda x: np.exp(x))
define("expm1", lambda x: np.expm1(x), samples=[[(3, 8)]])
define("log", lambda x: np.log(x), samples=_POSITIVE)
define("log1p", lambda x: np.log1p(x), samples=_POSITIVE)
define("sqrt", lambda x: np.sqrt(x), samples=_POSITIVE)
define("rsqrt", lambda x: rsqrt(x), samples=_POSITIVE)
define("sin", lambda x: np.sin(x), samples=_WIDE)
define("cos", lambda x: np.cos(x), samples=_WIDE)
define("erf", lambda x: erf(x), samples=[[(3, 8)]])

# Comparing and choosing.
define("eq", lambda x, y: x == y, result="bool")
define("ne", lambda x, y: x != y, result="bool")
define("lt", lambda x, y: x < y, result="bool")
define("le", lambda x, y: x <= y, result="bool")
define("gt", lambda x, y: x > y, result="bool")
define("ge", lambda x, y: x >= y, result="bool")
define("logical_not", lambda x: np.logical_not(x), samples=[[_FLAGS]], result="bool")
define("logical_and", lambda x, y: np.logical_and(x, y), samples=[[_FLAGS] * 2], result="bool")
define("logical_or", lambda x, y: np.logical_or(x, y), samples=[[_FLAGS] * 2], result="bool")
define("maximum", lambda x, y: np.maximum(x, y), samples=[[(3, 8), (8,)]], result="same")
define("minimum", lambda x, y: np.minimum(x, y), samples=[[(3, 8), (8,)]], result="same")
define(
    "where",
    lambda chosen, x, y: np.where(chosen, x, y),
    samples=[[_FLAGS, (2, 3, 8), (8,)], [_FLAGS, -2.0, (3, 8)]],
    result="same",
)
define(
    "clamp",
    lambda x, low, high: np.clip(x, low, high),
    lambda g, x, low, high: np.where((x >= low) & (x <= high), g, 0),
    lambda g, x, low, high: np.where((x < low) & (low < high), g, 0),
    lambda g, x, low, high: np.where((x > high) | (high < low), g, 0),
    samples=[[(4, 8), -0.5, 0.6], [(4, 8), -math.inf, 0.1], [(4, 8), (8,), (4, 1)]],
    result="same",
)

# Activations.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u, which is cheaper everywhere
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: np.ndarray) -> np.ndarray:
    return sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * (x * x)))


def _gelu_tanh_slope(x: np.ndarray) -> np.ndarray:
    gate = _gelu_gate(x)
    return gate + gate * (1 - gate) * x * (_GELU_LINEAR + 3 * _GELU_CUBIC * (x * x))


Relu = define(
    "relu",
    lambda x: np.maximum(x, np.zeros_like(x)),  # NumPy has no SIMD loop for a scalar 0
    lambda g, out: np.where(out > 0, g, 0),
    result="same",
)
define(
    "leaky_relu",
    lambda x, slope: np.where(x > 0, x, x * slope),
    samples=[[(4, 8), 0.1], [image(2, 3, 2, 2), (3, 1, 1)]],
)
define("sigmoid", lambda x: sigmoid(x))
define("tanh", lambda x: np.tanh(x))
Silu = define("silu", lambda x: x * sigmoid(x))
define("swiglu", lambda gate, x: gate * sigmoid(gate) * x, samples=[[(3, 8), (3, 8)]])
Gelu = define("gelu", lambda x: x * normal_cdf(x))
GeluTanh = define("gelu_tanh", lambda x: x * _gelu_gate(x), lambda g, x: g * _gelu_tanh_slope(x))
define("elu", lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), samples=[[(4, 8), 0.7]])
Hardtanh = define(
    "hardtanh",
    lambda x, low, high: np.clip(x, low, high),
    lambda g, out, low, high: np.where((out > low) & (out < high), g, 0),
    samples=[[image(2, 8, 3, 2, scale=4), 0.0, 6.0]],
)
define(
    "hardsigmoid",
    lambda x: np.clip(x + 3, 0, 6) / 6,
    lambda g, x: np.where(np.abs(x) < 3, g / 6, 0),
    samples=_WIDE,
)
define(
    "hardswish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda g, x: np.where(x <= -3, 0, np.where(x < 3, g * (x / 3 + 0.5), g)),
    samples=_WIDE,
)
define(
    "softplus",
    lambda x, beta, limit: np.where(x * beta > limit, x, np.logaddexp(x * beta, 0) / beta),
    lambda g, x, beta, limit: np.where(x * beta > limit, g, g * sigmoid(x * beta)),
    samples=[[Floats((4, 8), scale=3), 2.0, 20.0]],
)
