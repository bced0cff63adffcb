"""The NumPy backend."""

import ctypes
import functools
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend, Kernel, MemoryInfo, R, Timing
from fastnn.core.modes import modes, using
from fastnn.errors import HostReadError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class CpuBackend(Backend):
    device = "cpu"
    float_dtypes = (dtypes.float32, dtypes.float64)
    fastest_dtype = dtypes.float32

    compiles = False

    def __init__(self) -> None:
        self._timings: list[Timing] | None = None

    def describe(self) -> dict[str, str]:
        return {"name": platform.processor() or platform.machine(), "numpy": np.__version__}

    def empty(self, shape: Sequence[int], dtype: dtypes.DType) -> Array:
        return np.empty(shape, dtype)

    def write(self, destination: Array, values: np.ndarray) -> None:
        destination[...] = values

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        if modes.replaying or modes.kernel_recorder:  # a GPU could not do it, so a test on the CPU must fail too
            raise HostReadError("a value was read on the host inside a replayed step")
        snapshot = np.array(array)
        return lambda: snapshot

    def memory_info(self) -> MemoryInfo:
        import psutil

        machine, process = psutil.virtual_memory(), psutil.Process().memory_info()
        return MemoryInfo(machine.available, machine.total, process.rss, _peak_resident_bytes(process))

    def reset_peak_memory(self) -> None:
        """The operating system keeps one peak for the life of a process."""

    def synchronize(self) -> None:
        """NumPy is done by the time it returns."""

    def run(self, kernel: Kernel[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        timings = self._timings
        if timings is None:
            return kernel.forms["cpu"](*args, **kwargs)
        self._timings = None  # kernels that this one calls count towards it
        start = time.perf_counter()
        try:
            result = kernel.forms["cpu"](*args, **kwargs)
        finally:
            self._timings = timings
        seconds = time.perf_counter() - start
        touched = [*args, *(result if isinstance(result, tuple) else [result])]
        size = sum({id(array): array.nbytes for array in touched if isinstance(array, np.ndarray)}.values())
        flops = 2 * args[0].shape[-1] * touched[-1].size if kernel.name == "gemm" else 0
        timings.append(Timing(modes.running_op, kernel.name, seconds, size, flops, modes.source_line))
        return result

    def replayable(self, work: Callable[[], None], rehearse: bool = True) -> Callable[[], None]:
        _keep_freed_memory()

        def replay() -> None:
            with using(replaying=True), np.errstate(all="ignore"):  # as on a GPU, a NaN shows in the results
                work()

        return replay

    def for_real(self) -> AbstractContextManager[None]:
        return using(replaying=False)

    def profile(self, work: Callable[[], None]) -> list[Timing]:
        timings = self._timings = []
        try:
            work()
        finally:
            self._timings = None
        return timings


def usable_cores() -> int:
    """Those that this process may run on, which a scheduler can make fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _keep_freed_memory() -> None:
    """Each step frees what the next one asks for. glibc would hand it back, to be faulted in and zeroed again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _peak_resident_bytes(process: Any) -> int:
    if platform.system() == "Windows":
        return process.peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if platform.system() == "Darwin" else peak * 1024
