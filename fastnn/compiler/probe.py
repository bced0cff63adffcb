"""Finding out what a kernel returns, without its work: a GPU's form runs with launches off, and NumPy's on zeros."""

from collections.abc import Callable

import numpy as np

from fastnn.compiler import memory
from fastnn.core import trees
from fastnn.core.backend import Array, Backend, Kernel, R, Shape
from fastnn.core.dtypes import DType

Allocate = Callable[[Shape, DType], Array]


def probe(
    backend: Backend, kernel: Kernel[..., R], arguments: dict[str, object], written: tuple[str, ...], empty: Allocate
) -> tuple[R, dict[int, Array]]:
    """The result, of stand-ins from `empty`; and those that the kernel allocated, by their places in the result."""
    if backend.device == "cpu":
        result = _on_zeros(kernel, arguments, written, empty)
    else:
        with backend.without_memory(empty):
            result = kernel.by_name(arguments)
    given = {id(memory.owner_of(array)) for array in trees.leaves(arguments, memory.ARRAYS)}
    returned = enumerate(trees.leaves(result, memory.ARRAYS))
    return result, {place: array for place, array in returned if id(memory.owner_of(array)) not in given}


def _on_zeros(kernel: Kernel[..., R], arguments: dict[str, object], written: tuple[str, ...], empty: Allocate) -> R:
    """The zeros are read-only unless the kernel says that it writes them, so one that fails to say so fails here."""
    originals: dict[int, tuple[np.ndarray, Array]] = {}

    def zeros(array: Array, writable: bool) -> Array:
        layout = memory.layout_of(array)
        offset, size = layout.extent
        flat = np.zeros(size, array.dtype)
        flat.flags.writeable = writable
        originals[id(flat)] = flat, memory.flattened(array, offset, size)
        return memory.viewed(flat, offset, layout.shape, layout.strides)

    def stand_in(array: np.ndarray) -> Array:
        layout = memory.layout_of(array)
        if (owner := id(memory.owner_of(array))) in originals:
            flat, original = originals[owner]
            return memory.viewed(original, (array.ctypes.data - flat.ctypes.data) // flat.itemsize, *layout[:2])
        offset, size = layout.extent
        return memory.viewed(empty((size,), array.dtype), offset, *layout[:2])

    def filled(name: str) -> object:
        return trees.mapped(lambda array: zeros(array, name in written), arguments[name], memory.ARRAYS)

    with np.errstate(all="ignore"):
        return trees.mapped(stand_in, kernel.by_name({name: filled(name) for name in arguments}), np.ndarray)
