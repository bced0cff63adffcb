"""The CUDA backend: arrays, the queue of work on two streams, rehearsal, graphs and profiles."""

from __future__ import annotations

import collections
import importlib
import math
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, cast

import numpy as np

from fastnn.compiler.gemm_step import Joined
from fastnn.compiler.graph import Call
from fastnn.core import arrays, dtypes
from fastnn.core.backend import Array, Backend, Kernel, MemoryInfo, R, Shape, Timing, inverse, memory_order
from fastnn.core.expression import Formula
from fastnn.core.modes import modes
from fastnn.core.strided import Slot
from fastnn.cuda import ops
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch
from fastnn.cuda.ops import fused_gemm
from fastnn.cuda.plan import Event, Launchable, Plan
from fastnn.errors import HostReadError
from fastnn.ops.embedding import out_of_range

if TYPE_CHECKING:
    from fastnn.cuda.runtime import Runtime

for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")

# Work on the side stream keeps its inputs alive. The main stream waits for the oldest once there is more than this,
# or sooner where that would raise the peak.
_SIDE_BLOCKS = 16
_SIDE_BYTES = 128 << 20
_HEAD_START_CYCLES = 500_000
_FAULT = np.dtype([("value", np.int64), ("position", np.int32), ("limit", np.int32)])


class _Allocation:
    __slots__ = ("backend", "memory", "size")

    def __init__(self, backend: CudaBackend, size: int) -> None:
        self.backend, self.size = backend, 0
        self.memory = backend.runtime.allocate(size)
        self.size = size
        backend.bytes_in_use += size
        backend.peak_bytes = max(backend.peak_bytes, backend.bytes_in_use)

    def __del__(self) -> None:
        self.backend.bytes_in_use -= self.size


class CudaBackend(Backend):
    float_dtypes = dtypes.FLOATS
    array_type = DeviceArray

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.device = runtime, f"cuda:{runtime.index}"
        self.fastest_dtype = dtypes.bfloat16 if runtime.generation.capability >= 80 else dtypes.float16
        self.stream = runtime.main  # where work is being queued
        self.bytes_in_use = self.peak_bytes = 0
        self.rehearsing = self.capturing = False
        self._plans: dict[Launchable, Future[Plan]] = {}
        self._stand_in: Callable[[Shape, dtypes.DType], Array] | None = None
        self._building: list[Future[Plan]] = []
        self._builders = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "fastnn-build")
        self._held: list[_Allocation | Array] | None = None  # what the current block of `side_stream` needs kept
        self._unjoined: collections.deque[tuple[Event, list[_Allocation | Array], int]] = collections.deque()
        self._timings: list[tuple[Timing, Event, Event]] | None = None
        self._fault = runtime.host_buffer(_FAULT.itemsize).view(_FAULT)
        self._fault[...] = 0
        self.fault_address = self._fault.ctypes.data

    @property
    def has_fp8(self) -> bool:
        return min(self.runtime.capability, self.runtime.generation.capability) >= 89

    def describe(self) -> dict[str, str]:
        return {"name": self.runtime.name, **self.runtime.versions()}

    def empty(self, shape: Sequence[int], dtype: dtypes.DType) -> DeviceArray:
        shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
        if self._stand_in:
            return cast(DeviceArray, self._stand_in(shape, dtype))
        allocation = _Allocation(self, math.prod(shape) * dtype.itemsize)
        if self._held is not None:
            self._held.append(allocation)
        return DeviceArray(self, allocation, allocation.memory.ptr, shape, dtype)

    def from_dlpack(self, source: object) -> DeviceArray:
        array = self.runtime.from_dlpack(source)
        return DeviceArray(self, array, array.data.ptr, array.shape, array.dtype, array.strides)

    def write(self, destination: Array, values: np.ndarray) -> None:
        destination = cast(DeviceArray, destination)
        if self.capturing or isinstance(destination.owner, Slot):
            raise HostReadError("a value was sent from the host inside a replayed step")
        if not arrays.is_contiguous(destination):
            arrays.assign(destination, self.upload(np.asarray(values)))
        elif destination.size:
            data = np.ascontiguousarray(np.broadcast_to(values, destination.shape), destination.dtype)
            self.runtime.write(destination.pointer, data, self.stream)

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        if self.capturing or self.rehearsing or modes.kernel_recorder:
            raise HostReadError("a value was read on the host inside a replayed step")
        order = memory_order(array)
        dense = arrays.contiguous(cast(DeviceArray, array).transpose(order))
        shape, dtype = dense.shape, dense.dtype
        read = self.runtime.read_later(dense.pointer, dense.nbytes, self.stream)

        def finish() -> np.ndarray:
            values = read().view(dtype).reshape(shape).transpose(inverse(order))
            self._raise_fault()
            return values

        return finish

    def _raise_fault(self) -> None:
        value, position, limit = self._fault.item()
        if limit:
            self._fault[...] = 0
            raise out_of_range(value, position, limit)

    def memory_info(self) -> MemoryInfo:
        free, total = self.runtime.free_and_total()
        return MemoryInfo(free, total, self.bytes_in_use, self.peak_bytes)

    def reset_peak_memory(self) -> None:
        self.peak_bytes = self.bytes_in_use

    def synchronize(self) -> None:
        self.join()
        self.runtime.main.synchronize()
        self._raise_fault()

    def run(self, kernel: Kernel[..., R], args: tuple[object, ...], kwargs: dict[str, object]) -> R:
        return kernel.form("cuda")(*args, **kwargs)

    def execute(self, launchable: Launchable, arguments: object, touched: Sequence[DeviceArray]) -> None:
        """Queue one kernel or library call. In a rehearsal, only start to build it."""
        assert not modes.kernel_recorder, (
            f"{launchable.label} is launched outside a `Kernel`, where a recording misses it"
        )
        if launchable not in self._plans:
            self._plans[launchable] = self._builders.submit(self.runtime.build, launchable)
            self._building.append(self._plans[launchable])
        if self.rehearsing:
            return
        self._finish_building()
        plan = self._plans[launchable].result()
        workspace = self.empty((plan.workspace_bytes,), dtypes.uint8) if plan.workspace_bytes else None
        self.runtime.activate()
        with self._timed(launchable, touched):
            plan.run(arguments, 0 if workspace is None else workspace.pointer, self.stream)

    def _finish_building(self) -> None:
        """Under compute-sanitizer, a launch deadlocks in the driver with a thread that is loading a module."""
        if self._building:
            wait(self._building)
            self._building.clear()

    @contextmanager
    def _side_stream(self, reads: Sequence[Array]) -> Iterator[None]:
        if self._held is not None or self._timings is not None or self.rehearsing:
            if self._held is not None:
                self._held.extend(reads)
            yield
            return
        most_bytes = _SIDE_BYTES // (16 if self.bytes_in_use + _SIDE_BYTES // 2 > self.peak_bytes else 1)
        while len(self._unjoined) >= _SIDE_BLOCKS or sum(size for *_, size in self._unjoined) > most_bytes:
            self.runtime.main.wait_event(self._unjoined[0][0])
            self._unjoined.popleft()
        self.runtime.side.wait_event(self.runtime.mark(self.runtime.main))
        held: list[_Allocation | Array] = list(reads)
        self._held = held
        self.stream = self.runtime.side
        try:
            yield
        finally:
            self.stream, self._held = self.runtime.main, None
            size = sum(each.size if isinstance(each, _Allocation) else getattr(each, "nbytes", 0) for each in held)
            self._unjoined.append((self.runtime.mark(self.runtime.side), held, size))

    def join(self) -> None:
        if self._unjoined and not modes.kernel_recorder:
            self.runtime.main.wait_event(self._unjoined[-1][0])
            self._unjoined.clear()

    def for_real(self) -> AbstractContextManager[None]:
        return self._flagged("rehearsing", False)

    def can_fuse(self, formula: Formula) -> bool:
        return True

    def fuses_gemm(self, call: Call, prologue: Joined | None, epilogues: Sequence[Joined]) -> bool:
        return self.runtime.generation.capability == 90 and fused_gemm.takes(self, call, prologue, epilogues)

    @contextmanager
    def without_memory(self, empty: Callable[[Shape, dtypes.DType], Array]) -> Iterator[None]:
        self._stand_in = empty
        try:
            with self._flagged("rehearsing"):
                yield
        finally:
            self._stand_in = None

    def rehearse(self, work: Callable[[], None]) -> None:
        with self._flagged("rehearsing"):
            work()

    def replayable(self, work: Callable[[], None], rehearse: bool = True) -> Callable[[], None]:
        def joined() -> None:
            try:
                work()
            finally:
                self.join()

        warmed = False
        launch_graph: Callable[[], None] | None = None

        def replay() -> None:
            nonlocal warmed, launch_graph
            if not warmed:  # the first call runs eagerly, so that the libraries finish setting up
                if rehearse:
                    self.rehearse(work)
                joined()
                warmed = True
                return
            if launch_graph is None:
                self.join()
                with self._flagged("capturing"):
                    launch_graph = self.runtime.capture(joined)
            self._finish_building()
            launch_graph()

        return replay

    @contextmanager
    def _flagged(self, flag: str, value: bool = True) -> Iterator[None]:
        before = getattr(self, flag)
        setattr(self, flag, value)
        try:
            yield
        finally:
            setattr(self, flag, before)

    def profile(self, work: Callable[[], None]) -> list[Timing]:
        self.synchronize()
        timings: list[tuple[Timing, Event, Event]] = []
        self._timings = timings
        try:
            for _ in range(9):
                self._wait(0)
            work()
        finally:
            self._timings = None
        self.synchronize()
        seconds = [self.runtime.seconds_between(start, end) for _, start, end in timings]
        # The events around a kernel take time of their own. An empty kernel in a graph takes about 1 µs.
        overhead = max(float(np.median(seconds[:9])) - 1e-6, 0)
        for (timing, _, _), measured in zip(timings, seconds, strict=True):
            timing.seconds = max(measured - overhead, 1e-6)
        return [timing for timing, _, _ in timings[9:]]

    def _wait(self, cycles: int) -> None:
        launch("clock.wait_cycles", [], 1, 1, cycles, touched=[self.empty((0,), dtypes.uint8)])

    @contextmanager
    def _timed(self, launchable: Launchable, touched: Sequence[DeviceArray]) -> Iterator[None]:
        timings, self._timings = self._timings, None
        if timings is None:
            yield
            return
        self._wait(_HEAD_START_CYCLES)  # or the time would be the host's, which is slower than a small kernel
        self._timings = timings
        start = self.runtime.mark(self.stream, timed=True)
        yield
        timing = Timing(
            modes.running_op, launchable.label, 0, sum(map(_stored_bytes, touched)), launchable.flops, modes.source_line
        )
        timings.append((timing, start, self.runtime.mark(self.stream, timed=True)))


def _stored_bytes(array: DeviceArray) -> int:
    """Without the repeats of a broadcast."""
    sizes = [size for size, stride in zip(array.shape, array.strides, strict=True) if stride]
    return math.prod(sizes) * array.dtype.itemsize
