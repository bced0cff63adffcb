"""The operands of our own GEMM as TMA loads them: matrices, or a convolution's patches: `kernels/gemm_jobs.cuh`."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Kernel
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import blocks_for, c_name
from fastnn.cuda.ops.frames import Frames, frames_of
from fastnn.cuda.ops.window import sliding
from fastnn.cuda.tensor_map import TensorMap, fits_im2col, im2col_map, tensor_map
from fastnn.ops import conv
from fastnn.ops.window import Window

SIDE, DEPTH = 128, 64  # of a tile, and of a step along K

_BOX_BYTES = 64 * 128
_RING_BYTES = 224 << 10
_MOST_STAGES = 8
_PANEL_BYTES = 8 << 20  # of b, which stay in the L2 cache


class Ring(NamedTuple):
    """How a block of `kernels/gemm.cuh` shares out its warpgroups and its shared memory."""

    consumers: int
    stage_bytes: int
    other_bytes: int = 0  # the consumers' tiles, and a `b` that stays
    feeders: int = 0
    inputs: int = 1  # that a stage holds for a

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + self.feeders + 1)

    @property
    def stages(self) -> int:
        most = min((_RING_BYTES - self.other_bytes) // self.stage_bytes, _MOST_STAGES)
        return most - most % max(self.feeders, 1)

    @property
    def shared_bytes(self) -> int:
        return self.other_bytes + self.stages * self.stage_bytes + 2048  # room to align the boxes, and barriers

    @property
    def template(self) -> str:
        return f"{self.consumers}, {self.feeders}, {self.inputs}, {self.stages}"


class Sources(ctypes.Structure):
    _fields_ = (("first", TensorMap), ("second", TensorMap))


class Operands(NamedTuple):
    """`a @ b + bias`. With a window, `a` is images, and the rows of the GEMM are their patches."""

    a: DeviceArray
    b: DeviceArray  # a matrix with contiguous rows: (N, K) or, if `b_by_rows`, (K, N)
    b_by_rows: bool
    columns: int
    bias: DeviceArray | None = None
    window: Window | None = None
    bands: int = 1  # of columns, which the epilogue walks side by side
    frames: Frames | None = None  # in place of the patches
    is_wide: bool = False  # whether a tile has four boxes, and a team of two consumers

    @property
    def rows(self) -> int:
        return len(self.a) * (math.prod(self.window.output_size(self.a.shape[1:3])) if self.window else 1)

    @property
    def taps(self) -> int:
        return self.window.taps if self.window else 1

    @property
    def inner(self) -> int:
        """The values that are summed over at each tap."""
        return self.a.shape[-1]

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * self.taps * self.inner

    @property
    def band_columns(self) -> int:
        return self.columns // self.bands

    @property
    def boxes(self) -> int:
        return 4 if self.is_wide else 1 + (self.columns > 64 or self.bands > 1)

    @property
    def tile_width(self) -> int:
        return 64 * self.boxes // self.bands

    @property
    def tiles_across(self) -> int:
        return blocks_for(self.band_columns, self.tile_width)

    @property
    def tiles_down(self) -> int:
        return math.prod(self.frames.tile_counts) if self.frames else blocks_for(self.rows, SIDE)

    @property
    def panel(self) -> int:
        """Tiles across."""
        b_bytes = self.tiles_across * self.taps * blocks_for(self.inner, DEPTH) * self.boxes * _BOX_BYTES
        return blocks_for(self.tiles_across, blocks_for(b_bytes, _PANEL_BYTES))

    @property
    def parts(self) -> int:
        """Of a sum down the columns: each consumer leaves one."""
        return blocks_for(self.rows, SIDE // 2) if self.is_wide else self.tiles_down

    def ring(self, consumers: int, feeders: int = 0, inputs: int = 1) -> Ring:
        tiles = consumers * (1 if self.is_wide else 2) * self.boxes * _BOX_BYTES
        if self.frames:
            return Ring(consumers, self.frames.room, tiles + self.frames.filter_bytes)
        return Ring(consumers, (2 * inputs + self.boxes) * _BOX_BYTES, tiles, feeders, inputs)

    def job(self, cluster: int) -> str:
        if frames := self.frames:
            extents = (*frames.results, frames.images.shape[3], self.columns)
            return f"FramedProduct<{sliding(frames.window)}, {', '.join(map(str, extents))}>"
        sizes = (self.rows, self.inner, self.band_columns, self.bands, self.b_by_rows, self.boxes, self.panel, cluster)
        return f"Product<{rows_of(self.a, self.window)}, {', '.join(map(c_name, sizes))}>"

    def tensor_maps(self, inputs: Sequence[DeviceArray]) -> tuple[Sources, TensorMap]:
        """`inputs` are a prologue's, and lie as `a` does."""
        if inputs:
            left = Sources(*(tensor_map(each, (SIDE, DEPTH)) for each in inputs))
        elif self.frames:
            left = Sources(tensor_map(self.frames.images, self.frames.box))
        else:
            left = Sources(im2col_map(self.a, self.window, SIDE) if self.window else tensor_map(self.a, (SIDE, DEPTH)))
        return left, tensor_map(self.b, (SIDE // 2, DEPTH))


def rows_of(a: DeviceArray, window: Window | None) -> str:
    """The type that loads them."""
    return "Patches<{}, {}, {}>".format(sliding(window), *window.output_size(a.shape[1:3])) if window else "Rows"


def operands_of(kernel: Kernel[..., Any], given: Mapping[str, Any], bands: int) -> Operands | None:
    """Of a call of a kernel that `is_gemm`. None if TMA cannot load them."""
    found = _of_gemm(**given) if kernel is arrays.gemm else _of_convolution(kernel, given)
    if not found or (found.frames and bands > 1) or found.columns % (8 * bands):
        return None
    fits = fits_tma(found.a) and fits_tma(found.b) and found.a.size and found.rows < 1 << 30
    return found._replace(bands=bands) if fits else None


def _of_gemm(a: DeviceArray, b: DeviceArray, bias: DeviceArray | None = None, scale: float = 1) -> Operands | None:
    if scale != 1 or math.prod(a.shape[:-2]) != 1:
        return None
    a, b = a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:])
    by_rows = b.element_strides[1] == 1
    return Operands(a, b if by_rows else b.T, by_rows, b.shape[1], bias)


def _of_convolution(kernel: Kernel[..., Any], given: Mapping[str, Any]) -> Operands | None:
    """The images' gradient is a convolution of the result's, whose taps take the filters' in reverse."""
    form, filters, is_forward = given["form"], given["filters"], kernel is conv.convolve
    images, window = (given["images"], form.window) if is_forward else (given["g"], form.window.mirrored())
    if form.groups > 1 or not window or not arrays.is_contiguous(filters):
        return None
    columns = filters.shape[0 if is_forward else 3]
    frames = frames_of(images, columns, window) if is_forward and arrays.is_contiguous(images) else None
    found = Operands(images, filters.reshape((len(filters), -1)), not is_forward, columns, window=window, frames=frames)
    return found if frames or fits_im2col(images, window) else None


def fits_tma(array: DeviceArray) -> bool:
    *across, along = array.element_strides
    in_runs = along == 1 and all(stride > 0 and stride % 8 == 0 for stride in across)
    return array.dtype in dtypes.HALVES and in_runs and array.pointer % 16 == 0
