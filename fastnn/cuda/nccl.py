"""Sums across GPUs, by NCCL. They run on a stream of their own, and can be part of a captured graph."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, cast

import cupy

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Array
from fastnn.cuda.array import DeviceArray
from fastnn.errors import RunError, UserError

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend


def binding() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # CuPy's advice for a missing library; ours follows
        from cupy.cuda import nccl
    if not nccl.available:
        package = f"nvidia-nccl-cu{cupy.cuda.runtime.runtimeGetVersion() // 1000}"
        raise UserError(f"training on several GPUs needs NCCL: run `pip install {package}`")
    return nccl


def version() -> str:
    number = binding().get_version()
    return f"{number // 10000}.{number % 10000 // 100}.{number % 100}"


def card_id(backend: CudaBackend) -> str:
    """The same in every process of a machine, whichever GPUs each can see."""
    return cupy.cuda.Device(backend.runtime.index).pci_bus_id


class NcclReducer:
    """`share(value)` returns rank 0's `value` on every rank. No two ranks may be on one GPU."""

    in_graph = True

    def __init__(self, backend: CudaBackend, rank: int, ranks: int, share: Callable[[object], object]) -> None:
        self.backend, self._nccl, self._pending = backend, binding(), False
        backend.runtime.activate()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        with self._explained():
            meeting_point = share(self._nccl.get_unique_id() if rank == 0 else None)
            self._communicator = self._nccl.NcclCommunicator(ranks, meeting_point, rank)
        # Destroying it waits for every graph that used it, and Python's exit destroys things in any order.
        # So it is never destroyed, and ends with the process.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._communicator))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            raise RunError(f"NCCL failed: {error}. With NCCL_DEBUG=INFO it says why") from error

    def start(self, array: Array, out: Array | None = None) -> None:
        """Sum `array` over the ranks, in place or into `out`, after all the work that is queued on either stream."""
        backend, out = self.backend, array if out is None else out
        if backend.rehearsing:
            return
        if not all(arrays.is_contiguous(each) and each.dtype == dtypes.float32 for each in (array, out)):
            raise TypeError("NCCL sums contiguous float32 arrays")
        with backend.side_stream():
            self._stream.wait_event(backend.runtime.mark(backend.stream))
        kind, how = self._nccl.NCCL_FLOAT32, self._nccl.NCCL_SUM
        with self._explained():
            self._communicator.allReduce(
                cast(DeviceArray, array).pointer,
                cast(DeviceArray, out).pointer,
                array.size,
                kind,
                how,
                self._stream.ptr,
            )
        self._pending = True

    def finish(self) -> None:
        """Make later work wait for the sums. The host does not."""
        if self._pending:
            self.backend.stream.wait_event(self.backend.runtime.mark(self._stream))
            self._pending = False
