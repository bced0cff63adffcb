import ctypes
import math
from typing import Any

from fastnn.core import arrays, dtypes
from fastnn.core.backend import memory_order
from fastnn.core.modes import modes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.dnn import AttentionProblem, Layout
from fastnn.cuda.launch import blocks_for, is_aligned, launch
from fastnn.cuda.ops.dropout import in_kernel
from fastnn.cuda.tensor_map import SPARE_BYTES, is_hopper, tensor_map
from fastnn.ops import attention
from fastnn.ops.attention import Attended, Gradients, Scoring, heads_inside

_SHORTEST_FUSED = 16  # under this, the scores are tiny and a plan is not worth the second it takes to build
_MOST_SCORES = 1 << 27  # that the explicit form holds at once, unless one sample has more
_LONG_TILE = 64  # positions
_LONG_BYTES = 9 * _LONG_TILE * 128 + SPARE_BYTES  # `Layout` in `kernels/long_attention.cu`
_MOST_BLOCKS = 65535  # along a grid's second or third axis


def _layout(array: DeviceArray) -> Layout:
    """An axis of one element may have any stride in a view, but cuDNN checks it."""
    strides, extent = list(array.element_strides), 1
    for axis in reversed(memory_order(array)):
        strides[axis] = strides[axis] if array.shape[axis] > 1 else extent
        extent = max(extent, strides[axis] * array.shape[axis])
    return Layout(array.shape, tuple(strides), array.dtype)


def _readable(array: DeviceArray) -> DeviceArray:
    """With unit stride along a head's width, and every row on a 16-byte boundary."""
    *outer, inner = _layout(array).strides
    fits = inner == 1 and is_aligned(array) and all(stride > 0 and stride % 8 == 0 for stride in outer)
    return array if fits else arrays.assign(heads_inside(array, array.shape), array)


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((f"{axis}_stride", ctypes.c_int64) for axis in ("batch", "head", "row")))


def _short_bytes(q: DeviceArray, scoring: Scoring, backward: bool = True) -> int:
    """The size of `Shared` in `kernels/attention.cu`."""
    down = blocks_for(q.shape[2], 16)
    matrix = 16 * down * (q.shape[3] + 8) * 2
    tiles = down * (down + 1) // 2 if scoring.causal else down * down
    return 4 * matrix + 512 * tiles + 128 * down if backward else 3 * matrix


def _launch_short(kernel: str, operands: list[DeviceArray], logsumexp: Any, scoring: Scoring, *more: int) -> None:
    q = operands[0]
    batch, heads, length, width = q.shape
    warps = min(blocks_for(length, 16), 8)
    template = [q.dtype, f"Head<{length}, {width}, {warps}, {int(scoring.causal)}>", scoring.dropout is not None]
    views = [Heads(each.pointer, *each.element_strides[:3]) for each in operands]
    arguments = (*views, logsumexp, in_kernel(scoring.dropout), heads, scoring.scale, *more)
    shared = _short_bytes(q, scoring, kernel.endswith("backward"))
    launch(kernel, template, batch * heads, (32, warps), *arguments, touched=operands, shared_bytes=shared)


def _in_cudnn(backward: bool, scoring: Scoring, *operands: DeviceArray) -> None:
    settings = (scoring.causal, scoring.scale, scoring.dropout.p if scoring.dropout else 0.0)
    problem = AttentionProblem(tuple(map(_layout, operands)), modes.deterministic and backward, backward, *settings)
    operands[0].backend.execute(problem, [each.pointer for each in operands], operands)


def _seed(q: DeviceArray, scoring: Scoring) -> list[DeviceArray]:
    if not scoring.dropout:
        return []
    noise, words = scoring.dropout.noise, arrays.empty(q, (4, 1, 1, 1), dtypes.int64)
    launch("clock.attention_seed", [], 1, 1, noise.key, words, noise.site, noise.first)
    return [words[:1], words[2:3]]


def _long_backward(g: Any, q: Any, k: Any, v: Any, scoring: Scoring, kept: Attended, out: Gradients) -> None:
    (batch, heads, length, width), tiles = q.shape, blocks_for(q.shape[2], _LONG_TILE)
    notes = arrays.empty(kept.logsumexp, (batch, heads, tiles, 2, _LONG_TILE))
    product_flops = 2 * q.size * length // (2 if scoring.causal else 1)
    for keys, operands in [(False, (q, g, k, v, out.q, kept.result)), (True, (k, v, q, g, out.k, out.v))]:
        launch(
            "long_attention.attend_long_backward",
            [q.dtype, scoring.causal, keys],
            (tiles, operands[0].shape[1], batch),
            128,
            *(tensor_map(each, (1, 1, _LONG_TILE, width)) for each in operands),
            *(kept.logsumexp, notes, length, heads // k.shape[1], scoring.scale),
            touched=operands,
            shared_bytes=_LONG_BYTES,
            flops=(3 if keys else 2) * product_flops,  # the two products that both passes compute count once
        )


def _route(q: Any, k: Any, v: Any, scoring: Scoring) -> str:
    fusable = (
        q.dtype in dtypes.HALVES
        and not scoring.explicit
        and q.backend.runtime.capability >= 80
        and scoring.mask is scoring.documents is scoring.window is None
        and q.shape[3] == v.shape[3] <= 128
        and q.shape[3] % 8 == 0
        and math.prod(q.shape) > 0
        and min(q.shape[2], k.shape[2]) >= _SHORTEST_FUSED
        and (q.shape[2] == k.shape[2] or not scoring.causal)
        and (scoring.dropout is None or scoring.dropout.p < 1)
    )
    if not fusable:
        return "explicit"
    tiled = q.shape == k.shape and q.shape[3] % 16 == 0 and q.shape[3] <= 64 and scoring.scale > 0
    if tiled and _short_bytes(q, scoring) <= q.backend.runtime.shared_bytes:
        return "short"
    streamed = is_hopper(q) and q.shape[2:] == k.shape[2:] and q.shape[3] == 64 and max(q.shape[:2]) <= _MOST_BLOCKS
    if streamed and scoring.dropout is None and scoring.scale > 0:
        return "long"
    return "explicit" if scoring.dropout and q.backend.runtime.capability // 10 == 10 else "cudnn"


@attention.attend.cuda
def attend(q: Any, k: Any, v: Any, scoring: Scoring, out: Attended) -> None:
    if (route := _route(q, k, v, scoring)) == "explicit":
        return attention.attend_explicitly(q, k, v, scoring, out, _MOST_SCORES)
    q, k, v = map(_readable, (q, k, v))
    if route == "short":
        return _launch_short("attention.attend", [q, k, v, out.result], out.logsumexp, scoring)
    return _in_cudnn(False, scoring, q, k, v, *_seed(q, scoring), out.result, out.logsumexp[0, ..., None])


@attention.attend_backward.cuda
def attend_backward(g: Any, q: Any, k: Any, v: Any, scoring: Scoring, kept: Attended, out: Gradients) -> None:
    if (route := _route(q, k, v, scoring)) == "explicit":
        return attention.attend_explicitly_backward(g, q, k, v, scoring, out, _MOST_SCORES)
    g, q, k, v = map(_readable, (g, q, k, v))
    if route == "short":
        runtime = g.backend.runtime
        resident = runtime.multiprocessors * min(runtime.shared_bytes // _short_bytes(g, scoring), 3)
        operands = [q, k, v, kept.result, g, *out[:3]]
        return _launch_short("attention.attend_backward", operands, kept.logsumexp, scoring, resident)
    if route == "long":
        return _long_backward(g, q, k, v, scoring, kept, out)
    if _layout(g) != _layout(kept.result):
        g = arrays.assign(heads_inside(g, g.shape), g)
    return _in_cudnn(True, scoring, q, k, v, kept.result, g, kept.logsumexp[0, ..., None], *_seed(q, scoring), *out[:3])
