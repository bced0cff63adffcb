"""Which of attention's forms a call takes."""

from collections.abc import Callable
from typing import NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.core.backend import memory_order
from fastnn.core.modes import modes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.dnn import AttentionDescriptor, Layout
from fastnn.cuda.heads import has_vector_rows, with_vector_rows
from fastnn.cuda.ops import flash_attention, short_attention
from fastnn.ops import attention, explicit_attention
from fastnn.ops.attention import heads_inside
from fastnn.ops.explicit_attention import Attended, Gradients, Scoring

_SHORTEST_FUSED = 16  # under this, the scores are smaller than the heads
_MOST_SCORES = 1 << 24  # that the explicit form holds at once


class _Form(NamedTuple):
    forward: Callable[..., None]
    backward: Callable[..., None]


def _layout(array: DeviceArray) -> Layout:
    """An axis of one element may have any stride in a view, but cuDNN checks it."""
    strides, extent = list(array.element_strides), 1
    for axis in reversed(memory_order(array)):
        strides[axis] = strides[axis] if array.shape[axis] > 1 else extent
        extent = max(extent, strides[axis] * array.shape[axis])
    return Layout(array.shape, tuple(strides), array.dtype)


def _in_cudnn(backward: bool, scoring: Scoring[DeviceArray], *operands: DeviceArray) -> None:
    layouts = tuple(map(_layout, operands))
    launchable = AttentionDescriptor(layouts, modes.deterministic and backward, backward, scoring.causal, scoring.scale)
    operands[0].backend.execute(launchable, [each.pointer for each in operands], operands)


def _cudnn_forward(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray], out: Attended[DeviceArray]
) -> None:
    _in_cudnn(False, scoring, q, k, v, out.result, out.logsumexp[0, ..., None])


def _cudnn_backward(
    g: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    scoring: Scoring[DeviceArray],
    kept: Attended[DeviceArray],
    out: Gradients[DeviceArray],
) -> None:
    if _layout(g) != _layout(kept.result):
        g = arrays.assign(heads_inside(g, g.shape), g)
    _in_cudnn(True, scoring, q, k, v, kept.result, g, kept.logsumexp[0, ..., None], *out[:3])


_SHORT = _Form(short_attention.forward, short_attention.backward)
_FLASH = _Form(flash_attention.forward, flash_attention.backward)
_CUDNN = _Form(_cudnn_forward, _cudnn_backward)


def _fused_form(q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray]) -> _Form | None:
    capability = q.backend.runtime.generation.capability
    fusable = (
        q.dtype in dtypes.HALVES
        and capability >= 80
        and not scoring.explicit
        and q.shape[3] % 8 == v.shape[3] % 8 == 0
        and min(q.size, v.size, scoring.scale) > 0
        and max(q.shape[2], k.shape[2]) >= _SHORTEST_FUSED
    )
    if not fusable:
        return None
    if short_attention.fits(q, k, v, scoring):
        return _SHORT
    suits_cudnn = (
        scoring.is_plain
        and scoring.dropout is None  # it would draw other masks than every other form
        and q.shape[3] == v.shape[3] <= 128
        and min(q.shape[2], k.shape[2]) >= _SHORTEST_FUSED
        and (q.shape[2] == k.shape[2] or not scoring.causal)
    )
    # On Hopper ours is faster. On Blackwell, cuDNN's deterministic backward pass depends on the card and the release.
    if suits_cudnn and capability < 90:
        return _CUDNN
    return _FLASH if flash_attention.fits(q, v, scoring) else None


@attention.attend.cuda
def attend(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray], out: Attended[DeviceArray]
) -> None:
    if form := _fused_form(q, k, v, scoring):
        form.forward(*map(with_vector_rows, (q, k, v)), scoring, out)
    else:
        explicit_attention.forward(q, k, v, scoring, out, _MOST_SCORES)


@attention.attend_backward.cuda
def attend_backward(
    g: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    scoring: Scoring[DeviceArray],
    kept: Attended[DeviceArray],
    out: Gradients[DeviceArray],
) -> None:
    if not (form := _fused_form(q, k, v, scoring)):
        explicit_attention.backward(g, q, k, v, scoring, out, _MOST_SCORES)
        return
    written = [each if has_vector_rows(each) else heads_inside(g, each.shape) for each in out[:3]]
    form.backward(*map(with_vector_rows, (g, q, k, v)), scoring, kept, Gradients(*written, out.mask))  # type: ignore[call-arg]
    for wanted, found in zip(out[:3], written, strict=True):
        if found is not wanted:
            arrays.assign(wanted, found)
