"""The filters' gradient in our own main loop, on Hopper, with K split among the blocks: `kernels/split_gemm.cu`."""

import math
from typing import NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Shape
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import C_TYPES, blocks_for, launch
from fastnn.cuda.ops import gemm_costs
from fastnn.cuda.ops.frames import CHANNELS, Frames, frames_for_gradient
from fastnn.cuda.ops.gemm_operands import DEPTH, SIDE, Ring, Sources, fits_tma, rows_of
from fastnn.cuda.ops.window import sliding
from fastnn.cuda.tensor_map import fits_im2col, im2col_map, is_hopper, tensor_map
from fastnn.ops.window import Window

_OVERHEAD_STEPS = 6  # what starting a job and storing its part cost
_MOST_WAVES = 3


class Split(NamedTuple):
    tiles: int
    parts: int
    steps: int  # of each part
    length: float  # of the whole, in steps of SIDE × SIDE × DEPTH
    cluster: int = 1
    frames: Frames | None = None  # in place of the patches


def _shortest(g: DeviceArray, tiles: int, steps: int, step_length: float) -> Split:
    def into(wanted: int) -> Split:
        each = blocks_for(steps, max(1, wanted))
        waves = blocks_for((parts := blocks_for(steps, each)) * tiles, multiprocessors)
        return Split(tiles, parts, each, waves * (each * step_length + _OVERHEAD_STEPS))

    multiprocessors = g.backend.runtime.multiprocessors
    return min((into(n * multiprocessors // tiles) for n in range(1, _MOST_WAVES + 1)), key=lambda each: each.length)


def _on_patches(g: DeviceArray, images: DeviceArray, window: Window) -> Split:
    down = blocks_for(window.taps * blocks_for(images.shape[3], 64), 2)
    cluster = 2 if g.backend.runtime.launches_cooperatively and (down % 2 == 0 or down > 8) else 1
    tiles = arrays.round_up(down, cluster) * blocks_for(g.shape[3], SIDE)
    return _shortest(g, tiles, blocks_for(math.prod(g.shape[:3]), DEPTH), 1)._replace(cluster=cluster)


def _on_frames(g: DeviceArray, frames: Frames) -> Split:
    tiles = frames.images.shape[3] // CHANNELS * blocks_for(g.shape[3], CHANNELS)
    step_length = frames.window.taps * math.prod(frames.tile) * CHANNELS / (SIDE * SIDE * DEPTH)
    return _shortest(g, tiles, math.prod(frames.tile_counts), step_length)._replace(frames=frames)


def _fastest(splits: list[Split], g: DeviceArray, channels: int, taps: int) -> Split | None:
    """None if cuDNN is."""
    filters, sums = g.shape[3], g.shape[3] * taps * channels
    if filters <= 64 or channels % DEPTH or (filters <= SIDE and taps > 1):
        # Most of a tile would be zeros, or loading the patches is what would take the time.
        splits = [each for each in splits if each.frames]
    if not splits:
        return None
    times = [gemm_costs.split_time(each.length, each.parts * sums) for each in splits]
    is_faster = min(times) < gemm_costs.cudnn_gradient_time(math.prod(g.shape[:3]), taps * channels, filters)
    return splits[times.index(min(times))] if is_faster or taps == 1 else None


def split_for(g: DeviceArray, images: DeviceArray, window: Window) -> Split | None:
    """Both are contiguous."""
    if not (is_hopper(g) and g.size and fits_tma(arrays.as_matrix(g)) and fits_tma(images)):
        return None
    splits = [_on_patches(g, images, window)] if fits_im2col(images, window) else []
    splits += [_on_frames(g, frames)] if (frames := frames_for_gradient(images, window)) else []
    return _fastest(splits, g, images.shape[3], window.taps)


def filter_gradient(g: DeviceArray, images: DeviceArray, window: Window, shape: Shape, split: Split) -> DeviceArray:
    """Terms in float32 that add up to it."""
    parts, multiprocessors = arrays.empty(g, (split.parts, *shape), dtypes.float32), g.backend.runtime.multiprocessors
    if frames := split.frames:
        ring = Ring(frames.window.size[0], frames.room + 2 * math.prod(frames.tile))
        sizes = (frames.lines, *frames.tile_counts[1:], frames.images.shape[3], g.shape[3], split.parts, split.steps)
        job = f"SplitFrames<{sliding(frames.window)}, {', '.join(map(str, sizes))}>"
        maps = tensor_map(frames.images, frames.box), tensor_map(g, frames.tile)
    else:
        ring = Ring(1, 2 * 2 * SIDE * DEPTH)
        sizes = (images.shape[3], g.shape[3], split.parts, split.steps, split.cluster)
        job = f"SplitProduct<{rows_of(images, window)}, {', '.join(map(str, sizes))}>"
        maps = im2col_map(images, window, DEPTH), tensor_map(arrays.as_matrix(g), (DEPTH, 64))
    launch(
        "split_gemm.split_gemm",
        [f"MainLoop<{C_TYPES[g.dtype]}, {job}, {ring.template}>"],
        min(split.parts * split.tiles, multiprocessors // split.cluster * split.cluster),
        ring.threads,
        *(Sources(maps[0]), maps[1], parts),
        touched=[g, images],
        shared_bytes=ring.shared_bytes,
        flops=2 * g.size * math.prod(shape[1:]),
    )
    return parts
