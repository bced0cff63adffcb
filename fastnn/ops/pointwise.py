"""Pointwise ops. Each is one entry: its value and its derivatives, in NumPy and in C."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Formula
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case, Floats, image
from fastnn.core.op import Op, Spec, register
from fastnn.ops import special

# A derivative that hands the gradient on as it is, with no kernel.
PASS = Formula(lambda g: g, "g")


@dataclass(frozen=True)
class Pointwise(Op):
    """`derivatives` has a formula for each argument of `value`, or None.

    Each names what it needs: `g` (the gradient of the result), `out` (the result) or an argument of `value`.
    Only those are kept for the backward pass.
    """

    value: ClassVar[Formula]
    derivatives: ClassVar[Sequence[Formula | None]]
    result: ClassVar[str]
    samples: ClassVar[Sequence[Sequence[Any]]]

    def infer(self, *operands: Any) -> Spec:
        shapes = [operand.shape for operand in operands if not arrays.is_scalar(operand)]
        try:
            return Spec(np.broadcast_shapes(*shapes), self._dtype(operands))
        except ValueError:
            self.require(False, f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            raise

    def _dtype(self, operands: Sequence[Any]) -> dtypes.DType:
        if self.result == "bool":
            return dtypes.boolean
        return arrays.result_dtype(*operands, *([0.0] if self.result == "float" else []))

    def forward(self, ctx: Context, *operands: Any) -> Array:
        out = arrays.pointwise(self.value, *operands, dtype=self._dtype(operands))
        known = {**dict(zip(self.value.arguments, operands, strict=True)), "out": out}
        wanted = [formula for formula, needed in zip(self.derivatives, ctx.needs, strict=False) if needed]
        ctx.save({name: known[name] for each in wanted if each for name in each.arguments if name != "g"})
        return out

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        known = {**ctx.saved[0], "g": g}
        gradients: list[Array] = []
        for formula, needed in zip(self.derivatives, ctx.needs, strict=False):
            if formula is None or not needed:
                gradients.append(None)
            elif formula is PASS:
                gradients.append(g)
            else:
                gradients.append(arrays.pointwise(formula, *map(known.get, formula.arguments), dtype=g.dtype))
        return tuple(gradients)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        return (Case(cls(), *inputs) for inputs in cls.samples)

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        if cls.name in ("add", "relu", "gelu_tanh"):
            yield Case(cls(), *[(16384, 4096)] * len(cls.value.arguments))


_ANY = [[(3, 5)], [image(2, 8, 3, 2)], [()]]
_POSITIVE = [[Floats((3, 8), between=(0.3, 3))]]
_PAIRS: list[list[Any]] = [[(3, 8), (3, 8)], [(2, 1, 5), (3, 1)], [image(2, 8, 2, 3), (8, 1, 1)]]
_PAIRS += [[(4, 3), 0.7], [-1.5, (4, 3)]]


def define(
    name: str,
    value: Formula,
    *derivatives: Formula | None,
    samples: Sequence[Sequence[Any]] | None = None,
    result: str = "float",
) -> type[Pointwise]:
    """Register a pointwise op. `result` is its dtype: `float`, `bool`, or `same` to keep integers whole."""
    fields = {"name": name, "value": value, "derivatives": derivatives, "result": result}
    fields["samples"] = samples or (_ANY if len(value.arguments) == 1 else _PAIRS)
    return register(type(name.title().replace("_", ""), (Pointwise,), fields))


_NEGATED = Formula(lambda g: -g, "-g")
_AWAY_FROM_ZERO = Floats((3, 1), between=(0.5, 2))

Add = define("add", arrays.SUM, PASS, PASS, result="same")
define("sub", Formula(lambda x, y: x - y, "x - y"), PASS, _NEGATED, result="same")
define(
    "mul",
    arrays.MULTIPLY,
    Formula(lambda g, y: g * y, "g * y"),
    Formula(lambda g, x: g * x, "g * x"),
    result="same",
)
define(
    "div",
    Formula(lambda x, y: x / y, "x / y"),
    Formula(lambda g, y: g / y, "g / y"),
    Formula(lambda g, out, y: -g * out / y, "-g * out / y"),
    samples=[[(3, 8), _AWAY_FROM_ZERO], [(3, 8), 0.7], [2, _AWAY_FROM_ZERO]],
)
define(
    "pow",
    Formula(lambda x, y: x**y, "power(x, y)"),
    Formula(lambda g, x, y: np.where(y == 0, 0, g * y * x ** (y - 1)), "y == 0 ? 0 : g * y * power(x, y - 1)"),
    Formula(
        lambda g, out, x, y: np.where((x == 0) & (y >= 0), 0, g * out * np.log(x)),
        "x == 0 && y >= 0 ? 0 : g * out * log(x)",
    ),
    samples=[[(3, 8), 2], [_AWAY_FROM_ZERO, (3, 4)], [_AWAY_FROM_ZERO, -0.5], [2.0, (5,)]],
    result="same",
)
define("clone", arrays.IDENTITY, PASS, result="same")
define("neg", Formula(lambda x: -x, "-x"), _NEGATED, result="same")
define("exp", Formula(lambda x: np.exp(x), "exp(x)"), Formula(lambda g, out: g * out, "g * out"))
define("log", Formula(lambda x: np.log(x), "log(x)"), Formula(lambda g, x: g / x, "g / x"), samples=_POSITIVE)
define(
    "sqrt",
    Formula(lambda x: np.sqrt(x), "sqrt(x)"),
    Formula(lambda g, out: g / (2 * out), "g / (2 * out)"),
    samples=_POSITIVE,
)
define(
    "abs",
    Formula(lambda x: np.abs(x), "x < 0 ? -x : x"),
    Formula(lambda g, x: g * np.sign(x), "g * ((x > 0) - (x < 0))"),
    result="same",
)
define(
    "clamp",
    Formula(lambda x, low, high: np.clip(x, low, high), "minimum(maximum(x, low), high)"),
    Formula(lambda g, x, low, high: g * ((x >= low) & (x <= high)), "x >= low && x <= high ? g : 0"),
    Formula(lambda g, x, low, high: g * ((x < low) & (low < high)), "x < low && low < high ? g : 0"),
    Formula(lambda g, x, low, high: g * ((x > high) | (high < low)), "x > high || high < low ? g : 0"),
    samples=[[(4, 8), -0.5, 0.6], [(4, 8), -math.inf, 0.1], [(4, 8), (8,), (4, 1)]],
    result="same",
)

Relu = define(
    "relu",
    Formula(lambda x: np.maximum(x, np.zeros_like(x)), "x < 0 ? 0 : x"),  # NumPy has no SIMD loop for a scalar 0
    Formula(lambda g, out: g * (out > 0), "out > 0 ? g : 0"),
    result="same",
)
define(
    "leaky_relu",
    Formula(lambda x, slope: np.where(x > 0, x, x * slope), "x > 0 ? x : x * slope"),
    Formula(lambda g, x, slope: np.where(x > 0, g, g * slope), "x > 0 ? g : g * slope"),
    Formula(lambda g, x: g * np.minimum(x, 0), "x > 0 ? 0 : g * x"),
    samples=[[(4, 8), 0.1], [image(2, 3, 2, 2), (3, 1, 1)]],
)
define(
    "sigmoid",
    Formula(lambda x: special.sigmoid(x), "sigmoid(x)"),
    Formula(lambda g, out: g * out * (1 - out), "g * out * (1 - out)"),
)
define(
    "tanh",
    Formula(lambda x: np.tanh(x), "tanh(x)"),
    Formula(lambda g, out: g * (1 - out * out), "g * (1 - out * out)"),
)
Silu = define(
    "silu",
    Formula(lambda x: x * special.sigmoid(x), "x * sigmoid(x)"),
    Formula(lambda g, x: g * special.silu_slope(x), "g * silu_slope(x)"),
)
Gelu = define(
    "gelu",
    Formula(lambda x: x * special.normal_cdf(x), "x * normal_cdf(x)"),
    Formula(lambda g, x: g * special.gelu_slope(x), "g * gelu_slope(x)"),
)
GeluTanh = define(
    "gelu_tanh",
    Formula(lambda x: special.gelu_tanh(x), "gelu_tanh(x)"),
    Formula(lambda g, x: g * special.gelu_tanh_slope(x), "g * gelu_tanh_slope(x)"),
)

define("eq", Formula(lambda x, y: x == y, "x == y"), result="bool")
define("ne", Formula(lambda x, y: x != y, "x != y"), result="bool")
define("lt", Formula(lambda x, y: x < y, "x < y"), result="bool")
define("le", Formula(lambda x, y: x <= y, "x <= y"), result="bool")
define("gt", Formula(lambda x, y: x > y, "x > y"), result="bool")
define("ge", Formula(lambda x, y: x >= y, "x >= y"), result="bool")
