"""Processes that decode for the loader's threads. Threads alone would queue for Python's lock, as would the step."""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

import numpy as np

from fastnn.core.children import python_module
from fastnn.data.images.reading import UnreadableImageError
from fastnn.errors import LoaderError

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_ITEMS_IN_A_CALL = 16
_NICENESS = 5  # so that the thread that launches the steps never waits for a core
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Each photo frees what the next asks for. glibc would hand it back, to be faulted in and zeroed again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}
_serial_numbers = itertools.count()


class Buffer:
    def __init__(self, memory: np.ndarray) -> None:
        self.bytes = memory


class _SharedBuffer(Buffer):
    """A worker that is sent one gets the same memory. It is not in /dev/shm, which containers keep small."""

    def __init__(self, size: int) -> None:
        descriptor = os.memfd_create("fastnn-batch")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        super().__init__(np.frombuffer(mmap.mmap(descriptor, size), np.uint8))
        self._address = f"/proc/{os.getpid()}/fd/{descriptor}", next(_serial_numbers)

    def __reduce__(self) -> tuple[Callable[[str, int], Buffer], tuple[str, int]]:
        return _attached, self._address


@functools.lru_cache(32)
def _attached(path: str, serial_number: int) -> Buffer:
    """The number tells apart buffers that had the same descriptor in turn."""
    with open(path, "r+b") as file:
        return Buffer(np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8))


class Workers:
    """Up to `count` calls at once. Processes start as they are needed, and end with this one."""

    def __init__(self, count: int, in_processes: bool) -> None:
        self.count = count
        self._in_processes = in_processes and count > 1 and hasattr(os, "memfd_create")
        self._turns = threading.Semaphore(count)
        self._idle: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _end, self._idle)

    def buffer(self, size: int) -> Buffer:
        return _SharedBuffer(size) if self._in_processes else Buffer(np.empty(size, np.uint8))

    def call(self, function: Callable[P, R], *arguments: P.args, **keywords: P.kwargs) -> R:
        """From any thread."""
        if not self._in_processes:
            return function(*arguments, **keywords)
        with self._turns:
            try:
                process = self._idle.pop()
            except IndexError:
                process = _start()
            assert process.stdin and process.stdout
            try:
                pickle.dump((function, arguments, keywords), process.stdin)
                process.stdin.flush()
                result, error = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                _end([process])
                raise LoaderError(
                    f"a process that decodes photos ended with status {process.returncode}; -9 means that memory ran "
                    "out, which a lower data.workers mends"
                ) from None
            self._idle.append(process)
        if error:
            raise error
        return result

    def each(self, function: Callable[[T], R], items: Sequence[T] | np.ndarray) -> Iterator[R | UnreadableImageError]:
        """The result for each item in turn, or why there is none."""
        threads = max(self.count, 1)
        size = max(1, min(_ITEMS_IN_A_CALL, len(items) // (4 * threads)))
        starts, at_once = range(0, len(items), size), 16 * threads
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(starts), at_once):
                parts = [items[start : start + size] for start in starts[first : first + at_once]]
                for results in pool.map(lambda part: self.call(_attempts, function, part), parts):
                    yield from results

    def rest(self) -> None:
        """End the processes that have no work."""
        _end(self._idle)


def _attempts(function: Callable[[T], R], items: Sequence[T] | np.ndarray) -> list[R | UnreadableImageError]:
    results: list[R | UnreadableImageError] = []
    for item in items:
        try:
            results.append(function(item))
        except UnreadableImageError as error:
            results.append(type(error)(error.file, error.reason))  # with no traceback, which would keep the pixels
    return results


def _start() -> subprocess.Popen[bytes]:
    command = python_module(__name__)
    command["env"] |= _ENVIRONMENT
    # In a session of its own, it does not get the Ctrl-C at which a run saves and stops.
    return subprocess.Popen(**command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    with suppress(IndexError):
        while process := processes.pop():
            with suppress(BrokenPipeError), process:
                process.kill()


def serve() -> None:
    """A worker's life: answer calls until its parent closes the pipe, or dies."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # a scheduler sends these to every process of a job
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a decoder prints must not get among the answers
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            function, arguments, keywords = pickle.load(sys.stdin.buffer)
            try:
                answer: tuple[object, Exception | None] = function(*arguments, **keywords), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    serve()
