"""Noticing a write to memory that a backward pass has yet to read."""

import threading
import weakref
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from fastnn.core.autograd import Context
from fastnn.core.backend import Array, address_of, backend_of
from fastnn.core.strided import StridedArray


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.contexts: weakref.WeakSet[Context] = weakref.WeakSet()


_waiting = _Waiting()


class _Overwritten:
    """Takes the place of what an op saved, so that its backward pass fails and gives no wrong gradient."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getitem__(self, position: int) -> NoReturn:
        raise RuntimeError(
            f"a tensor that {self.name} needs for its backward pass was changed in place after the forward pass: "
            "call backward first, or change a clone"
        )


def _span(array: Array) -> tuple[int, int]:
    start = address_of(array)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return start + low, start + high + array.dtype.itemsize


def overlaps(first: Array, second: Array) -> bool:
    if not first.size or not second.size or backend_of(first) is not backend_of(second):
        return False
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return start < other_end and other_start < end


def _arrays_in(saved: object) -> Iterator[Array]:
    if isinstance(saved, tuple | list | dict):
        for each in saved.values() if isinstance(saved, dict) else saved:
            yield from _arrays_in(each)
    elif isinstance(saved, np.ndarray | StridedArray):
        yield saved


def watch(context: Context) -> None:
    _waiting.contexts.add(context)


def before_write(*written: Array) -> None:
    """Spoil every backward pass that would read the old values of these arrays."""
    for context in list(_waiting.contexts):
        kept = list(_arrays_in(context.saved))
        if not kept:
            _waiting.contexts.discard(context)
        elif any(overlaps(array, each) for each in kept for array in written):
            context.saved = _Overwritten(context.op.name)
