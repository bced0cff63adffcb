"""The threads that share a kernel's tasks. What a task computes never depends on which thread takes it.

Workers are Python threads that spend their time in machine code, without the GIL. Between the kernels of a step they
spin, since waking a thread takes longer than many a kernel. When nothing comes, they return to Python and sleep.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from fastnn.core.cpu import usable_cores
from fastnn.core.modes import using
from fastnn.cpu import jit
from fastnn.cpu.ir import Function, Pointer, Value, Variable

_SPINS = 1 << 15  # about a millisecond
_UNCLAIMED, _UNFINISHED, _JOB, _RUNNING = 0, 16, 32, 48  # places on the board, each in a cache line of its own
_BOARD = 64
_LENGTH, _KERNEL, _TASKS, _WORDS = range(4)  # places in a job

Native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


def _read(place: Pointer) -> Value:
    return place.code.emit("i64", 1, f"load atomic i64, {place.address} acquire, align 8")


def _change(place: Pointer, how: str, amount: Value) -> Value:
    """Returns what was there."""
    return place.code.emit("i64", 1, f"atomicrmw {how} {place.address}, {amount} acq_rel")


def _pause(code: Function) -> None:
    if jit.processor().is_x86:
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.call("llvm.aarch64.isb", None, code.constant(15, "i32"))


def _take_tasks(code: Function, board: Pointer) -> None:
    """The job is read only once a task is claimed: it cannot be replaced until that task is finished."""
    one = code.constant(1, "i64")
    with code.while_(lambda: _read(board + _UNCLAIMED) > 0):
        left = _change(board + _UNCLAIMED, "sub", one)
        with code.when(left > 0):
            job = Pointer(Pointer(board.address, "ptr")[_JOB], "i64")
            _call(code, job, job[_TASKS] - left)
            _change(board + _UNFINISHED, "sub", one)


def _call(code: Function, job: Pointer, task: Value) -> None:
    code.lines.append(f"call void {Pointer(job.address, 'ptr')[_KERNEL].name}({(job + _WORDS).address}, {task})")


def _lead_source() -> str:
    """Its words are a list of jobs. In the place of a task it gets the board's address, or 0 to work alone."""
    code = Function()
    board, at = Pointer(code.emit("ptr", 1, f"inttoptr {code.task} to ptr"), "i64"), Variable(code.constant(0, "i64"))
    with code.while_(lambda: code.words[at.value + _LENGTH] > 0):
        job = code.words + at.value
        is_alone = code.task.equals(0) | (job[_TASKS] <= 1)
        with code.when(is_alone), code.loop(0, job[_TASKS]) as task:
            _call(code, job, task)
        with code.when(~is_alone):
            (Pointer(board.address, "ptr") + _JOB).store(job.address)
            for place in (_UNFINISHED, _UNCLAIMED):
                _change(board + place, "xchg", job[_TASKS])
            _take_tasks(code, board)
            with code.while_(lambda: _read(board + _UNFINISHED) > 0):
                _pause(code)
        at.value += job[_LENGTH]
    return code.source()


def _serve_source() -> str:
    """Its words are the board."""
    code = Function()
    idle = Variable(code.constant(0, "i64"))
    with code.while_(lambda: idle.value < _SPINS):
        idle.value += _read(code.words + _RUNNING).equals(0).to("i64")
        with code.when(_read(code.words + _UNCLAIMED) > 0):
            _take_tasks(code, code.words)
            idle.value = code.constant(0, "i64")
        _pause(code)
    return code.source()


class Pool:
    def __init__(self) -> None:
        self.size = 1  # counting the caller
        self._board = np.zeros(_BOARD, np.int64)
        self._address, self._busy = self._board.ctypes.data, threading.Lock()
        self._lead = Native(jit.load(_lead_source()))
        self._alarms: list[threading.Event] = []
        self._blas, self._cores = ThreadpoolController().select(user_api="blas").lib_controllers, usable_cores()
        self._borrowed = threading.Lock()

    @contextmanager
    def in_place_of_blas(self) -> Iterator[None]:
        """The pool has as many threads as BLAS may use, and BLAS has one meanwhile: after a call its own would spin."""
        if not self._borrowed.acquire(blocking=False):
            yield
            return
        counts = [library.num_threads for library in self._blas]
        try:
            self.size = min([self._cores, *counts])
            for library in self._blas:
                library.set_num_threads(1)
            yield
        finally:
            for library, count in zip(self._blas, counts, strict=True):
                library.set_num_threads(count)
            self._borrowed.release()

    def run(self, jobs: bytes, tasks: int) -> None:
        """`tasks` is the most that one of them has."""
        if tasks == 1 or self.size == 1 or not self._busy.acquire(blocking=False):
            self._lead(jobs, 0)
            return
        try:
            self._board[_RUNNING] = 1  # no worker goes to sleep in a list of jobs
            self._wake(min(self.size, tasks) - 1)
            self._lead(jobs, self._address)
        finally:
            self._board[_RUNNING] = 0
            self._busy.release()

    def _wake(self, workers: int) -> None:
        while len(self._alarms) < workers:
            self._alarms.append(alarm := threading.Event())
            serve = functools.partial(Native(jit.load(_serve_source())), self._address, 0)
            threading.Thread(target=self._serve, args=(alarm, serve), name="fastnn-cpu", daemon=True).start()
        for alarm in self._alarms[:workers]:
            if not alarm.is_set():
                alarm.set()

    def _serve(self, alarm: threading.Event, serve: "functools.partial[None]") -> None:
        while alarm.wait():
            alarm.clear()  # first, or a call that came while it waited for the GIL would be lost
            serve()


@functools.cache
def pool() -> Pool:
    return Pool()


@contextmanager
def own_threads() -> Iterator[None]:
    """Kernels that have a form in this package take it."""
    with using(llvm=True), pool().in_place_of_blas():
        yield


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)  # a child has none of the threads
