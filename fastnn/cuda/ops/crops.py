from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fastnn.core import dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import THREADS, blocks_for, launch
from fastnn.cuda.plan import Event
from fastnn.ops import crops as op

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend
    from fastnn.cuda.uplink import Uplink

_ALIGNMENT = 256  # of a decoded JPEG
_BATCHES_IN_A_BLOCK = 8


@op.resize_crops.cuda
def resize_crops(packed: DeviceArray, crops: DeviceArray, interpolation: str, out: DeviceArray) -> None:
    count, height, width, _ = out.shape
    grid = blocks_for(height * width), count
    launch("crops.resize_crops", [interpolation == "bicubic"], grid, THREADS, packed, crops, out, height, width)


class _Store:
    """Decoded JPEGs that stay for later epochs, as long as half of the device's memory is left free."""

    def __init__(self, backend: CudaBackend, uplink: Uplink, is_open: bool) -> None:
        self._backend, self._uplink, self._is_open = backend, uplink, is_open
        self.addresses: dict[tuple[int, ...], int] = {}
        self._blocks: list[DeviceArray] = []
        self._spare: tuple[DeviceArray, Event] | None = None
        self._next = self._end = 0

    def _allocate(self, size: int) -> tuple[DeviceArray, Event] | None:
        """The pool hands out memory that the main stream may be using until that event."""
        memory = self._backend.memory_info()
        self._is_open = self._is_open and memory.free - size > memory.total / 2
        if not self._is_open:
            return None
        runtime = self._backend.runtime
        return self._backend.empty((size,), dtypes.uint8), runtime.mark(runtime.main)

    def reserve(self, size: int) -> int | None:
        """The address of so many bytes."""
        if size and self._next + 2 * size > self._end and self._is_open and not self._spare:
            self._spare = self._allocate(_BATCHES_IN_A_BLOCK * size)  # a batch early, so that nothing waits for it
        if self._next + size > self._end and self._spare:
            (block, unused), self._spare = self._spare, None
            self._uplink.wait_for(unused)
            self._blocks.append(block)
            self._next, self._end = block.pointer, block.pointer + block.size
        if self._next + size > self._end:
            return None
        self._next += size
        return self._next - size


class CropFeed:
    """Images land in two arrays by turns: the main stream resizes from one while the uplink fills the other."""

    def __init__(self, out: DeviceArray, interpolation: str, decode_jpegs: bool, keep: bool) -> None:
        self._out, self._interpolation, self._backend = out, interpolation, out.backend
        self._uplink = self._backend.runtime.uplink(decode_jpegs)
        self.decodes_jpegs = self._uplink.decoder is not None
        self._store = _Store(self._backend, self._uplink, keep)
        self._landings: list[tuple[DeviceArray, Event | None]] = [
            (self._backend.empty((1,), dtypes.uint8), None)
        ] * 2  # each with the event of its last use

    def send(self, packed: np.ndarray, pieces: np.ndarray, ids: np.ndarray) -> list[int]:
        start, length, is_jpeg, height, width, top, left, crop_height, crop_width = pieces.T
        keys = [*map(tuple, np.stack([ids, is_jpeg, length, height, width], axis=1).tolist())]  # a file may change
        addresses = np.array([self._store.addresses.get(key, 0) for key in keys])
        raw, jpegs = np.flatnonzero(is_jpeg == 0), np.flatnonzero(is_jpeg & (addresses == 0))
        raw_bytes = int(_aligned(length[raw].sum()))
        decoded_sizes = _aligned(height[jpegs] * width[jpegs] * 3)
        kept_at = self._store.reserve(int(decoded_sizes.sum()))
        landing = self._free_landing(raw_bytes + (0 if kept_at else int(decoded_sizes.sum())))
        addresses[raw] = landing.pointer + np.cumsum(length[raw]) - length[raw]
        addresses[jpegs] = (kept_at or landing.pointer + raw_bytes) + np.cumsum(decoded_sizes) - decoded_sizes

        sources = packed.ctypes.data + start
        self._uplink.pin(packed)
        self._copy(addresses[raw], sources[raw], length[raw])
        calls = np.stack([sources, length, addresses, width])
        if len(jpegs) and not self._decode(calls[:, jpegs]):
            refused = [row for row in jpegs.tolist() if not self._decode(calls[:, [row]])]
            if refused:
                self._uplink.wait_for(None)
                return refused
        if kept_at:
            self._store.addresses.update((keys[row], int(addresses[row])) for row in jpegs.tolist())

        runtime = self._backend.runtime
        runtime.main.wait_event(runtime.mark(self._uplink.stream))
        firsts = addresses - landing.pointer + (top * width + left) * 3  # those in the store lie outside `landing`
        crops = self._backend.upload(np.stack([firsts, crop_height, crop_width, width * 3], axis=1))
        op.resize_crops(landing, crops, self._interpolation, self._out)
        self._landings = [self._landings[1], (landing, runtime.mark(runtime.main))]
        return []

    def _free_landing(self, size: int) -> DeviceArray:
        landing, last_use = self._landings[0]
        self._backend.runtime.activate()
        self._uplink.wait_for(last_use)  # on the host: the JPEG engines do not wait for their stream
        if landing.size < size:
            landing = _unused(self._backend, size + size // 4)
            self._landings[0] = landing, None
        return landing

    def _copy(self, destinations: np.ndarray, sources: np.ndarray, lengths: np.ndarray) -> None:
        """Pieces that lie side by side go in one copy."""
        firsts = np.flatnonzero(np.append(True, sources[1:] != sources[:-1] + lengths[:-1])[: len(sources)])
        for first, size in zip(firsts, np.add.reduceat(lengths, firsts), strict=True):
            self._uplink.copy(int(destinations[first]), int(sources[first]), int(size))

    def _decode(self, columns: np.ndarray) -> bool:
        self._uplink.wait_for(None)  # the decoder's own buffers hold one call's files
        assert self._uplink.decoder is not None
        files, lengths, images, widths = columns
        return self._uplink.decoder.decode(files, lengths, images, widths, self._uplink.stream.ptr)

    def close(self) -> None:
        self._uplink.close()
        self._store = _Store(self._backend, self._uplink, False)


def _unused(backend: CudaBackend, size: int) -> DeviceArray:
    backend.synchronize()  # the pool hands out memory that the main stream may still be using
    return backend.empty((size,), dtypes.uint8)


def _aligned(size: np.ndarray) -> np.ndarray:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@op.open_crop_feed.cuda
def open_crop_feed(out: DeviceArray, interpolation: str, decode_jpegs: bool, keep: bool) -> op.CropFeed | None:
    return CropFeed(out, interpolation, decode_jpegs, keep)
