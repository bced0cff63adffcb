"""Einstein summation, as batched matmuls."""

import math
import string
from collections.abc import Sequence

from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Contracts from left to right, each pair in one batched matmul."""
    tensors = [x for each in operands for x in ([each] if isinstance(each, Tensor) else each)]
    terms, wanted = _spelled_out(equation, tensors)
    sizes = {
        letter: size
        for term, x in zip(terms, tensors, strict=True)
        for letter, size in zip(term, x.shape, strict=True)
        if size != 1
    }
    parts = [
        _diagonals(x.expand([sizes.get(letter, 1) for letter in term]), term)
        for term, x in zip(terms, tensors, strict=True)
    ]
    x, letters = _summed(*parts[0], wanted + "".join(terms[1:]))
    for place in range(1, len(terms)):
        needed = wanted + "".join(terms[place + 1 :])
        x, letters = _contracted(x, letters, *_summed(*parts[place], needed + letters), needed)
    return x.permute([letters.index(letter) for letter in wanted])


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    own, other = (range(a.ndim - dims, a.ndim), range(dims)) if isinstance(dims, int) else dims
    first, second = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for axis, partner in zip(own, other, strict=True):
        second[partner] = first[axis]
    wanted = "".join(letter for letter in [*first, *second] if (letter in first) != (letter in second))
    return einsum(f"{first},{''.join(second)}->{wanted}", a, b)


def _spelled_out(equation: str, tensors: Sequence[Tensor]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with a digit for each dimension that `...` stands for."""
    left, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, tensors, strict=False)]
    broadcast = string.digits[: max(spare, default=0)]
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in set(left) - {",", "."} if left.count(each) == 1))
    terms = [
        term.replace("...", broadcast[len(broadcast) - count :]) for term, count in zip(terms, spare, strict=False)
    ]
    wanted = wanted.replace("...", broadcast)
    fits = left.count(",") + 1 == len(tensors) and [len(term) for term in terms] == [x.ndim for x in tensors]
    if not fits or not set(wanted) <= set("".join(terms)):
        raise ShapeError(f"einsum: {equation!r} does not fit shapes {[x.shape for x in tensors]}")
    return terms, wanted


def _diagonals(x: Tensor, letters: str) -> tuple[Tensor, str]:
    for letter in dict.fromkeys(letters):
        while letters.count(letter) > 1:
            first = letters.index(letter)
            x = x.diagonal(0, first, letters.index(letter, first + 1))
            letters = letters.replace(letter, "", 2) + letter
    return x, letters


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
        return tensor.reshape(*tensor.shape[: len(batch)], count, math.prod(tensor.shape[len(batch) + len(first) :]))

    result = as_matrices(x, own, rows, inner) @ as_matrices(y, other, inner, columns)
    sizes = [x.shape[own.index(each)] for each in rows] + [y.shape[other.index(each)] for each in columns]
    return result.reshape((*result.shape[:-2], *sizes)), batch + rows + columns
