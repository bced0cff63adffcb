"""A stream beside the step's, on which the next batch reaches the device. The tests' emulator stands in for it."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import cupy
import numpy as np
from cupy.cuda import runtime as cudart

from fastnn.cuda import nvjpeg

if TYPE_CHECKING:
    from fastnn.cuda.runtime import Runtime


class Uplink:
    def __init__(self, runtime: Runtime, with_decoder: bool) -> None:
        runtime.activate()
        # nvJPEG's small kernels must not queue behind the step's large ones.
        self.stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self.decoder = nvjpeg.open_decoder() if with_decoder else None
        self._pinned: dict[int, np.ndarray] = {}

    def wait_for(self, event: cupy.cuda.Event | None) -> None:
        """On the host: for that, and for all that is queued here."""
        self.stream.synchronize()
        if event:
            event.synchronize()

    def pin(self, memory: np.ndarray) -> None:
        """Copies from it then cost the host nothing. They still work if the system refuses."""
        if (address := memory.ctypes.data) not in self._pinned:
            self._pinned[address] = memory
            with suppress(cudart.CUDARuntimeError):
                cudart.hostRegister(address, memory.nbytes, 0)

    def copy(self, destination: int, source: int, size: int) -> None:
        cudart.memcpyAsync(destination, source, size, cudart.memcpyHostToDevice, self.stream.ptr)

    def close(self) -> None:
        self.stream.synchronize()
        for address in self._pinned:
            with suppress(cudart.CUDARuntimeError):
                cudart.hostUnregister(address)
        self._pinned.clear()
        self.decoder = None
