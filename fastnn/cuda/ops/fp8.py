"""Conversion to FP8, generated from `kernels/quantize.cu`, and cuBLASLt's FP8 GEMM."""

import ctypes
import functools
import math

import ml_dtypes

from fastnn.compiler import quantization
from fastnn.compiler.fuse import Level
from fastnn.compiler.loop import Loop, LoopArguments, Output, copying_loop
from fastnn.core import arrays, dtypes, fp8
from fastnn.core.arrays import Destination
from fastnn.cuda import codegen
from fastnn.cuda.addressing import Addressing
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.blas import GemmArguments, GemmDescriptor, Matrix
from fastnn.cuda.geometry import Geometry, is_streamed
from fastnn.cuda.launch import KernelInstance, aligned, blocks_for, is_aligned, parameter_block
from fastnn.cuda.ops.fused import LoopRun, finishers_of

_SIDE, _GROUPS = 128, 16  # as in `kernels/quantize.cuh`
_LONGEST_FAST_SUM = 1 << 14  # terms: on Hopper its error is then 0.1%, less than that of rounding to bf16


class _Scales(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("result", "guess", "shares")]


class _QuantizingWriter(codegen.KernelWriter):
    def __init__(self, loop: Loop, geometry: Geometry, bands: tuple[int, ...]) -> None:
        super().__init__(loop, geometry)
        self.bands = dict(zip(quantization.bands_of(loop), bands, strict=True))

    def store_run(self, output: Output, after: list[str], condition: str, keep: str = "") -> None:
        access, value = output.access, self.value(output.value)
        name, address = f"out{access.array}", f"a{access.array} + Offset({self.at.text(access.at)})"
        self.run.lines.append(f"Vec<{self.kind(output.value)}, {self.vector}> {name};")
        self.element.lines.append(f"{name}[i] = {value};")
        after.append(f"quantizer.put({self.bands[output]}, nth, {condition}, {address}, {name});")


@functools.lru_cache(1024)
def _kernel(
    loop: Loop, rows: int, bands: tuple[int, ...], kind: fp8.Format, multiprocessors: int
) -> tuple[KernelInstance, Geometry]:
    """The grid is one wave, so that a second launch with nothing to do is short."""
    width, tiles = loop.space.size // rows, blocks_for(rows, _SIDE)
    held = sum(2 * each.dtype.itemsize for each in loop.loads if is_streamed(each, loop))  # registers for a row
    depth, resident = (8, 4) if held <= 4 else (4, 3) if held <= 8 else (4, 2) if held <= 16 else (1, 2)
    most_parts = max(1, resident * multiprocessors // blocks_for(width, _SIDE))
    parts = blocks_for(tiles, blocks_for(tiles, most_parts))
    at = Addressing(loop.space.size, 1, width, 8)
    geometry = Geometry(at, rows, _GROUPS, _GROUPS, parts=parts, resident=resident)
    writer = _QuantizingWriter(quantization.with_bands_in(loop, dtypes.uint8), geometry, bands)
    writer.write_passes()
    writer.write_shares(Level.COLUMN, is_whole=False)
    settings = ml_dtypes.finfo(kind.dtype).nexp, kind.stride, fp8.LEAST_EXPONENT, len(bands), width
    source = writer.source("quantize.cu", depth=depth, format=", ".join(map(str, settings)))
    return KernelInstance("quantize.cu", "quantize", (), text=source), geometry


@quantization.quantize_loop.cuda
def quantize_loop(
    guess: DeviceArray, loop: Loop, arguments: LoopArguments[DeviceArray], out: fp8.Quantized[DeviceArray]
) -> None:
    backend, rows = guess.backend, len(out.plain)
    width = loop.space.size // rows
    bands = tuple(arguments.offsets[band.access.array] // width for band in quantization.bands_of(loop))
    launchable, geometry = _kernel(loop, rows, bands, fp8.FORMATS[out.plain.dtype], backend.runtime.multiprocessors)
    run = LoopRun(loop, arguments, finishers_of(loop, geometry, always=True))
    shares = backend.empty((geometry.blocks + 1,), dtypes.int32)
    values = [
        *run.values_for(geometry),
        ctypes.c_void_p(None if out.transposed is None else out.transposed.pointer),
        _Scales(out.scale.pointer, guess.pointer, shares.pointer),
    ]
    touched = run.touched if out.transposed is None else [*run.touched, out.transposed]
    for is_check in (False, True):
        launch = (geometry.blocks, 1, 1), (_GROUPS, _GROUPS, 1), parameter_block([*values, ctypes.c_bool(is_check)])
        backend.execute(launchable, launch, [shares] if is_check else touched)
    run.finish()


@fp8.quantize.cuda
def quantize(x: DeviceArray, out: fp8.Quantized[DeviceArray]) -> None:
    """Outside a compiled step there is no last run to guess from."""
    x = aligned(x)
    loop = copying_loop(x.shape, x.element_strides, x.dtype, x.pointer)
    arguments = LoopArguments([x.reshape(-1), out.plain.reshape(-1)], [0, 0], [], [])
    quantize_loop(arrays.assign(arrays.empty_like(out.scale), 1), loop, arguments, out)


def _matrix(array: DeviceArray, transposed: bool = False) -> Matrix:
    rows, columns = array.shape[::-1] if transposed else array.shape
    return Matrix(array.dtype, rows, columns, transposed, array.shape[1], 0, math.gcd(array.pointer, 256))


@fp8.scaled_gemm.cuda
def scaled_gemm(
    a: DeviceArray,
    a_scale: DeviceArray,
    b: DeviceArray,
    b_scale: DeviceArray,
    bias: DeviceArray | None,
    out: Destination[DeviceArray],
) -> None:
    if not (arrays.is_contiguous(out.array) and is_aligned(out.array)):
        scaled_gemm(a, a_scale, b, b_scale, bias, dense := Destination(arrays.empty(out.array, out.array.shape)))
        arrays.store(out, dense.array)
        return
    bias = None if bias is None else aligned(bias)
    fast = a.shape[1] <= _LONGEST_FAST_SUM
    launchable = GemmDescriptor(
        _matrix(a), _matrix(b, transposed=True), _matrix(out.array), 1, out.add, bias is not None, fast_sums=fast
    )
    pointers = a.pointer, b.pointer, out.array.pointer
    arguments = GemmArguments(*pointers, 1.0, 0 if bias is None else bias.pointer, a_scale.pointer, b_scale.pointer)
    a.backend.execute(launchable, arguments, [a, b, out.array])
