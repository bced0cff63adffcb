"""Attention with a whole head in one block's shared memory: see `kernels/attention.cu`."""

from fastnn.cuda.array import DeviceArray
from fastnn.cuda.heads import as_heads
from fastnn.cuda.launch import blocks_for, launch
from fastnn.cuda.ops.dropout import in_kernel
from fastnn.ops.attention import Attended, Gradients, Scoring


def _shared_bytes(q: DeviceArray, scoring: Scoring, backward: bool) -> int:
    """The size of `Shared` in the kernels."""
    down = blocks_for(q.shape[2], 16)
    matrix = 16 * down * (q.shape[3] + 8) * 2
    tiles = down * (down + 1) // 2 if scoring.causal else down * down
    return 4 * matrix + 512 * tiles + 128 * down if backward else 3 * matrix


def fits(q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring) -> bool:
    return (
        scoring.is_plain
        and q.shape == k.shape == v.shape
        and q.shape[3] in (16, 32, 48, 64)
        and _shared_bytes(q, scoring, True) <= q.backend.runtime.generation.shared_bytes
    )


def _launch(name: str, operands: list[DeviceArray], logsumexp: DeviceArray, scoring: Scoring, *more: int) -> None:
    q = operands[0]
    batch, heads, length, width = q.shape
    warps = min(blocks_for(length, 16), 8)
    template = [q.dtype, f"Head<{length}, {width}, {warps}, {int(scoring.causal)}>", scoring.dropout is not None]
    arguments = (*map(as_heads, operands), logsumexp, in_kernel(scoring.dropout), heads, scoring.scale, *more)
    shared = _shared_bytes(q, scoring, name.endswith("backward"))
    launch(f"attention.{name}", template, batch * heads, (32, warps), *arguments, touched=operands, shared_bytes=shared)


def forward(q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring, out: Attended) -> None:
    _launch("attend", [q, k, v, out.result], out.logsumexp, scoring)


def backward(
    g: DeviceArray, q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring, kept: Attended, out: Gradients
) -> None:
    runtime = g.backend.runtime
    resident = runtime.multiprocessors * min(runtime.shared_bytes // _shared_bytes(g, scoring, True), 3)
    _launch("attend_backward", [q, k, v, kept.result, g, *out[:3]], kept.logsumexp, scoring, resident)
