"""A weight's gradient in our own main loop, for Hopper cards, with K split among the blocks: `kernels/gemm.cu`."""

from typing import NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import C_TYPES, blocks_for, launch
from fastnn.cuda.ops.gemm_operands import DEPTH, SIDE, Ring, fits_tma, rows_of
from fastnn.cuda.tensor_map import fits_im2col, im2col_map, is_hopper, tensor_map
from fastnn.ops.window import Window

_OVERHEAD_STEPS = 12  # what starting a job and storing its part cost
_MOST_WAVES = 3


class _Split(NamedTuple):
    boxes: int
    cluster: int
    tiles: int
    parts: int
    steps: int  # of each part


def _split(g: DeviceArray, x: DeviceArray, window: Window | None) -> _Split:
    runtime, boxes = g.backend.runtime, 1 + (g.shape[1] > 64)
    down = blocks_for((window.taps if window else 1) * blocks_for(x.shape[-1], 64), 2)
    cluster = 2 if runtime.launches_cooperatively and boxes == 2 and (down % 2 == 0 or down > 8) else 1
    tiles, steps = arrays.round_up(down, cluster) * blocks_for(g.shape[1], 64 * boxes), blocks_for(len(g), DEPTH)
    parts = min(
        (max(1, waves * runtime.multiprocessors // tiles) for waves in range(1, _MOST_WAVES + 1)),
        key=lambda n: blocks_for(n * tiles, runtime.multiprocessors) * (blocks_for(steps, n) + _OVERHEAD_STEPS),
    )
    each = blocks_for(steps, parts)
    return _Split(boxes, cluster, tiles, blocks_for(steps, each), each)


def _pays(g: DeviceArray, x: DeviceArray, window: Window | None) -> bool:
    return False


def takes(g: DeviceArray, x: DeviceArray, window: Window | None = None) -> bool:
    """`g` is a matrix. So is `x` or, with a window, it is images whose patches are the rows."""
    fits = is_hopper(g) and g.size and x.size and fits_tma(g) and fits_tma(x) and (not window or fits_im2col(x, window))
    return bool(fits) and _pays(g, x, window)


def parts_of_gradient(g: DeviceArray, x: DeviceArray, window: Window | None = None) -> DeviceArray:
    """Terms in float32 that add up to `g.T @ x`."""
    split, columns, inner, taps = _split(g, x, window), g.shape[1], x.shape[-1], window.taps if window else 1
    parts, ring = arrays.empty(g, (split.parts, columns, taps * inner), dtypes.float32), Ring(split.boxes, 1, tiles=0)
    job = f"SplitProduct<{rows_of(x, window)}, {inner}, {columns}, {split.parts}, {split.steps}, {split.cluster}>"
    box = (DEPTH, SIDE // 2)
    launch(
        "gemm.split_gemm",
        [f"MainLoop<{C_TYPES[g.dtype]}, {job}, {ring.template}>"],
        min(split.parts * split.tiles, g.backend.runtime.multiprocessors // split.cluster * split.cluster),
        ring.threads,
        *(im2col_map(x, window, DEPTH) if window else tensor_map(x, box), tensor_map(g, box), parts),
        touched=[g, x],
        shared_bytes=ring.shared_bytes,
        flops=2 * g.size * taps * inner,
    )
    return parts
