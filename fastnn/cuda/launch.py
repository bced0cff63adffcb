"""The one way to launch a kernel of ours. It checks each argument against the signature in the `.cu` file.

A raw launch checks nothing: a number of the wrong width, or a strided array, gives wrong results in silence.
"""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.cuda import compiler
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.plan import Launchable, Plan

if TYPE_CHECKING:
    from fastnn.cuda.runtime import Runtime

THREADS = 256

C_TYPES = {
    dtypes.bfloat16: "bf16",
    dtypes.float16: "f16",
    dtypes.float32: "float",
    dtypes.float64: "double",
    **{np.dtype(f"{kind}{size}"): f"{kind}{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)},
    dtypes.int32: "int",
    dtypes.boolean: "bool",
}
_DTYPES = {name: dtype for dtype, name in C_TYPES.items()}
_NUMBERS: dict[str, Any] = {
    "bool": ctypes.c_bool,
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
}


class Strided(NamedTuple):
    """An array with gaps, for a kernel that is told its strides."""

    array: DeviceArray


@dataclass(frozen=True)
class KernelInstance(Launchable):
    file: str
    name: str
    template: tuple[str, ...]
    functions: str = ""  # generated C, which goes before the file
    shared_bytes: int = 0  # allocated at launch
    work: int = field(default=0, compare=False)  # in FLOPs, for profiles
    cooperative: bool = False  # its blocks wait for each other, so all must run at once
    text: str | None = None  # generated from the template in `file`
    title: str | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        return self.title or self.name

    @property
    def flops(self) -> int:
        return self.work

    @property
    def instance(self) -> str:
        return f"{self.name}<{', '.join(self.template)}>" if self.template else self.name

    @property
    def source(self) -> str:
        return self.text or self.functions + compiler.source_of(self.file)

    def build(self, runtime: Runtime) -> Plan:
        binary, name = compiler.cached_kernel(self.source, self.instance, runtime.capability)
        start = runtime.load_kernel(binary, name, self.shared_bytes, self.cooperative)
        return Plan(lambda arguments, workspace, stream: start(*arguments, stream))


@functools.cache
def _parameters(launchable: KernelInstance) -> list[tuple[str, str, bool]]:
    """Each parameter's name, its type with the template filled in, and whether it is a pointer."""
    pattern = r"(?:template <([^>]*)>\s*)?__global__ void\s+(?:__\w+__\([^)]*\)\s+)*" + launchable.name
    match = re.search(pattern + r"\(([^)]*)\)", compiler.source_of(launchable.file))
    if match is None:
        raise LookupError(f"{launchable.file} has no kernel {launchable.name}")
    names = [each.split()[-1] for each in match[1].split(",")] if match[1] else []
    template = dict(zip(names, launchable.template, strict=False))
    parameters = []
    for declaration in match[2].split(","):
        kind, name = re.sub(r"\bconst\b|__restrict__|__grid_constant__|\*", " ", declaration).split()
        if real := re.fullmatch(r"Real<(\w+)>", kind):
            kind = C_TYPES[dtypes.accumulator(_DTYPES[template[real[1]]])]
        parameters.append((name, template.get(kind, kind), "*" in declaration))
    return parameters


def _as_c(value: Any, kind: str, is_pointer: bool) -> object:
    if is_pointer:
        if value is None or (kind == "void" and isinstance(value, int)):
            return ctypes.c_void_p(value)
        array = value.array if isinstance(value, Strided) else value
        if kind not in ("void", C_TYPES[array.dtype]):
            raise TypeError(f"an array of {kind} is needed, not of {array.dtype}")
        if array is value and not arrays.is_contiguous(array):
            raise TypeError("a contiguous array is needed")
        return ctypes.c_void_p(array.pointer)
    if kind not in _NUMBERS:
        if type(value).__name__ != kind:
            raise TypeError(f"a {kind} is needed, not a {type(value).__name__}")
        return value
    number = _NUMBERS[kind](value)
    if kind not in ("float", "double") and number.value != value:
        raise TypeError(f"{value} does not fit in {kind}")
    return number


def c_name(value: object) -> str:
    """A dtype, number, bool or string as a template argument."""
    if isinstance(value, np.dtype):
        return C_TYPES[value]
    return str(value).lower() if isinstance(value, bool) else str(value)


def _three(extent: int | Sequence[int]) -> tuple[int, ...]:
    return (*([extent] if isinstance(extent, int) else extent), 1, 1)[:3]


def launch(
    kernel: str,
    template: Sequence[object],
    grid: int | Sequence[int],
    block: int | Sequence[int],
    *arguments: object,
    functions: str = "",
    touched: Sequence[DeviceArray] = (),
    shared_bytes: int = 0,
    flops: int = 0,
    cooperative: bool = False,
) -> None:
    """Queue `kernel`, given as `FILE.NAME`, on the device of its arrays.

    Arguments are arrays, None for a null pointer, numbers, and ctypes structures named as in C. `touched`
    lists the arrays that only a structure points at.
    """
    file, name = kernel.split(".")
    launchable = KernelInstance(
        f"{file}.cu", name, tuple(map(c_name, template)), functions, shared_bytes, flops, cooperative
    )
    values = []
    for value, (parameter, kind, is_pointer) in zip(arguments, _parameters(launchable), strict=True):
        try:
            values.append(_as_c(value, kind, is_pointer))
        except TypeError as error:
            raise TypeError(f"{launchable.instance}, parameter {parameter}: {error}") from None
    unwrapped = [value.array if isinstance(value, Strided) else value for value in arguments]
    used = [*touched, *(value for value in unwrapped if isinstance(value, DeviceArray))]
    if all(_three(grid)):
        used[0].backend.execute(launchable, (_three(grid), _three(block), parameter_block(values)), used)


def parameter_block(values: Sequence[Any]) -> ctypes.Array[ctypes.c_void_p]:
    """A C array of the addresses of ctypes values. It keeps them alive."""
    addresses: Any = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    addresses.values = values
    return addresses


def launch_flat(kernel: str, template: Sequence[object], threads: int, *arguments: object, **options: Any) -> None:
    """`launch` with one-dimensional blocks, enough for `threads` threads."""
    launch(kernel, template, blocks_for(threads), THREADS, *arguments, **options)


def blocks_for(items: int, per_block: int = THREADS) -> int:
    return -(-items // per_block)


def is_aligned(array: DeviceArray) -> bool:
    return array.pointer % min(16, 8 * array.dtype.itemsize) == 0


def vector_width(width: int, *operands: DeviceArray | None) -> int:
    """How many elements a thread may load at once from contiguous rows of `width`."""
    return 8 if width % 8 == 0 and all(each is None or is_aligned(each) for each in operands) else 1


def aligned(array: DeviceArray) -> DeviceArray:
    """The array, contiguous and starting on a 16-byte boundary."""
    fits = is_aligned(array) and arrays.is_contiguous(array)
    return array if fits else arrays.assign(arrays.empty(array, array.shape), array)


def real_vector(values: DeviceArray | None, like: DeviceArray) -> DeviceArray | None:
    """Optional per-column values, in the type in which kernels compute on `like`."""
    return None if values is None else aligned(arrays.cast(values, dtypes.accumulator(like.dtype)))
