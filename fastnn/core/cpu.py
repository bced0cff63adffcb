"""The CPU's backend: NumPy and, for compiled work, `fastnn.cpu`."""

import ctypes
import functools
import importlib
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array, Backend, Kernel, MemoryInfo, R, Timing
from fastnn.core.modes import modes, using
from fastnn.errors import HostReadError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_CACHE_LINE, _LEAST_ALIGNED = 64, 1 << 16  # bytes: a vector that straddles two lines takes twice as long


class CpuBackend(Backend):
    device = "cpu"
    float_dtypes = (dtypes.float32, dtypes.float64)
    fastest_dtype = dtypes.float32
    least_to_compile = 1 << 19
    packs_bits = False

    def __init__(self) -> None:
        self._timings: list[Timing] | None = None
        if (cores := usable_cores()) < _visible_cores():  # BLAS knows nothing of a container's limit
            from threadpoolctl import ThreadpoolController

            for library in ThreadpoolController().select(user_api="blas").lib_controllers:
                library.set_num_threads(min(cores, library.num_threads))

    def describe(self) -> dict[str, str]:
        from llvmlite import __version__ as llvmlite  # LLVM itself is not loaded

        return {"name": platform.processor() or platform.machine(), "numpy": np.__version__, "llvmlite": llvmlite}

    def empty(self, shape: Sequence[int], dtype: dtypes.DType) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _LEAST_ALIGNED:
            return np.empty(shape, dtype)
        room = np.empty(size + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, room, -room.ctypes.data % _CACHE_LINE)

    def write(self, destination: Array, values: np.ndarray) -> None:
        cast(np.ndarray, destination)[...] = values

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

    def run(self, kernel: Kernel[..., R], args: tuple[Any, ...], kwargs: dict[str, object]) -> R:
        timings, form = self._timings, (modes.llvm and kernel.forms.get("llvm")) or kernel.forms["cpu"]
        if timings is None:
            return form(*args, **kwargs)
        self._timings = None  # kernels that this one calls count towards it
        start = time.perf_counter()
        try:
            result = form(*args, **kwargs)
        finally:
            self._timings = timings
        seconds = time.perf_counter() - start
        touched = [*args, *(result if isinstance(result, tuple) else [result])]
        size = sum({id(array): array.nbytes for array in touched if isinstance(array, np.ndarray)}.values())
        flops = 2 * args[0].shape[-1] * touched[-1].size if kernel.name == "gemm" else 0
        timings.append(Timing(modes.running_op, kernel.name, seconds, size, flops, modes.source_line))
        return result

    def compiled_forms(self) -> AbstractContextManager[None]:
        _keep_freed_memory()
        return importlib.import_module("fastnn.cpu").own_threads()

    def batched(self, steps: Sequence[R], kept: dict[int, Sequence[R]]) -> Sequence[R]:
        if self._timings is not None or not modes.llvm:
            return steps
        target = importlib.import_module("fastnn.cpu")
        if (threads := target.threads.pool().size) not in kept:
            kept[threads] = list(target.batched(steps, self))
        return kept[threads]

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
    """Those that this process may keep busy, which a scheduler or a container can make fewer than the machine has."""
    return min([_visible_cores(), *container_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def container_limits(root: Path, membership: Path) -> Iterator[int]:
    """In cores, of the process's control group and of each above it: version 2 has one file for it, and 1 has two."""
    for line in _text_of(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents) if not controllers or "cpu" in controllers.split(",") else ():
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            words = " ".join(_text_of(root / controllers / folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdigit():
                yield math.ceil(int(words[0]) / int(words[1]))


def _text_of(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _visible_cores() -> int:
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
