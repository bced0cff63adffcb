"""A user's own pointwise op."""

from collections.abc import Callable, Sequence

from fastnn.core.arrays import Formula
from fastnn.core.cases import Floats
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.pointwise import define

Expression = Callable[..., object] | tuple[Callable[..., object], str]

_own: set[str] = set()


def _formula(expression: Expression) -> Formula:
    if not callable(expression):
        return Formula(*expression)
    formula = Formula(expression)
    formula.expr  # noqa: B018 - a function that formulas lack is refused here, and not at the first step
    return formula


def register_op(
    name: str, value: Expression, *derivatives: Expression | None, between: Sequence[float] = (-2.0, 2.0)
) -> Callable[..., Tensor]:
    """Add a pointwise op, and return the function that calls it on tensors and numbers.

    `value` is a NumPy function, from which the GPU's code and the derivatives follow. To use a function that formulas
    lack, give a pair: the NumPy function, and a C expression in the same argument names. To state the derivatives,
    give one, or None, for each argument. It gives that argument's gradient from `g` (the result's gradient) and any
    of `out` (the result) and the arguments. `gradcheck` draws its inputs from the range `between`.
    """
    if name in OPS and name not in _own:
        raise ValueError(f"{name} is one of fastnn's own ops: choose another name")
    formula, slopes = _formula(value), [None if each is None else _formula(each) for each in derivatives]
    if {"g", "out"} & set(formula.arguments):
        raise ValueError(f"{name}: `g` and `out` are kept for the derivatives; give the arguments other names")
    if not slopes and callable(value):
        slopes = [formula.derivative(each) for each in formula.arguments]
    if len(slopes) != len(formula.arguments):
        raise ValueError(f"{name} needs a derivative, or None, for each of {', '.join(formula.arguments)}")
    for slope in filter(None, slopes):
        if "g" not in slope.arguments or not set(slope.arguments) <= {"g", "out", *formula.arguments}:
            raise ValueError(f"{name}: a derivative takes g, and any of out, {', '.join(formula.arguments)}")
    OPS.pop(name, None)  # a model's file may be loaded twice
    _own.add(name)
    sample = [Floats((3, 8), between=(between[0], between[1]), grad=slope is not None) for slope in slopes]
    op = define(name, formula, *slopes, samples=[sample])()

    def call(*operands: Tensor | float) -> Tensor:
        if len(operands) != len(slopes):
            raise TypeError(f"{name} takes {', '.join(formula.arguments)}, and got {len(operands)} arguments")
        return apply(op, *operands)

    return call
