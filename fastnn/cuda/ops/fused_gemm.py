"""Our own GEMM, for Hopper cards, with fused loops as its prologue and epilogue: `kernels/gemm.cu`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fastnn.compiler import gemm_step
from fastnn.compiler.gemm_step import Joined
from fastnn.compiler.graph import Call, Memory, View
from fastnn.compiler.loop import LoopArguments, copying_loop
from fastnn.core import trees
from fastnn.core.backend import Kernel
from fastnn.cuda import gemm_loops
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.gemm_loops import Placement
from fastnn.cuda.launch import C_TYPES, KernelInstance, aligned, blocks_for, c_name, parameter_block
from fastnn.cuda.ops import fused, gemm_costs
from fastnn.cuda.ops.gemm_operands import Operands, Ring, operands_of

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_LONG_INNER = 512  # K, from which more stages are worth more than a third consumer


def takes(backend: CudaBackend, call: Call, prologue: Joined | None, epilogues: Sequence[Joined]) -> bool:
    def stand_in(view: View) -> DeviceArray:
        dtype, start = view.buffer.dtype, view.buffer.address if isinstance(view.buffer, Memory) else 0
        strides = tuple(stride * dtype.itemsize for stride in view.strides)
        return DeviceArray(backend, None, start + view.offset * dtype.itemsize, view.shape, dtype, strides)

    assert isinstance(call.function, Kernel)
    gemm = operands_of(call.function, trees.mapped(stand_in, call.arguments, View), _bands(epilogues[0]))
    return (
        gemm is not None
        and (prologue is None or bool(gemm_loops.staged_inputs(prologue)))
        and gemm_costs.fusing_pays(gemm, prologue, epilogues)
        and all((at := _placement(gemm, each)) and gemm_loops.fits(each, at.columns) for each in epilogues)
        and (prologue is None or gemm_loops.fits(prologue, gemm.inner))
    )


def _bands(epilogue: Joined) -> int:
    return 1 if epilogue.slice else len(epilogue.places)


def _placement(gemm: Operands, epilogue: Joined) -> Placement | None:
    return gemm_loops.placement_of(epilogue, gemm.band_columns, gemm.tile_width)


def _ring(gemm: Operands, prologue: Joined | None) -> Ring:
    if prologue:
        return gemm.ring(consumers=1, feeders=2, inputs=len(gemm_loops.staged_inputs(prologue)))
    if gemm.frames:
        return gemm.ring(consumers=3 if gemm.ring(3).stages > 2 else 2)
    return gemm.ring(consumers=2 if gemm.is_wide or (gemm.boxes == 2 and gemm.taps * gemm.inner >= _LONG_INNER) else 3)


class _Grid(NamedTuple):
    blocks: int
    cluster: int
    parts: int  # of each sum down the columns
    keeps_columns: bool = False  # each consumer's tiles have the same, so it leaves one part for them all


def _grid(gemm: Operands, ring: Ring, epilogue: Joined) -> _Grid:
    runtime = gemm.a.backend.runtime
    # A prologue makes it wait on memory, not on the L2 cache, and one box is too little to share.
    cluster = 2 if runtime.launches_cooperatively and gemm.boxes > 1 and not ring.feeders else 1
    jobs = blocks_for(gemm.tiles_down, cluster) * gemm.tiles_across
    clusters = min(jobs, runtime.multiprocessors // cluster)
    at_once, across = clusters * ring.consumers, gemm.tiles_across
    has_registers = not gemm.is_wide and (gemm.boxes * ring.consumers < 6 or not gemm_loops.streams_of(epilogue))
    keeps = epilogue.loop.space.reduces and has_registers
    if keeps and at_once + across <= jobs and at_once % across == 0 and gemm.panel == across:
        return _Grid(cluster * clusters, cluster, cluster * at_once // across, True)
    return _Grid(cluster * clusters, cluster, gemm.parts)


def _like(a: DeviceArray, arguments: LoopArguments[DeviceArray], place: int) -> DeviceArray:
    start = arguments.offsets[place]
    return arguments.arrays[place][start : start + a.size].reshape(a.shape)


def _structure(values: Sequence[Any]) -> ctypes.Structure:
    return _structure_of(tuple(map(type, values)))(*values)


@functools.cache
def _structure_of(kinds: tuple[type, ...]) -> type[ctypes.Structure]:
    return type("Loop", (ctypes.Structure,), {"_fields_": [(f"field{n}", kind) for n, kind in enumerate(kinds)]})


@gemm_step.fused_gemm.cuda
def fused_gemm(
    anchor: DeviceArray,
    kernel: Kernel[..., Any],
    operands: Mapping[str, object],
    prologue: tuple[Joined, LoopArguments[DeviceArray]] | None,
    epilogues: Sequence[tuple[Joined, LoopArguments[DeviceArray]]],
) -> None:
    backend, gemm = anchor.backend, operands_of(kernel, operands, _bands(epilogues[0][0]))
    assert gemm, "the operands lie otherwise than when they were recorded"
    gemm = gemm_costs.with_best_tiles(gemm, prologue is not None)
    ring = _ring(gemm, prologue[0] if prologue else None)
    grid = _grid(gemm, ring, epilogues[0][0])

    source, touched, runs = "", [gemm.b], {}
    for number, (after, arguments) in enumerate(epilogues):
        name = f"epilogue{number}"
        text, geometry = gemm_loops.source_of(after, name, _placement(gemm, after), grid.parts)
        run = fused.LoopRun(after.loop, arguments, fused.finishers_of(after.loop, geometry, always=True))
        source, runs[f"{name}::Loop"] = source + text, run
        touched += [each for place, each in enumerate(run.touched) if place not in after.places]
    first: object = ctypes.c_char()
    inputs = []
    if prologue:
        before, feeding = prologue[0], fused.LoopRun(prologue[0].loop, prologue[1], [])
        source += gemm_loops.source_of(before, "prologue", Placement(gemm.inner), gemm.tiles_down)[0]
        touched += [each for place, each in enumerate(feeding.touched) if before.stores or place not in before.places]
        first = _structure(feeding.values)
        inputs = [_like(gemm.a, prologue[1], each.array) for each in gemm_loops.staged_inputs(before)]
    else:
        touched.append(gemm.a)

    main = f"MainLoop<{C_TYPES[gemm.a.dtype]}, {gemm.job(grid.cluster)}, {ring.template}>"
    loops = "prologue::Loop" if prologue else "NoLoop", f"Epilogues<{', '.join(runs)}>"
    template = (main, c_name(gemm.bias is not None), c_name(grid.keeps_columns), *loops)
    launchable = KernelInstance("gemm.cu", "fused_gemm", template, source, ring.shared_bytes, gemm.flops)
    bias = None if gemm.bias is None else aligned(gemm.bias)
    values = [
        *gemm.tensor_maps(inputs),
        ctypes.c_void_p(0 if bias is None else bias.pointer),
        first,
        _structure([_structure(each.values) for each in runs.values()]),
    ]
    backend.execute(launchable, ((grid.blocks, 1, 1), (ring.threads, 1, 1), parameter_block(values)), touched)
    for run in runs.values():
        run.finish()


def without_loops(kernel: Kernel[..., Any], operands: Mapping[str, object], out: DeviceArray) -> DeviceArray:
    flat = out.reshape((out.size,))
    storing = Joined(copying_loop(flat.shape, (1,), out.dtype, 0), places=(0,))
    fused_gemm(out, kernel, operands, None, [(storing, LoopArguments([flat, flat], [0, 0], [], []))])
    return out
