"""Expressions as CUDA C. `kernels/special.cuh` has the functions that C lacks."""

import functools
import math
from collections.abc import Sequence

from fastnn.core.expression import PREDICATES, Expr, Formula, Scalar

_FORMS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "logical_and": "{} && {}",
    "logical_or": "{} || {}",
    "logical_not": "!{}",
    "where": "{} ? {} : {}",
    "remainder": "floor_remainder({}, {})",
}
_QUICK = ("exp", "divide", "tanh")


def c_primitive(op: str, operands: Sequence[str], quick: bool = False) -> str:
    """`quick` allows the hardware's approximations, which are as good in a 16-bit result."""
    if quick and op in _QUICK:
        return f"quick::{op}({', '.join(operands)})"
    return _FORMS[op].format(*operands) if op in _FORMS else f"{op}({', '.join(operands)})"


def c_number(value: Scalar, kind: str) -> str:
    if math.isnan(value):
        return f"(infinity<{kind}>() * 0)"
    if math.isinf(value):
        return f"({'-' * (value < 0)}infinity<{kind}>())"
    return f"{kind}({value!r})" if isinstance(value, float) else f"{kind}({int(value)}LL)"


@functools.cache
def c_function(name: str, formula: Formula, quick: bool = False) -> str:
    """A function template on the type `real`, with the header that it needs."""
    arguments = ", ".join(f"real {each}" for each in formula.arguments)
    body = " ".join(formula.cuda.split()) if formula.cuda else _c_expr(formula.expr, quick)
    return f'#include "special.cuh"\ntemplate <typename real> inline real {name}({arguments}) {{ return {body}; }}\n'


def _c_expr(expr: Expr, quick: bool) -> str:
    if isinstance(expr.value, str):
        return expr.value
    if expr.value is not None:
        return c_number(expr.value, "real")
    if quick and expr.op == "divide" and isinstance(divisor := expr.operands[1].value, int | float) and divisor:
        return f"({_c_expr(expr.operands[0], quick)} * {c_number(1 / divisor, 'real')})"
    text = c_primitive(expr.op, [_c_expr(operand, quick) for operand in expr.operands], quick)
    return f"real({text})" if expr.op in PREDICATES else f"({text})"
