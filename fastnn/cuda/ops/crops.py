import numpy as np

from fastnn.core import dtypes
from fastnn.core.backend import Array
from fastnn.cuda.launch import THREADS, blocks_for, launch
from fastnn.ops import crops as op

_ALIGNMENT = 256  # of a decoded JPEG


@op.resize_crops.cuda
def resize_crops(packed: Array, crops: Array, interpolation: str, out: Array) -> None:
    count, height, width, _ = out.shape
    grid = blocks_for(height * width), count
    launch("crops.resize_crops", [interpolation == "bicubic"], grid, THREADS, packed, crops, out, height, width)


class CropFeed:
    """Images land in two arrays by turns: the main stream resizes from one while the uplink fills the other."""

    def __init__(self, out: Array, interpolation: str, decode_jpegs: bool) -> None:
        self._out, self._interpolation, self._backend = out, interpolation, out.backend
        self._uplink = self._backend.runtime.uplink(decode_jpegs)
        self.decodes_jpegs = self._uplink.decoder is not None
        self._landings = [(self._backend.empty((0,), dtypes.uint8), None)] * 2  # each with the event of its last use

    def send(self, packed: np.ndarray, pieces: np.ndarray) -> list[int]:
        start, length, is_jpeg, height, width, top, left, crop_height, crop_width = pieces.T
        raw, jpegs = np.flatnonzero(is_jpeg == 0), np.flatnonzero(is_jpeg)
        sizes = np.where(is_jpeg, _aligned(height * width * 3), length)
        raw_bytes, places = int(sizes[raw].sum()), np.empty_like(start)
        places[raw] = np.cumsum(sizes[raw]) - sizes[raw]
        places[jpegs] = _aligned(raw_bytes) + np.cumsum(sizes[jpegs]) - sizes[jpegs]
        landing = self._free_landing(int((places + sizes).max()))

        sources, destinations = packed.ctypes.data + start, landing.pointer + places
        self._uplink.pin(packed)
        self._copy(destinations[raw], sources[raw], length[raw])
        columns = [each[jpegs] for each in (sources, length, destinations, width)]
        if len(jpegs) and not self._decode(columns):
            refused = [
                row for at, row in enumerate(jpegs.tolist()) if not self._decode([c[at : at + 1] for c in columns])
            ]
            if refused:
                self._uplink.wait_for(None)
                return refused

        runtime = self._backend.runtime
        runtime.main.wait_event(runtime.mark(self._uplink.stream))
        crops = np.stack([places + (top * width + left) * 3, crop_height, crop_width, width * 3], axis=1)
        op.resize_crops(landing, self._backend.upload(crops), self._interpolation, self._out)
        self._landings = [self._landings[1], (landing, runtime.mark(runtime.main))]
        return []

    def _free_landing(self, size: int) -> Array:
        landing, last_use = self._landings[0]
        self._backend.runtime.activate()
        self._uplink.wait_for(last_use)  # on the host: the JPEG engines do not wait for their stream
        if landing.size < size:
            self._backend.synchronize()  # the pool hands out memory that the main stream may still be using
            landing = self._backend.empty((size + size // 4,), dtypes.uint8)
            self._landings[0] = landing, None
        return landing

    def _copy(self, destinations: np.ndarray, sources: np.ndarray, lengths: np.ndarray) -> None:
        """Pieces that lie side by side go in one copy."""
        firsts = np.flatnonzero(np.append(True, sources[1:] != sources[:-1] + lengths[:-1])[: len(sources)])
        for first, size in zip(firsts, np.add.reduceat(lengths, firsts), strict=True):
            self._uplink.copy(int(destinations[first]), int(sources[first]), int(size))

    def _decode(self, columns: list[np.ndarray]) -> bool:
        self._uplink.wait_for(None)  # the decoder's own buffers hold one call's files
        return self._uplink.decoder.decode(*columns, self._uplink.stream.ptr)

    def close(self) -> None:
        self._uplink.close()


def _aligned(size: np.ndarray | int) -> np.ndarray | int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@op.open_crop_feed.cuda
def open_crop_feed(out: Array, interpolation: str, decode_jpegs: bool) -> op.CropFeed | None:
    return CropFeed(out, interpolation, decode_jpegs)
