"""One element's arithmetic, stated once.

A `Formula` is a function written in NumPy. On arrays it is its own NumPy form. On stand-ins it gives an `Expr`, from
which each target renders its code, and from which its derivatives follow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn.core import special

Scalar = bool | int | float


class Expr(NamedTuple):
    """An `argument` or a `constant`, with its name or number as `value`; or a primitive on `operands`."""

    op: str
    operands: tuple[Expr, ...] = ()
    value: str | Scalar | None = None

    def walk(self) -> Iterator[Expr]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def names(self) -> tuple[str, ...]:
        """Of its arguments, in the order of their first use."""
        return tuple(dict.fromkeys(str(each.value) for each in self.walk() if each.op == "argument"))

    def replaced(self, replacements: Mapping[Expr, Expr]) -> Expr:
        if self in replacements:
            return replacements[self]
        return self._replace(operands=tuple(operand.replaced(replacements) for operand in self.operands))


def argument(name: str) -> Expr:
    return Expr("argument", value=name)


def _operator(op: str, swapped: bool = False) -> Callable[[Traced, object], Traced]:
    return (lambda self, other: _traced(op, other, self)) if swapped else lambda self, other: _traced(op, self, other)


class Traced:
    """Stands in for an array while a formula is read. NumPy hands its functions over to this class."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __mod__, __floordiv__ = _operator("remainder"), _operator("floor_divide")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Traced:
        return _traced("negative", self)

    def __abs__(self) -> Traced:
        return _traced("absolute", self)

    def __invert__(self) -> Traced:
        return _traced("logical_not", self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch with `if`, `and` or `or`: use np.where, & and |")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object) -> Traced:
        return self.__array_function__(ufunc, (), operands, {})

    def __array_function__(
        self, function: Callable[..., object], types: object, operands: tuple[object, ...], options: object
    ) -> Traced:
        name = function.__name__
        if options or (name not in PRIMITIVES and name not in _COMPOSED):
            raise TypeError(f"a formula cannot use {name}: it has {', '.join(sorted({*PRIMITIVES, *_COMPOSED}))}")
        return _COMPOSED[name](*operands) if name in _COMPOSED else _traced(name, *operands)


def _expr_of(value: object) -> Expr:
    if isinstance(value, Traced):
        return value.expr
    if not isinstance(value, Scalar | np.generic):
        raise TypeError(f"a formula cannot hold a {type(value).__name__}: pass it as an argument")
    return Expr("constant", value=value.item() if isinstance(value, np.generic) else value)


def _traced(op: str, *operands: object) -> Traced:
    return Traced(Expr(op, tuple(map(_expr_of, operands))))


def _primitive(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[Any], Any]:
    """A function that NumPy lacks, and that every target has under the same name."""
    return functools.wraps(function)(lambda x: _traced(function.__name__, x) if isinstance(x, Traced) else function(x))


sigmoid, rsqrt, erf = _primitive(special.sigmoid), _primitive(special.rsqrt), _primitive(special.erf)
normal_cdf, normal_pdf = _primitive(special.normal_cdf), _primitive(special.normal_pdf)


class Primitive(NamedTuple):
    """`slopes` has a function for each operand, of the operand's tangent `d`, the result, and the operands."""

    numpy: Callable[..., Any]
    slopes: tuple[Callable[..., Any], ...] = ()


def _picked(wins: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    """The slopes of a maximum or a minimum. A tie shares the gradient."""
    return (
        lambda d, out, x, y: np.where(x == y, d / 2, np.where(wins(x, y), d, 0)),
        lambda d, out, x, y: np.where(x == y, d / 2, np.where(wins(y, x), d, 0)),
    )


PREDICATES = ("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not")

PRIMITIVES: dict[str, Primitive] = {
    **{name: Primitive(getattr(np, name)) for name in (*PREDICATES, "where", "floor", "rint", "floor_divide")},
    "add": Primitive(np.add, (lambda d, *_: d, lambda d, *_: d)),
    "subtract": Primitive(np.subtract, (lambda d, *_: d, lambda d, *_: -d)),
    "multiply": Primitive(np.multiply, (lambda d, out, x, y: d * y, lambda d, out, x, y: d * x)),
    "divide": Primitive(np.divide, (lambda d, out, x, y: d / y, lambda d, out, x, y: -d * out / y)),
    "remainder": Primitive(np.remainder, (lambda d, *_: d, lambda d, out, x, y: -d * np.floor(x / y))),
    "power": Primitive(
        lambda x, y: x**y,  # the operator has shortcuts for 2 and 0.5
        (
            lambda d, out, x, y: np.where(y == 0, 0, d * y * x ** (y - 1)),
            lambda d, out, x, y: np.where((x == 0) & (y >= 0), 0, d * out * np.log(x)),
        ),
    ),
    "maximum": Primitive(np.maximum, _picked(lambda x, y: x > y)),
    "minimum": Primitive(np.minimum, _picked(lambda x, y: x < y)),
    "negative": Primitive(np.negative, (lambda d, *_: -d,)),
    "absolute": Primitive(np.absolute, (lambda d, out, x: d * np.sign(x),)),
    "exp": Primitive(np.exp, (lambda d, out, x: d * out,)),
    "expm1": Primitive(np.expm1, (lambda d, out, x: d * np.exp(x),)),
    "log": Primitive(np.log, (lambda d, out, x: d / x,)),
    "log1p": Primitive(np.log1p, (lambda d, out, x: d / (1 + x),)),
    "sqrt": Primitive(np.sqrt, (lambda d, out, x: d / (2 * out),)),
    "rsqrt": Primitive(rsqrt, (lambda d, out, x: -0.5 * d * out * out * out,)),
    "sin": Primitive(np.sin, (lambda d, out, x: d * np.cos(x),)),
    "cos": Primitive(np.cos, (lambda d, out, x: -d * np.sin(x),)),
    "tanh": Primitive(np.tanh, (lambda d, out, x: d * (1 - out * out),)),
    "sigmoid": Primitive(sigmoid, (lambda d, out, x: d * (out * (1 - out)),)),
    "erf": Primitive(erf, (lambda d, out, x: d * np.exp(-x * x) * (2 / math.sqrt(math.pi)),)),
    "normal_cdf": Primitive(normal_cdf, (lambda d, out, x: d * normal_pdf(x),)),
    "normal_pdf": Primitive(normal_pdf, (lambda d, out, x: -d * x * out,)),
}

_COMPOSED: dict[str, Callable[..., Any]] = {
    "greater": lambda x, y: _traced("less", y, x),
    "greater_equal": lambda x, y: _traced("less_equal", y, x),
    "square": lambda x: x * x,
    "ceil": lambda x: -np.floor(-x),
    "isnan": lambda x: x != x,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, 0)),
    "clip": lambda x, low, high: _traced("minimum", _traced("maximum", x, low), high),
    "logaddexp": lambda x, y: np.maximum(x, y) + np.log1p(np.exp(-abs(x - y))),
    "zeros_like": lambda x: Traced(_expr_of(0)),
}


class Formula:
    """`numpy` computes elements from arguments that broadcast, with the functions in `PRIMITIVES`.

    Compiled code computes in one type, `real`: float32, float64, or int64 if all the operands are integers. With
    `cuda`, a C expression in the same names, a GPU computes that instead, and `numpy` may use any function.
    """

    def __init__(self, numpy: Callable[..., Any], cuda: str | None = None) -> None:
        self.numpy, self.cuda = numpy, cuda

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        code = self.numpy.__code__
        return code.co_varnames[: code.co_argcount]

    @functools.cached_property
    def expr(self) -> Expr:
        """Raises TypeError if the function goes beyond the primitives."""
        return _expr_of(self.numpy(*(Traced(argument(name)) for name in self.arguments)))

    @functools.cached_property
    def is_traceable(self) -> bool:
        try:
            return bool(self.expr)
        except (TypeError, AttributeError):
            return False

    def derivative(self, name: str) -> Formula:
        """The gradient of the argument `name`, from `g` (the result's gradient), `out` (the result) and arguments."""
        slope = _expr_of(_nothing_as_zero(_tangent(self.expr, name)))
        if self.expr.operands:
            slope = slope.replaced({self.expr: argument("out")})
        return from_expr(slope, ("g", *(each for each in slope.names() if each != "g")))


def _nothing_as_zero(tangent: Traced | None) -> Traced | int:
    return 0 if tangent is None else tangent


def _tangent(expr: Expr, name: str) -> Traced | None:
    """Forward mode, seeded with `g`: a branch that `where` does not take then cannot turn a gradient into NaN."""
    if expr == argument(name):
        return Traced(argument("g"))
    tangents = [_tangent(operand, name) for operand in expr.operands]
    operands = [Traced(operand) for operand in expr.operands]
    if all(tangent is None for tangent in tangents):
        return None
    if expr.op == "where":
        return _traced("where", operands[0], *map(_nothing_as_zero, tangents[1:]))
    pairs = zip(PRIMITIVES[expr.op].slopes, tangents, strict=False)
    terms = [slope(tangent, Traced(expr), *operands) for slope, tangent in pairs if tangent is not None]
    return sum(terms[1:], terms[0]) if terms else None


@functools.cache
def from_expr(expr: Expr, arguments: tuple[str, ...]) -> Formula:
    """The formula of a tree. Its NumPy form computes each distinct branch once."""
    steps = list(dict.fromkeys(reversed(list(expr.walk()))))
    places = {each: place for place, each in enumerate(steps)}
    sources = [[places[operand] for operand in each.operands] for each in steps]

    def numpy(*operands: object) -> object:
        values: list[object] = []
        for step, source in zip(steps, sources, strict=True):
            if step.operands:
                values.append(PRIMITIVES[step.op].numpy(*(values[place] for place in source)))
            else:
                values.append(operands[arguments.index(str(step.value))] if step.op == "argument" else step.value)
        return values[-1]

    formula = Formula(numpy)
    formula.arguments, formula.expr = arguments, expr
    return formula
