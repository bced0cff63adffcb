"""The functions of the `fastnn` namespace. Most are a tensor's methods: `fastnn.exp(x)` is `x.exp()`."""

import math
from collections.abc import Sequence
from typing import Any

from fastnn.core import dtypes
from fastnn.core.backend import get_backend
from fastnn.core.indexing import choose
from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.ops.constructors import rand
from fastnn.ops.shape import cat

# fmt: off
METHODS = (
    "abs", "add", "addmm", "all", "amax", "amin", "any", "argmax", "argmin", "baddbmm", "bmm", "ceil", "chunk",
    "clamp", "clip", "clone", "cos", "div", "dot", "eq", "erf", "exp", "expm1", "flatten", "flip", "floor",
    "floor_divide", "gather", "ge", "gt", "index_select", "isfinite", "isinf", "isnan", "le", "lerp", "log", "log1p",
    "log_softmax", "logical_and", "logical_not", "logical_or", "logsumexp", "lt", "masked_fill", "matmul", "max",
    "maximum", "mean", "min", "minimum", "mm", "mul", "narrow", "ne", "neg", "norm", "numel", "permute",
    "reciprocal", "relu", "remainder", "repeat_interleave", "reshape", "roll", "round", "rsqrt", "sigmoid", "sign",
    "sin", "softmax", "split", "sqrt", "square", "squeeze", "std", "sub", "sum", "tanh", "topk", "transpose", "tril",
    "triu", "unbind", "unflatten", "unsqueeze", "var",
)
# fmt: on


def device(name: str) -> str:
    """Devices are plain strings. This checks one, and gives `cuda` its number."""
    return get_backend(name).device


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def pow(input: Any, exponent: Any) -> Tensor:
    return input**exponent


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    return choose(condition, input, other)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(shapes := {each.shape for each in tensors}) != 1:
        raise ShapeError(f"stack needs tensors of one shape, and got {sorted(shapes)}")
    return cat([each.unsqueeze(dim) for each in tensors], dim)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise ShapeError(f"outer needs two vectors, and got shapes {input.shape} and {vec2.shape}")
    return input.unsqueeze(1) * vec2


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> bool:
    near = ((input - other).abs() <= atol + rtol * other.abs()) & other.isfinite()
    return bool((near | (input == other)).all())


def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Draws along the last dimension, in proportion to `input`, by a race of exponential clocks."""
    shape = (*input.shape[:-1], num_samples if replacement else 1, input.shape[-1])
    clocks = -(rand(shape, dtype=dtypes.float64, device=input.device) + 2.0**-25).log()
    speeds = input.detach().double().unsqueeze(-2) / clocks
    return speeds.argmax(-1) if replacement else speeds.squeeze(-2).topk(num_samples).indices


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Contracts from left to right, each pair in one batched matrix product."""
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if "." in equation or any(len(set(term)) < len(term) for term in terms):
        raise NotImplementedError("einsum takes neither `...` nor a letter twice in one operand")
    wanted = wanted if arrow else "".join(sorted(letter for letter in set(left) - {","} if left.count(letter) == 1))
    if [len(term) for term in terms] != [each.ndim for each in operands] or not set(wanted) <= set(left):
        raise ShapeError(f"einsum: {equation!r} does not fit shapes {[each.shape for each in operands]}")
    x, letters = _summed(operands[0], terms[0], wanted + "".join(terms[1:]))
    for place in range(1, len(terms)):
        needed = wanted + "".join(terms[place + 1 :])
        x, letters = _contracted(x, letters, *_summed(operands[place], terms[place], needed + letters), needed)
    return x.permute([letters.index(letter) for letter in wanted])


def _summed(x: Tensor, letters: str, needed: str) -> tuple[Tensor, str]:
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return x.sum(axes) if axes else x, "".join(letter for letter in letters if letter in needed)


def _contracted(x: Tensor, own: str, y: Tensor, other: str, needed: str) -> tuple[Tensor, str]:
    batch = "".join(letter for letter in own if letter in other and letter in needed)
    inner = "".join(letter for letter in own if letter in other and letter not in needed)
    rows, columns = ("".join(each for each in term if each not in batch + inner) for term in (own, other))

    def as_matrices(tensor: Tensor, letters: str, first: str, second: str) -> Tensor:
        tensor = tensor.permute([letters.index(letter) for letter in batch + first + second])
        count = math.prod(tensor.shape[len(batch) :][: len(first)])
        return tensor.reshape(*tensor.shape[: len(batch)], count, -1)

    product = as_matrices(x, own, rows, inner) @ as_matrices(y, other, inner, columns)
    sizes = [x.shape[own.index(each)] for each in rows] + [y.shape[other.index(each)] for each in columns]
    return product.reshape((*product.shape[:-2], *sizes)), batch + rows + columns
