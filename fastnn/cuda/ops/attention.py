import ctypes
import math
from dataclasses import dataclass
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
from fastnn.ops.attention import Attention, ExplicitForm, heads_inside

_SHORTEST_FUSED = 16  # under this, the scores are tiny and a plan is not worth the second it takes to build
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


@dataclass(frozen=True)
class ShortForm(ExplicitForm):
    """Our own kernels, for a sequence whose whole head fits in one block's shared memory."""

    def shared_bytes(self, q: DeviceArray, backward: bool = True) -> int:
        """The size of `Shared` in `kernels/attention.cu`."""
        down = blocks_for(q.shape[2], 16)
        matrix = 16 * down * (q.shape[3] + 8) * 2
        tiles = down * (down + 1) // 2 if self.op.causal else down * down
        return 4 * matrix + 512 * tiles + 128 * down if backward else 3 * matrix

    def _launch(self, kernel: str, operands: list[DeviceArray], logsumexp: DeviceArray, mask: Any, *more: int) -> None:
        q = operands[0]
        batch, heads, length, width = q.shape
        warps = min(blocks_for(length, 16), 8)
        template = [q.dtype, f"Head<{length}, {width}, {warps}, {int(self.op.causal)}>", mask is not None]
        views = [Heads(each.pointer, *each.element_strides[:3]) for each in operands]
        arguments = (*views, logsumexp, in_kernel(mask), heads, self.op.scale_for(q), *more)  # type: ignore[arg-type]
        shared = self.shared_bytes(q, kernel.endswith("backward"))
        launch(kernel, template, batch * heads, (32, warps), *arguments, touched=operands, shared_bytes=shared)

    def forward(self, q: Any, k: Any, v: Any, mask: Any) -> tuple[Any, Any]:
        operands = [*map(_readable, (q, k, v)), heads_inside(q, q.shape)]
        logsumexp = arrays.empty(q, q.shape[:3], dtypes.float32)
        dropout = self.op.dropout.mask(q, (*q.shape[:3], q.shape[2])) if self.op.dropout else None
        self._launch("attention.attend", operands, logsumexp, dropout)
        return operands[3], (operands, logsumexp, dropout)

    def backward(self, g: Any, kept: Any, grad_q: Any, grad_k: Any, grad_v: Any) -> None:
        operands, logsumexp, dropout = kept
        runtime = g.backend.runtime
        resident = runtime.multiprocessors * min(runtime.shared_bytes // self.shared_bytes(g), 3)
        operands = [*operands, _readable(g), grad_q, grad_k, grad_v]
        self._launch("attention.attend_backward", operands, logsumexp, dropout, resident)


@dataclass(frozen=True)
class FusedForm(ExplicitForm):
    """cuDNN's flash attention: the scores stay in registers, and the backward pass computes them again."""

    def _attend(self, backward: bool, *operands: DeviceArray) -> None:
        op, layouts = self.op, tuple(map(_layout, operands))
        settings = (op.causal, op.scale_for(operands[0]), op.dropout.p if op.dropout else 0.0)  # type: ignore[arg-type]
        problem = AttentionProblem(layouts, modes.deterministic and backward, backward, *settings)
        operands[0].backend.execute(problem, [each.pointer for each in operands], operands)

    def _seed(self, q: DeviceArray) -> list[DeviceArray]:
        if not self.op.dropout:
            return []
        noise, words = self.op.dropout.mask(q, q.shape).noise, arrays.empty(q, (4, 1, 1, 1), dtypes.int64)
        launch("clock.attention_seed", [], 1, 1, noise.key, words, noise.site, noise.first)
        return [words[:1], words[2:3]]

    def forward(self, q: Any, k: Any, v: Any, mask: Any) -> tuple[Any, Any]:
        inputs, seed = [_readable(each) for each in (q, k, v)], self._seed(q)
        result, statistics = heads_inside(q, q.shape), arrays.empty(q, (*q.shape[:3], 1), dtypes.float32)
        self._attend(False, *inputs, *seed, result, statistics)
        return result, (inputs, result, statistics, seed)

    def backward(self, g: Any, kept: Any, grad_q: Any, grad_k: Any, grad_v: Any) -> None:
        inputs, result, statistics, seed = kept
        if _layout(g) != _layout(result) or not is_aligned(g):
            g = arrays.assign(heads_inside(g, g.shape), g)
        self._attend(True, *inputs, result, g, statistics, *seed, grad_q, grad_k, grad_v)


@dataclass(frozen=True)
class LongForm(FusedForm):
    """cuDNN's forward pass and our own backward pass, for heads of width 64 on Hopper."""

    def backward(self, g: Any, kept: Any, grad_q: Any, grad_k: Any, grad_v: Any) -> None:
        (q, k, v), result, logsumexp, _ = kept
        g, (batch, heads, length, width), tiles = _readable(g), q.shape, blocks_for(q.shape[2], _LONG_TILE)
        notes = arrays.empty(logsumexp, (batch, heads, tiles, 2, _LONG_TILE))
        product_flops = 2 * q.size * length // (2 if self.op.causal else 1)
        for keys, operands in [(False, (q, g, k, v, grad_q, result)), (True, (k, v, q, g, grad_k, grad_v))]:
            launch(
                "long_attention.attend_long_backward",
                [q.dtype, self.op.causal, keys],
                (tiles, operands[0].shape[1], batch),
                128,
                *(tensor_map(each, (1, 1, _LONG_TILE, width)) for each in operands),
                *(logsumexp, notes, length, heads // k.shape[1], self.op.scale_for(q)),
                touched=operands,
                shared_bytes=_LONG_BYTES,
                flops=(3 if keys else 2) * product_flops,  # the two products that both passes compute count once
            )


@attention.fastest_form.cuda
def fastest_form(q: Any, k: Any, v: Any, mask: Any, op: Attention) -> ExplicitForm:
    fusable = (
        q.dtype in dtypes.HALVES
        and q.backend.runtime.capability >= 80
        and mask is None
        and q.shape[3] == v.shape[3] <= 128
        and q.shape[3] % 8 == 0
        and math.prod(q.shape) > 0
        and min(q.shape[2], k.shape[2]) >= _SHORTEST_FUSED
        and (q.shape[2] == k.shape[2] or not op.causal)
        and (op.dropout is None or op.dropout.p < 1)
    )
    if not fusable:
        return ExplicitForm(op)
    short = ShortForm(op)
    tiled = q.shape == k.shape and q.shape[3] % 16 == 0 and q.shape[3] <= 64 and op.scale_for(q) > 0
    if tiled and short.shared_bytes(q) <= q.backend.runtime.shared_bytes:
        return short
    streamed = is_hopper(q) and q.shape[2:] == k.shape[2:] and q.shape[3] == 64 and max(q.shape[:2]) <= _MOST_BLOCKS
    if streamed and op.dropout is None and op.scale_for(q) > 0:
        return LongForm(op)
    # On Blackwell, cuDNN has no repeatable backward pass with dropout.
    refused = op.dropout and modes.deterministic and q.backend.runtime.capability // 10 == 10
    return ExplicitForm(op) if refused else FusedForm(op)
