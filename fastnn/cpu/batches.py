"""The CPU's counterpart of a CUDA graph: steps that follow one another become one list of jobs, run without Python.

The jobs are made once, on stand-ins for the buffers. A run only adds each buffer's address to the words that name it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from fastnn.compiler.graph import Buffer, Memory
from fastnn.compiler.memory import address_of
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import Arrays, CallStep, LoopStep, Step, run_loop
from fastnn.core import arrays, random
from fastnn.core.backend import Backend, Shape
from fastnn.core.dtypes import DType
from fastnn.core.random import Noise
from fastnn.core.strided import StridedArray
from fastnn.cpu import launch
from fastnn.cpu.launch import Job
from fastnn.cpu.threads import pool

_ALIGNMENT = 64  # bytes
_LARGEST_SHARED = 1 << 23  # bytes. A step on a larger buffer runs alone, so that it is freed as early as it can be


class _Native(NamedTuple):
    step: Step
    jobs: list[Job]
    scratch: list[Buffer]


def _as_jobs(step: Step, backend: Backend) -> _Native | None:
    scratch: list[Buffer] = []

    def stand_in(buffer: Buffer, shape: Shape) -> StridedArray:
        return StridedArray(backend, buffer, 0, shape, buffer.dtype)

    def empty(shape: Shape, dtype: DType) -> StridedArray:
        scratch.append(Memory(int(np.prod(shape)), dtype))
        return stand_in(scratch[-1], shape)

    stand_ins: Arrays = {buffer: stand_in(buffer, (buffer.size,)) for buffer in step.buffers}
    jobs = None
    if isinstance(step, LoopStep):
        jobs = launch.JOBS[run_loop](empty, None, step.lowered.loop, step.arguments(stand_ins, backend))
    elif isinstance(step, CallStep) and step.call.function in launch.JOBS:
        jobs = launch.JOBS[step.call.function](empty, **step.arguments(stand_ins, backend))
    return None if jobs is None else _Native(step, jobs, scratch)


class _Arena:
    """Offsets for buffers that live only within a batch. The lowest gap is taken, as it is the likeliest in cache."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = 0
        self._taken: dict[Buffer, tuple[int, int]] = {}

    def add(self, buffer: Buffer) -> None:
        at, size = 0, arrays.round_up(buffer.nbytes, _ALIGNMENT)
        for start, end in sorted(self._taken.values()):
            if at + size <= start:
                break
            at = end
        self.offsets[buffer], self._taken[buffer], self.size = at, (at, at + size), max(self.size, at + size)

    def free(self, buffer: Buffer) -> None:
        self._taken.pop(buffer, None)


class Batch(Step):
    def __init__(self, members: Sequence[_Native]) -> None:
        super().__init__(origin=members[0].step.origin, sources=[], targets=[])
        self._members = members  # their jobs hold the tables that the words point to
        self._arena, self._homes = _Arena(), dict[Buffer, Buffer]()
        self._plan_memory()
        jobs = [job for member in members for job in member.jobs]
        self._words = np.frombuffer(bytearray(launch.packed(jobs)), np.int64)
        self._outside: dict[Buffer, int] = {}  # each with the number of its base
        self._noises: list[tuple[int, Noise]] = []
        self._tasks = max((job.tasks for job in jobs), default=1)
        self._find_addresses(jobs)

    def _plan_memory(self) -> None:
        """A buffer that takes over another's memory has that one's home."""
        steps = [member.step for member in self._members]
        for step in steps:
            self._homes |= {new: self._homes.get(old, old) for new, old in step.takes_over.items()}
        made = dict.fromkeys(buffer for step in steps for buffer in step.allocates)
        freed = dict.fromkeys(buffer for step in steps for buffer in step.frees)
        self.takes_over = {new: home for new, home in self._homes.items() if new not in freed}
        self.allocates = [each for each in made if each not in freed or each in self.takes_over.values()]
        inner = made.keys() - self.allocates
        self.frees = [each for each in freed if each not in inner and each not in self._homes]
        for step, _, scratch in self._members:
            for buffer in (*(each for each in step.allocates if each in inner), *scratch):
                self._arena.add(buffer)
            for buffer in (*(each for each in step.frees if each not in step.takes_over.values()), *scratch):
                self._arena.free(self._homes.get(buffer, buffer))

    def _find_addresses(self, jobs: Sequence[Job]) -> None:
        """Which words hold addresses, and from where each counts. The first base is the arena's."""
        places, bases = [], []
        for place, word in launch.places_of(jobs):
            if isinstance(word, Noise):
                self._noises.append((place, word))
            elif isinstance(word, StridedArray):
                owner = cast(Buffer, word.owner)
                home = self._homes.get(owner, owner)
                if isinstance(home, Memory) and home.array is not None:
                    self._words[place] += address_of(home.array)
                    continue
                self._words[place] += self._arena.offsets.get(home, 0)
                places.append(place)
                bases.append(
                    0 if home in self._arena.offsets else self._outside.setdefault(home, len(self._outside) + 1)
                )
        self._places, self._bases = np.array(places, np.intp), np.array(bases, np.intp)

    def run(self, arrays: Arrays, backend: Backend) -> None:
        arena, words = backend.empty((self._arena.size,), np.dtype(np.uint8)), self._words.copy()
        bases = np.array([address_of(arena), *(address_of(arrays[buffer]) for buffer in self._outside)])
        words[self._places] += bases[self._bases]
        for place, noise in self._noises:
            words[place : place + 2] = launch.noise_words(random.noise_at(backend, noise.site, noise.per_sample, ()))
        pool().run(words.tobytes(), self._tasks)


def batched(steps: Sequence[Step], backend: Backend) -> Iterator[Step]:
    members: list[_Native] = []
    for step in steps:  # the last is a pause
        is_small = all(each.nbytes <= _LARGEST_SHARED for each in step.buffers if not is_external(each))
        if is_small and (native := _as_jobs(step, backend)):
            members.append(native)
            continue
        yield from [Batch(members), step] if members else [step]
        members = []
