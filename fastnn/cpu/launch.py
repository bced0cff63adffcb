"""A compiled kernel, and a call of it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastnn.compiler.memory import address_of
from fastnn.core.backend import Array, Kernel, P, R, Shape
from fastnn.core.dtypes import DType
from fastnn.core.random import Noise
from fastnn.core.strided import StridedArray
from fastnn.cpu import jit
from fastnn.cpu.ir import Function
from fastnn.cpu.threads import pool

Word: TypeAlias = int | float | Array | Noise  # an array is its address; noise takes two words
Empty: TypeAlias = Callable[[Shape, DType], Array]
Form: TypeAlias = Callable[..., "list[Job] | None"]

JOBS: dict[object, Form] = {}  # by kernel


class NativeKernel:
    def __init__(self, code: Function) -> None:
        self.address = jit.load(code.source())
        self.layout = struct.Struct("qqq" + "".join("d" if kind == "double" else "q" for kind in code.arguments))


class Job(NamedTuple):
    kernel: NativeKernel
    tasks: int
    words: Sequence[Word]

    def packed(self) -> bytes:
        """As the pool reads it: its length in words, its kernel, its number of tasks, and its words."""
        numbers: list[float] = []
        for word in self.words:
            if isinstance(word, Noise):
                numbers += noise_words(word)
            else:
                numbers.append(word if isinstance(word, int | float) else address_of(word))
        return self.kernel.layout.pack(self.kernel.layout.size // 8, self.kernel.address, self.tasks, *numbers)


def noise_words(noise: Noise) -> tuple[int, int]:
    return (noise.stream ^ 2**63) - 2**63, noise.first  # as signed


def packed(jobs: Iterable[Job]) -> bytes:
    """A length of 0 ends the list."""
    return b"".join(job.packed() for job in jobs) + bytes(8)


def run(jobs: Sequence[Job]) -> None:
    """One after the other. It returns when all are done."""
    pool().run(packed(jobs), max((job.tasks for job in jobs), default=1))


def places_of(jobs: Iterable[Job]) -> Iterator[tuple[int, Word]]:
    """Each word, and where it lies when the jobs are packed."""
    place = 0
    for job in jobs:
        place += 3
        for word in job.words:
            yield place, word
            place += 1 + isinstance(word, Noise)


def moved(array: Array, elements: int) -> Word:
    """An address that may lie outside the array."""
    offset = elements * array.dtype.itemsize
    return array.with_layout((), (), offset) if isinstance(array, StridedArray) else address_of(array) + offset


def relaid(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """Another view that starts at the same element. Strides are in bytes."""
    if isinstance(array, StridedArray):
        return array.with_layout(shape, strides)
    return as_strided(cast(np.ndarray, array), shape, strides)


def jobs_of(kernel: Kernel[P, R]) -> Callable[[Form], Form]:
    """Decorator for a kernel's compiled form. It takes `empty`, for scratch arrays, and then the kernel's arguments,
    of which it may read only the layouts. It returns the jobs, or None to leave the case to NumPy."""

    def register(form: Form) -> Form:
        def run_now(*arguments: P.args, **named: P.kwargs) -> None:
            if (jobs := form(np.empty, *arguments, **named)) is None:
                kernel.forms["cpu"](*arguments, **named)
            else:
                run(jobs)

        JOBS[kernel], kernel.only_writes = form, True
        kernel.llvm(cast(Callable[P, R], run_now))
        return form

    return register
