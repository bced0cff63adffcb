"""Recurrent layers: one persistent kernel where the weight fits on the chip, and else a GEMM and a kernel a step."""

import ctypes
import functools
from typing import NamedTuple, cast

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination, gemm
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import blocks_for, c_name, launch, launch_flat
from fastnn.ops import recurrent
from fastnn.ops.recurrent import Gradients, Recurrence, Recurrent, Rnn, States, Trace

_WARPS, _THREADS = 8, 256
_POINTERS = "given bias g active hidden cell kept grad_own grad_given grad_hidden grad_cell"


class Sequence(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int32) for name in ("steps", "batch", "width")),
    )


class _Split(NamedTuple):
    """How blocks and warps divide a step's GEMM: `Split` in `kernels/recurrent.cu`."""

    outputs: int
    inputs: int
    units: int
    slices: int
    samples: int
    row_warps: int

    @property
    def terms(self) -> int:
        return self.inputs * self.slices * self.units

    @property
    def down(self) -> int:
        return blocks_for(self.outputs * self.units, 16 * self.row_warps)

    @property
    def chunks(self) -> int:
        return blocks_for(self.terms, 32 * _WARPS // self.row_warps)

    @property
    def tiles(self) -> int:
        return 2 * self.down * self.chunks

    @property
    def owned(self) -> int:
        return blocks_for(self.units * self.samples, _THREADS)

    @property
    def held(self) -> int:
        """Tiles take 4 of a thread's 255 registers, after its sums, its units and the values that it polls."""
        return min(self.tiles, (180 - self.down * self.samples // 2 - 30 * self.owned) // 4)

    @property
    def sums_bytes(self) -> int:
        return 4 * _WARPS // self.row_warps * self.samples * (16 * self.down * self.row_warps + 4)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.sums_bytes + (self.tiles - self.held + 1) * 16 * _THREADS

    @property
    def cycles(self) -> float:
        """Roughly what a step takes: round trips to the L2 cache, its bytes, shared memory's, the mma, the cells."""
        loads = self.chunks * self.samples // 8
        polling = 700 * (1 + blocks_for(loads, 8)) + 60 * loads
        shared = self.sums_bytes / 64 + 32 * (self.tiles - self.held)
        return polling + shared + 1.6 * self.tiles * self.samples + 200 * self.owned


@functools.cache
def _splits(outputs: int, inputs: int, batch: int, width: int, most_blocks: int, shared_bytes: int) -> list[_Split]:
    """All that fit the card, fastest first."""
    every = (
        _Split(outputs, inputs, units, blocks_for(width, units), samples, row_warps)
        for units in (8, 16, 24, 32, 48, 64, 96, 128)
        for samples in (8, 16, 32, 64)
        for row_warps in (1, 2, 4, 8)
    )
    fitting = [
        each
        for each in every
        if each.slices * blocks_for(batch, each.samples) <= most_blocks
        and each.held > 0
        and each.shared_bytes <= shared_bytes
    ]
    return sorted(fitting, key=lambda each: (each.cycles, each.slices))


def _persistent_split(trace: Trace[DeviceArray], gates: int, backward: bool) -> _Split | None:
    runtime, (_, batch, width) = trace.hidden.backend.runtime, trace.hidden.shape
    if trace.hidden.dtype not in dtypes.HALVES or runtime.generation.capability < 80:
        return None
    sides = (1, gates) if backward else (gates, 1)
    most_blocks = runtime.multiprocessors if runtime.launches_cooperatively else 1
    splits = _splits(*sides, batch, width, most_blocks, runtime.generation.shared_bytes)
    # Two launches, and cuBLASLt's time for the weight's bytes and the FLOPs, which unaligned rows triple.
    gemm_cycles = gates * width * width * (0.1 + batch / 1500) / runtime.multiprocessors
    stepwise_cycles = 8000 + gemm_cycles * (3 if width % 8 else 1)
    return splits[0] if splits and splits[0].cycles < stepwise_cycles else None


class _Pass:
    def __init__(
        self, recurrence: Recurrence[DeviceArray], trace: Trace[DeviceArray], **others: DeviceArray | None
    ) -> None:
        given = {"bias": recurrence.bias, "active": recurrence.active, **trace._asdict(), **others}
        dense = {name: arrays.contiguous(array) for name, array in given.items() if array is not None}
        self.op, self.weight, self.touched = recurrence.op, recurrence.weight, list(dense.values())
        steps, batch, _, width = trace.kept.shape
        pointers = {name: array.pointer for name, array in dense.items()}
        self.sequence = Sequence(**pointers, steps=steps, batch=batch, width=width)
        self.template = [self.weight.dtype, _cell_type(self.op, self.weight.dtype)]

    def step(self, name: str, through_weight: DeviceArray, step: int) -> None:
        units, touched = self.sequence.batch * self.sequence.width, [each[:1] for each in self.touched]
        launch_flat(
            f"recurrent_step.{name}", self.template, units, self.sequence, through_weight, step, touched=touched
        )

    def persist(self, split: _Split, backward: bool) -> None:
        sequence, weight = self.sequence, arrays.contiguous(self.weight)
        shape = f"Split<{', '.join(map(str, (*split, split.held)))}>"
        grid = (split.slices, blocks_for(sequence.batch, split.samples))
        packed = arrays.empty(weight, (split.slices, split.tiles, _THREADS, 8))
        packing = (weight, packed, sequence.width)
        launch("recurrent.pack_weight", [weight.dtype, shape, backward], packed.shape[:2], _THREADS, *packing)
        words = (sequence.steps + 1) * grid[1] * arrays.round_up(split.terms, 32) * split.samples // 2
        exchange = arrays.assign(arrays.empty(weight, (words,), dtypes.int32), -1)
        launch(
            "recurrent.scan_backward" if backward else "recurrent.scan_forward",
            [*self.template, shape],
            grid,
            _THREADS,
            *(sequence, packed, exchange),
            touched=self.touched,
            shared_bytes=split.shared_bytes,
            flops=2 * sequence.steps * sequence.batch * weight.size,
            cooperative=split.slices > 1,
        )


def _cell_type(op: Recurrent, dtype: dtypes.DType) -> str:
    arguments = [dtype, op.relu] if isinstance(op, Rnn) else [dtype]
    return f"{type(op).__name__}<{', '.join(map(c_name, arguments))}>"


@recurrent.scan.cuda
def scan(
    given: DeviceArray, recurrence: Recurrence[DeviceArray], start: States[DeviceArray], out: Trace[DeviceArray]
) -> None:
    for states, first in zip(out, start, strict=False):
        if first is not None:
            arrays.assign(cast(DeviceArray, states)[0], first)
    forward = _Pass(recurrence, out, given=given)
    if split := _persistent_split(out, recurrence.op.gates, backward=False):
        forward.persist(split, backward=False)
        return
    own = arrays.empty(given, given.shape[1:])
    for step in range(len(given)):
        gemm(out.hidden[step], recurrence.weight.T, out=Destination(own))
        forward.step("advance_cells", own, step)


@recurrent.scan_backward.cuda
def scan_backward(
    g: DeviceArray,
    g_cell: DeviceArray | None,
    recurrence: Recurrence[DeviceArray],
    trace: Trace[DeviceArray],
    out: Gradients[DeviceArray],
) -> None:
    arrays.assign(out.hidden, 0)
    if out.cell is not None:
        arrays.assign(out.cell, 0 if g_cell is None else g_cell)
    backward = _Pass(recurrence, trace, g=g, **{f"grad_{name}": array for name, array in out._asdict().items()})
    if split := _persistent_split(trace, recurrence.op.gates, backward=True):
        backward.persist(split, backward=True)
        return
    through_weight = arrays.zeros(g, g.shape[1:])
    for step in reversed(range(len(g))):
        backward.step("retreat_cells", through_weight, step)
        gemm(out.own[step], recurrence.weight, out=Destination(through_weight))
    arrays.store(Destination(out.hidden, add=True), through_weight)
