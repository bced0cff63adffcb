"""Pointwise ops in ONNX."""

import math
from collections.abc import Callable

from fastnn.core import arrays, dtypes
from fastnn.core.op import Spec
from fastnn.infer.onnx.graph import Graph, Operand, Value
from fastnn.infer.onnx.sizes import Varying
from fastnn.ops.pointwise import Pointwise

# A formula is an argument's number, a float, or an ONNX op's name followed by formulas.
Formula = int | float | tuple
X, Y, Z = 0, 1, 2
_SILU = ("Mul", X, ("Sigmoid", X))
_HARD_SIGMOID = ("Div", ("Clip", ("Add", X, 3.0), 0.0, 6.0), 6.0)
_CUBIC = ("Add", X, ("Mul", 0.044715, ("Mul", X, ("Mul", X, X))))
_ANGLE = ("Where", ("Equal", Y, 0.0), ("Mul", ("Sign", X), math.pi / 2), ("Atan", ("Div", X, Y)))
_SAME = "add sub mul div pow neg exp log sqrt abs relu sigmoid tanh sign floor round sin cos erf"

FORMULAS: dict[str, Formula] = {
    **{name: (name.title(), ...) for name in _SAME.split()},
    **{f"bitwise_{name}": (f"Bitwise{name.title()}", X, Y) for name in ("and", "or", "xor")},
    "atan2": ("Where", ("Less", Y, 0.0), ("Add", _ANGLE, ("Where", ("Less", X, 0.0), -math.pi, math.pi)), _ANGLE),
    "clone": ("Identity", X),
    "maximum": ("Max", X, Y),
    "minimum": ("Min", X, Y),
    "clamp": ("Min", ("Max", X, Y), Z),
    "hardtanh": ("Clip", X, Y, Z),
    "eq": ("Equal", X, Y),
    "ne": ("Not", ("Equal", X, Y)),
    "lt": ("Less", X, Y),
    "le": ("LessOrEqual", X, Y),
    "gt": ("Greater", X, Y),
    "ge": ("GreaterOrEqual", X, Y),
    "logical_not": ("Not", X),
    "logical_and": ("And", X, Y),
    "logical_or": ("Or", X, Y),
    "where": ("Where", X, Y, Z),
    "square": ("Mul", X, X),
    "rsqrt": ("Reciprocal", ("Sqrt", X)),
    "log1p": ("Log", ("Add", X, 1.0)),
    "expm1": ("Sub", ("Exp", X), 1.0),
    "leaky_relu": ("Where", ("Greater", X, 0.0), X, ("Mul", X, Y)),
    "silu": _SILU,
    "swiglu": ("Mul", _SILU, Y),
    "gelu": ("Mul", ("Mul", X, ("Add", ("Erf", ("Div", X, math.sqrt(2))), 1.0)), 0.5),
    "gelu_tanh": ("Mul", ("Mul", X, ("Add", ("Tanh", ("Mul", math.sqrt(2 / math.pi), _CUBIC)), 1.0)), 0.5),
    "hardsigmoid": _HARD_SIGMOID,
    "hardswish": ("Mul", X, _HARD_SIGMOID),
    "elu": ("Where", ("Greater", X, 0.0), X, ("Mul", Y, ("Elu", X))),
    "softplus": ("Where", ("Greater", ("Mul", X, Y), Z), X, ("Div", ("Softplus", ("Mul", X, Y)), Y)),
}


def translator(formula: Formula) -> Callable[..., str]:
    def translate(graph: Graph, op: Pointwise, result: Value, *operands: Operand) -> str:
        dtype = result.dtype
        if op.result == "bool" and not op.name.startswith("logical"):
            known = (0 if isinstance(each, Varying) else each for each in operands)
            dtype = arrays.result_dtype(*(Spec((), each.dtype) if isinstance(each, Value) else each for each in known))
        types = [dtypes.boolean if op.name == "where" else dtype] + [dtype] * (len(operands) - 1)
        arguments = [graph.cast(each, wanted) for each, wanted in zip(operands, types, strict=True)]

        def written(part: Formula) -> str:
            if isinstance(part, tuple):
                return graph.add(part[0], *(arguments if part[1] is ... else map(written, part[1:])))
            return arguments[part] if isinstance(part, int) else graph.constant(part, dtype)

        return written(formula)

    return translate
