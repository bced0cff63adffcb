"""A GPU, emulated on the CPU, so that the CUDA backend's own code and kernels are tested where there is none.

It stands in for `fastnn.cuda.runtime.Runtime`. It proves logic, and nothing about races within a kernel,
cuBLASLt, cuDNN or speed. Work on the side stream runs as late as it may, and memory is filled with NaN
when it is allocated and when it is freed, so a missing join or a lost reference shows in the results.
"""

import ctypes
import io
import time
from types import SimpleNamespace

import numpy as np
from PIL import Image

import fastnn.cuda
from fastnn.core import backend
from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.blas import GemmDescriptor
from fastnn.cuda.dnn import AttentionDescriptor, ConvolutionDescriptor
from fastnn.cuda.generations import Generation, chosen_on
from fastnn.cuda.launch import KernelInstance
from fastnn.cuda.plan import Plan
from fastnn.errors import OutOfMemoryError
from tests.emulator.kernels import host_kernel

CAPACITY = 4 << 30


class Memory:
    def __init__(self, runtime, size):
        spare = runtime.spare.setdefault(size, [])
        self.runtime, self.spare, self.size = runtime, spare, size
        self.block = spare.pop() if spare else np.full(size + 512, 0xFF, np.uint8)
        self.ptr = -(-self.block.ctypes.data // 512) * 512

    def __del__(self):
        self.runtime.main.submit(lambda block=self.block: block.fill(0xFF))
        self.spare.append(self.block)


class Stream:
    def __init__(self, runtime, lazy):
        self.runtime, self.lazy, self.queue = runtime, lazy, []
        self.ptr = id(self)

    def submit(self, work):
        if self.lazy:
            self.queue.append(work)
        elif self.runtime.graph is not None:
            self.runtime.graph.append(work)
        else:
            work()

    def wait_event(self, event):
        while not self.lazy and event in self.runtime.side.queue:
            self.submit(self.runtime.side.queue.pop(0))

    def synchronize(self):
        assert self.runtime.graph is None


class Event:
    def __init__(self):
        self.time = time.perf_counter()

    def __call__(self):
        """Its place in a queue is all there is to it."""


class Uplink:
    """Pillow stands in for nvJPEG."""

    def __init__(self, runtime, with_decoder):
        self.stream, self.decoder = Stream(runtime, lazy=False), self if with_decoder else None
        self.copy = ctypes.memmove
        self.wait_for = self.pin = self.close = lambda *arguments: None

    def decode(self, files, lengths, images, widths, stream):
        for file, length, image in zip(files.tolist(), lengths.tolist(), images.tolist(), strict=True):
            try:
                pixels = Image.open(io.BytesIO(ctypes.string_at(file, length))).convert("RGB").tobytes()
            except OSError:
                return False
            ctypes.memmove(image, pixels, len(pixels))
        return True


class EmulatedRuntime:
    index, name, capability, multiprocessors = 0, "emulated GPU", 90, 2
    shared_bytes, l2_bytes = 227 << 10, 256 << 10
    launches_cooperatively = False  # it runs one block at a time

    def __init__(self):
        self.main, self.side = Stream(self, lazy=False), Stream(self, lazy=True)
        self.graph = None
        self.spare = {}
        self.launchables = []

    @property
    def generation(self):
        return chosen_on(Generation(self.capability, self.shared_bytes))

    def activate(self):
        pass

    def uplink(self, with_decoder):
        return Uplink(self, with_decoder)

    def versions(self):
        return dict.fromkeys(["driver", "nvrtc", "cupy", "cublas", "cudnn"], "99.0")

    def build(self, launchable):
        self.launchables.append(launchable)
        if isinstance(launchable, KernelInstance):
            start = host_kernel(launchable)
            return Plan(lambda arguments, workspace, stream: stream.submit(lambda: start(*arguments)))
        from tests.emulator import libraries

        compute = {
            GemmDescriptor: libraries.gemm,
            ConvolutionDescriptor: libraries.convolution,
            AttentionDescriptor: libraries.attention,
        }[type(launchable)]
        return Plan(lambda arguments, workspace, stream: stream.submit(lambda: compute(launchable, arguments)))

    def tensor_map(self, pointer, shape, strides, box):
        assert all(each % 16 == 0 for each in (pointer, *strides))
        lead = 4 - len(shape)
        described = [pointer, *[1] * lead, *shape, *[0] * lead, *strides, *[1] * lead, *box, len(shape)]
        return np.array(described, np.int64).tobytes().ljust(128)

    def im2col_map(self, pointer, shape, strides, lower, upper, steps, pixels):
        assert all(each % 16 == 0 for each in (pointer, *strides))
        return np.array([pointer, *shape, *strides, *lower, *upper, *steps, pixels], np.int64).tobytes().ljust(128)

    def allocate(self, size):
        if size > CAPACITY:
            raise OutOfMemoryError(f"cuda:0 is out of memory: {size / 2**20:,.0f} MiB more was asked for")
        return Memory(self, size)

    def free_and_total(self):
        return CAPACITY, CAPACITY

    def host_buffer(self, size):
        return np.zeros(size, np.uint8)

    def write(self, pointer, data, stream):
        staged = data.copy()
        stream.submit(lambda: ctypes.memmove(pointer, staged.ctypes.data, staged.nbytes))

    def read_later(self, pointer, size, stream):
        staged = self.host_buffer(size)
        stream.submit(lambda: ctypes.memmove(staged.ctypes.data, pointer, size))
        done = self.mark(stream)

        def read():
            self.main.wait_event(done)
            return staged.copy()

        return read

    def mark(self, stream, timed=False):
        event = Event()
        if stream.lazy:
            stream.queue.append(event)
        return event

    def seconds_between(self, start, end):
        return end.time - start.time

    def capture(self, work):
        shared, self.spare, self.graph = self.spare, {}, []
        try:
            work()
            recorded = SimpleNamespace(graph=self.graph, memory=self.spare)
        finally:
            self.spare, self.graph = shared, None
        assert not self.side.queue, "the side stream was not joined"

        def launch():
            for node in recorded.graph:
                node()

        return launch


class IdleRuntime(EmulatedRuntime):
    """Lists the work that it is given, and does none."""

    def build(self, launchable):
        self.launchables.append(launchable)
        return Plan(lambda arguments, workspace, stream: None)


def install():
    """Make `cuda:0` the emulator, for the rest of this process."""
    fastnn.cuda.probe = lambda: (1, "")
    backend._backends["cuda:0"] = CudaBackend(EmulatedRuntime())
