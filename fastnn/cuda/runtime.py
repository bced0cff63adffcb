"""CuPy, as the backend uses it: memory, streams, copies, graphs. The tests' emulator stands in for this class."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver
from cupy.cuda import runtime as cudart

from fastnn.core.backend import Shape
from fastnn.core.strided import StridedArray
from fastnn.cuda import blas, compiler, dnn
from fastnn.cuda.generations import Generation, chosen_on
from fastnn.cuda.plan import Event, Launchable, Plan, Stream
from fastnn.cuda.uplink import Uplink
from fastnn.errors import OutOfMemoryError, RunError

_LARGEST_STAGED = 64 << 20  # bytes; pinning more costs more than it saves


def count_devices() -> tuple[int, str]:
    try:
        return cudart.getDeviceCount(), ""
    except cudart.CUDARuntimeError as error:
        return 0, f"no usable NVIDIA driver or GPU was found ({error})"


def _checked(status: driver.CUresult, result: Any = None) -> Any:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RunError(f"the CUDA driver reported {status.name}")
    return result


class Runtime:
    def __init__(self, index: int) -> None:
        self.index = index
        self.activate()
        properties = cudart.getDeviceProperties(index)
        self.name = properties["name"].decode()
        self.capability = 10 * properties["major"] + properties["minor"]
        self.multiprocessors = properties["multiProcessorCount"]
        self.shared_bytes = properties["sharedMemPerBlockOptin"]
        self.l2_bytes = properties["l2CacheSize"]
        self.launches_cooperatively = bool(properties["cooperativeLaunch"])
        self.main, self.side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        self._pool = cupy.cuda.MemoryPool()
        self._pinned = cupy.cuda.PinnedMemoryPool()
        self._staged: collections.deque[tuple[Event, np.ndarray]] = collections.deque()

    @property
    def generation(self) -> Generation:
        """What the rules choose kernels for. `capability` is the card's own, and is what they are compiled for."""
        return chosen_on(Generation(self.capability, self.shared_bytes))

    def activate(self) -> None:
        """Make this GPU the calling thread's."""
        cudart.setDevice(self.index)

    def uplink(self, with_decoder: bool) -> Uplink:
        return Uplink(self, with_decoder)

    def versions(self) -> dict[str, str]:
        def dotted(version: int) -> str:
            return f"{version // 1000}.{version % 1000 // 10}"

        return {
            "driver": dotted(cudart.driverGetVersion()),
            "nvrtc": compiler.version(),
            "cupy": cupy.__version__,
            "cublas": blas.version(),
            "cudnn": dnn.version(),
        }

    def build(self, launchable: Launchable) -> Plan:
        self.activate()
        return launchable.build(self)

    def allocate(self, size: int) -> cupy.cuda.MemoryPointer:
        """An object with `ptr`. Its memory goes back to the pool with it."""
        self.activate()
        try:
            return self._pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError as error:
            free, total = self.free_and_total()
            raise OutOfMemoryError(
                f"cuda:{self.index} is out of memory: {size / 2**20:,.0f} MiB more was asked for, "
                f"with {free / 2**20:,.0f} of {total / 2**20:,.0f} MiB free"
            ) from error

    def free_and_total(self) -> tuple[int, int]:
        self.activate()
        return cudart.memGetInfo()

    def host_buffer(self, size: int) -> np.ndarray:
        """Pinned bytes: copies to and from them do not block, and kernels can write to them."""
        self.activate()
        return np.frombuffer(self._pinned.malloc(max(size, 1)), np.uint8, size)

    def write(self, pointer: int, data: np.ndarray, stream: Stream) -> None:
        self.activate()
        if data.nbytes > _LARGEST_STAGED:
            cudart.memcpyAsync(pointer, data.ctypes.data, data.nbytes, cudart.memcpyHostToDevice, stream.ptr)
            stream.synchronize()
            return
        staged = self.host_buffer(data.nbytes)
        ctypes.memmove(staged.ctypes.data, data.ctypes.data, data.nbytes)
        cudart.memcpyAsync(pointer, staged.ctypes.data, data.nbytes, cudart.memcpyHostToDevice, stream.ptr)
        self._hold_until_done(staged, stream)

    def read_later(self, pointer: int, size: int, stream: Stream) -> Callable[[], np.ndarray]:
        staged = self.host_buffer(size)
        cudart.memcpyAsync(staged.ctypes.data, pointer, size, cudart.memcpyDeviceToHost, stream.ptr)
        done = self._hold_until_done(staged, stream)

        def read() -> np.ndarray:
            done.synchronize()
            return staged.copy()

        return read

    def _hold_until_done(self, staged: np.ndarray, stream: Stream) -> Event:
        """Keep a pinned buffer out of the pool until the copy just queued is over. Returns that event."""
        while self._staged and self._staged[0][0].done:
            self._staged.popleft()
        self._staged.append((done := self.mark(stream), staged))
        return done

    def mark(self, stream: Stream, timed: bool = False) -> Event:
        """An event at the end of what `stream` has queued."""
        self.activate()
        return stream.record(cupy.cuda.Event(disable_timing=not timed))

    def seconds_between(self, start: Event, end: Event) -> float:
        return cupy.cuda.get_elapsed_time(start, end) / 1000

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` queues as a CUDA graph, and return its launcher."""
        self.main.synchronize()
        self._pool.free_all_blocks()
        # A graph holds bare pointers. So it gets a pool of its own, which cannot give memory back while the
        # graph lives, not even when it runs short.
        blocks: list[cupy.cuda.Memory] = []

        def allocate_for_good(size: int) -> cupy.cuda.MemoryPointer:
            blocks.append(cupy.cuda.Memory(size))
            return cupy.cuda.MemoryPointer(blocks[-1], 0)

        shared, self._pool = self._pool, cupy.cuda.MemoryPool(allocate_for_good)
        self.main.begin_capture()
        try:
            work()
        finally:
            private, self._pool = self._pool, shared
            graph = self.main.end_capture()
        owned = blocks.copy()
        blocks.clear()  # CuPy keeps the pool's allocator alive, and so would keep these
        private.free_all_blocks()

        def launch(memory: object = owned) -> None:
            self.activate()
            graph.launch(self.main)

        return launch

    def load_kernel(
        self, binary: bytes, name: str, shared_bytes: int, cooperative: bool = False
    ) -> Callable[..., None]:
        """Returns `launch(grid, block, parameters, stream)`, where `parameters` is a C array of pointers."""
        module = cupy.cuda.Module()
        module.load(binary)
        function = module.get_function(name)
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(*driver.cuFuncSetAttribute(function.ptr, limit, shared_bytes))
        config = driver.CUlaunchConfig()
        config.sharedMemBytes = shared_bytes
        if cooperative:
            together = driver.CUlaunchAttribute()
            together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            together.value.cooperative = 1
            config.attrs, config.numAttrs = [together], 1
        elif self.capability >= compiler.OVERLAP_FROM:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

        def launch(
            grid: tuple[int, ...], block: tuple[int, ...], parameters: ctypes.Array[ctypes.c_void_p], stream: Stream
        ) -> None:
            config.gridDimX, config.gridDimY, config.gridDimZ = grid
            config.blockDimX, config.blockDimY, config.blockDimZ = block
            config.hStream = stream.ptr
            _checked(*driver.cuLaunchKernelEx(config, function.ptr, ctypes.addressof(parameters), 0))

        return launch

    def tensor_map(self, pointer: int, shape: Shape, strides: Sequence[int], box: Shape) -> ctypes.Array[ctypes.c_char]:
        """The 128 bytes of a `TensorMap`. `strides` are in bytes, for all axes but the last."""
        extents = [driver.cuuint32_t(size) for size in reversed(box)]
        return self._encode(driver.cuTensorMapEncodeTiled, pointer, shape, strides, [extents], [1] * len(shape))

    def im2col_map(
        self,
        pointer: int,
        shape: Shape,
        strides: Sequence[int],
        lower: Sequence[int],
        upper: Sequence[int],
        steps: Sequence[int],
        pixels: int,
    ) -> Any:
        """The same, in im2col mode. `lower`, `upper` and `steps` are (down, across), and bound the walk over pixels."""
        box = [list(reversed(lower)), list(reversed(upper)), 64, pixels]
        return self._encode(driver.cuTensorMapEncodeIm2col, pointer, shape, strides, box, [1, *steps, 1])

    def _encode(
        self, encode: Any, pointer: int, shape: Shape, strides: Sequence[int], box: list[Any], steps: Sequence[int]
    ) -> Any:
        self.activate()
        description = _checked(
            *encode(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                len(shape),
                pointer,
                [driver.cuuint64_t(size) for size in reversed(shape)],
                [driver.cuuint64_t(stride) for stride in reversed(strides)],
                *box,
                [driver.cuuint32_t(step) for step in reversed(steps)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
        return ctypes.create_string_buffer(ctypes.string_at(description.getPtr(), 128), 128)

    def to_cupy(self, array: StridedArray) -> cupy.ndarray:
        extent = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
        memory = cupy.cuda.UnownedMemory(array.pointer, extent + array.dtype.itemsize, array, self.index)
        return cupy.ndarray(array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides)

    def from_dlpack(self, source: object) -> cupy.ndarray:
        """A CuPy array on the same memory, with the producer's work on it done."""
        self.activate()
        array = cupy.from_dlpack(source)
        cudart.deviceSynchronize()
        return array
