"""The filters' gradient in our own main loop, for Hopper cards, with K split among the blocks: `kernels/gemm.cu`."""

from typing import NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import C_TYPES, blocks_for, launch
from fastnn.cuda.ops import gemm_costs
from fastnn.cuda.ops.gemm_operands import DEPTH, SIDE, Ring, Sources, fits_tma, rows_of
from fastnn.cuda.tensor_map import fits_im2col, im2col_map, is_hopper, tensor_map
from fastnn.ops.window import Window

_OVERHEAD_STEPS = 6  # what starting a job and storing its part cost
_MOST_WAVES = 3


class _Split(NamedTuple):
    cluster: int
    tiles: int
    parts: int
    steps: int  # of each part

    def length(self, multiprocessors: int) -> int:
        """In steps."""
        return blocks_for(self.parts * self.tiles, multiprocessors) * (self.steps + _OVERHEAD_STEPS)


def _split(g: DeviceArray, images: DeviceArray, window: Window) -> _Split:
    runtime, down = g.backend.runtime, blocks_for(window.taps * blocks_for(images.shape[3], 64), 2)
    cluster = 2 if runtime.launches_cooperatively and (down % 2 == 0 or down > 8) else 1
    tiles, steps = arrays.round_up(down, cluster) * blocks_for(g.shape[1], SIDE), blocks_for(len(g), DEPTH)
    lengths = [blocks_for(steps, max(1, n * runtime.multiprocessors // tiles)) for n in range(1, _MOST_WAVES + 1)]
    splits = [_Split(cluster, tiles, blocks_for(steps, each), each) for each in lengths]
    return min(splits, key=lambda split: split.length(runtime.multiprocessors))


def _pays(g: DeviceArray, images: DeviceArray, window: Window) -> bool:
    if g.shape[1] <= 64 or images.shape[3] % DEPTH:  # most of a tile would be zeros
        return False
    split, filters = _split(g, images, window), g.shape[1] * window.taps * images.shape[3]
    steps = split.length(g.backend.runtime.multiprocessors)
    is_wide = g.shape[1] > SIDE  # or loading the patches is what takes the time
    is_faster = is_wide and gemm_costs.splitting_pays(steps, split.parts * filters, 2 * len(g) * filters)
    return is_faster or window.taps == 1


def takes(g: DeviceArray, images: DeviceArray, window: Window) -> bool:
    """`g` is a matrix, with a row for each patch."""
    fits = is_hopper(g) and g.size and fits_tma(g) and fits_tma(images) and fits_im2col(images, window)
    return bool(fits) and _pays(g, images, window)


def filter_gradient(g: DeviceArray, images: DeviceArray, window: Window) -> DeviceArray:
    """Terms in float32 that add up to it."""
    split, filters, channels = _split(g, images, window), g.shape[1], images.shape[3]
    parts = arrays.empty(g, (split.parts, filters, *window.size, channels), dtypes.float32)
    ring = Ring(boxes=2, consumers=1, has_tiles=False)
    sizes = ", ".join(map(str, (channels, filters, split.parts, split.steps, split.cluster)))
    launch(
        "gemm.split_gemm",
        [f"MainLoop<{C_TYPES[g.dtype]}, SplitProduct<{rows_of(images, window)}, {sizes}>, {ring.template}>"],
        min(split.parts * split.tiles, g.backend.runtime.multiprocessors // split.cluster * split.cluster),
        ring.threads,
        *(Sources(im2col_map(images, window, DEPTH)), tensor_map(g, (DEPTH, 64)), parts),
        touched=[g, images],
        shared_bytes=ring.shared_bytes,
        flops=2 * g.size * window.taps * channels,
    )
    return parts
