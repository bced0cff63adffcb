"""Any reduction as one or two of the kind that loops can do: over the middle axis of (outer, length, inner)."""

import functools
import itertools
import math
from collections.abc import Callable

from fastnn.compiler.graph import Read, Reduce, whole
from fastnn.core.arrays import Reduction
from fastnn.core.backend import Shape
from fastnn.core.dtypes import DType
from fastnn.core.expression import Expr, Formula, argument, from_expr

_LONG_ROW = 1 << 16  # elements
_FEW_ROWS = 256  # too few to fill a GPU
_CHUNKS = range(8192, 511, -8)


def _runs(shape: Shape, order: Shape, axes: Shape) -> list[list[int]]:
    """Neighbours in memory that all go or all stay, outermost first."""
    return [list(run) for _, run in itertools.groupby((axis for axis in order if shape[axis] != 1), axes.__contains__)]


def stages(shape: Shape, order: Shape, axes: Shape) -> list[Shape]:
    """Two, if the innermost axis goes with others that are apart from it, as in a group norm. The larger is first."""
    going = [tuple(run) for run in _runs(shape, order, axes) if run[0] in axes]
    if len(going) < 2 or _runs(shape, order, axes)[-1][0] not in axes:
        return [axes]
    return sorted([going[-1], sum(going[:-1], ())], key=lambda stage: -math.prod(shape[axis] for axis in stage))


def as_cube(shape: Shape, order: Shape, axes: Shape) -> tuple[Shape, tuple[int, int, int]]:
    """An order of the axes, and the (outer, length, inner) that they make in it."""
    last = _runs(shape, order, axes)[-1]
    inner = [] if last[0] in axes else last
    going = [axis for axis in order if axis in axes]
    outer = [axis for axis in order if axis not in going and axis not in inner]
    sizes = [math.prod(shape[axis] for axis in part) for part in (outer, going, inner)]
    return (*outer, *going, *inner), (sizes[0], sizes[1], sizes[2])


def reduced(
    add: Callable[[Reduce], Reduce], how: Reduction, source: Read, cube: tuple[int, int, int], dtype: DType
) -> Reduce:
    """A few long rows are cut into chunks first."""
    outer, length, inner = cube
    chunk = next((size for size in _CHUNKS if length % size == 0), 0) if length >= _LONG_ROW else 0
    if inner == 1 and 1 < outer < _FEW_ROWS and chunk:
        length //= chunk
        source = whole(add(Reduce(outer * length, dtype, how, source, (outer * length, chunk, 1))))
    return add(Reduce(outer * inner, dtype, how, source, (outer, length, inner)))


@functools.cache
def unrolled(how: Reduction, count: int) -> Formula:
    op, terms = {"sum": "add", "max": "maximum", "min": "minimum"}[how], [argument(f"x{n}") for n in range(count)]
    total = functools.reduce(lambda total, term: Expr(op, (total, term)), terms)
    return from_expr(total, total.names())
