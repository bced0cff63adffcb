"""Attention with a whole head in one block's shared memory: see `kernels/short_attention.cu`."""

import ctypes

import numpy as np

from fastnn.core import arrays
from fastnn.core.arrays import Destination, Formula
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.heads import Heads, MaskView, as_heads, as_mask_view, unexpanded
from fastnn.cuda.launch import aligned, blocks_for, c_name, launch
from fastnn.cuda.ops.dropout import in_kernel
from fastnn.cuda.tensor_map import is_hopper
from fastnn.ops.explicit_attention import Attended, Gradients, Scoring

_LONGEST_WITH_BIAS = 80  # whose gradient must fit in registers
_LONGEST_WITH_MASK = 128  # from here on, flash attention gains by skipping what is masked
_LONGEST_ON_HOPPER = {16: 128, 32: 128, 48: 96, 64: 96}  # by width: from there on, flash attention's WGMMA wins
_AS_BIAS = Formula(lambda seen: np.where(seen, 0.0, -np.inf))


class BackwardArrays(ctypes.Structure):
    _fields_ = (("each", Heads * 8),)


def _mask_rows(q: DeviceArray, scoring: Scoring[DeviceArray]) -> int:
    return 0 if scoring.mask is None else q.shape[2] if unexpanded(scoring.mask).shape[2] > 1 else 1


def _shared_bytes(q: DeviceArray, scoring: Scoring[DeviceArray], backward: bool) -> int:
    """The size of `Shared` in the kernels."""
    length, down, rows = q.shape[2], blocks_for(q.shape[2], 16), _mask_rows(q, scoring)
    matrix, columns = 16 * down * (q.shape[3] + 8) * 2, 16 * down if rows else 0
    bias = (rows * (length if length % 16 else length + 8) + 31) // 8 * 16
    tiles = down * (down + 1) // 2 if scoring.causal else down * down
    return bias + (4 * matrix + 512 * tiles + 128 * down + 4 * columns + 16 if backward else 3 * matrix)


def fits(q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray]) -> bool:
    return (
        q.shape == k.shape == v.shape
        and q.shape[3] in (16, 32, 48, 64)
        and (q.shape[2] <= _LONGEST_ON_HOPPER[q.shape[3]] or not is_hopper(q))
        and scoring.window is None
        and scoring.documents is None
        and (scoring.mask is None or q.shape[2] <= (_LONGEST_WITH_BIAS if scoring.has_bias else _LONGEST_WITH_MASK))
        and _shared_bytes(q, scoring, True) <= q.backend.runtime.generation.shared_bytes
    )


def _launch(
    name: str,
    flags: list[object],
    blocks: int,
    operands: list[DeviceArray],
    scoring: Scoring[DeviceArray],
    *arguments: object,
) -> None:
    q, mask = operands[0], scoring.mask
    length, width = q.shape[2:]
    warps = min(blocks_for(length, 16), 8)
    head = [length, width, warps, scoring.causal, _mask_rows(q, scoring)]
    launch(
        f"short_attention.{name}",
        [q.dtype, f"Head<{', '.join(map(c_name, head))}>", scoring.dropout is not None, *flags],
        blocks,
        (32, warps),
        *arguments,
        touched=operands if mask is None else [*operands, mask],
        shared_bytes=_shared_bytes(q, scoring, name.endswith("backward")),
    )


def _with_dense_bias(scoring: Scoring[DeviceArray], q: DeviceArray) -> Scoring[DeviceArray]:
    if scoring.mask is None:
        return scoring
    mask = unexpanded(scoring.mask)
    mask = mask.broadcast_to((*mask.shape[:3], q.shape[2]))
    bias = mask if scoring.has_bias else arrays.pointwise(_AS_BIAS, mask, out=arrays.empty(q, mask.shape))
    return scoring._replace(mask=aligned(bias))


def _view(scoring: Scoring[DeviceArray]) -> MaskView:
    return MaskView() if scoring.mask is None else as_mask_view(scoring.mask)


def forward(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray], out: Attended[DeviceArray]
) -> None:
    operands, (samples, heads) = [q, k, v, out.result], q.shape[:2]
    scoring = _with_dense_bias(scoring, q)
    settings = (_view(scoring), out.logsumexp, in_kernel(scoring.dropout), heads, scoring.scale)
    _launch("attend", [], samples * heads, operands, scoring, *map(as_heads, operands), *settings)


def backward(
    g: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    scoring: Scoring[DeviceArray],
    kept: Attended[DeviceArray],
    out: Gradients[DeviceArray],
) -> None:
    runtime, (samples, heads, length, width) = g.backend.runtime, q.shape
    scoring = _with_dense_bias(scoring, q)
    most = 4 if length <= 64 and width <= 32 else 3 - (out.mask is not None)  # for the registers
    resident = runtime.multiprocessors * min(runtime.shared_bytes // _shared_bytes(g, scoring, True), most)
    rows, parts = samples, None  # of blocks
    if out.mask is not None:
        if out.mask.shape[0] == 1:
            rows = min(samples, max(resident // heads, 1))
            resident = rows * heads
        shape = (rows, heads, length, length)
        parts = (
            out.mask if out.mask.shape == shape and arrays.is_contiguous(out.mask) else arrays.empty(out.mask, shape)
        )
    operands = [q, k, v, kept.result, g, *out[:3]]
    arguments = (BackwardArrays(tuple(map(as_heads, operands))), _view(scoring), kept.logsumexp, parts)
    settings = (in_kernel(scoring.dropout), heads, samples * heads, scoring.scale, resident)
    flags = [parts is not None, (q if parts is None else parts).dtype]
    _launch("attend_backward", flags, rows * heads, operands, scoring, *arguments, *settings)
    if parts is not out.mask:
        assert parts is not None and out.mask is not None
        arrays.sum_to_shape(parts, out.mask.shape, Destination(out.mask))
