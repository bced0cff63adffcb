"""What a device must provide, and the one point at which work is dispatched to it."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np

from fastnn.core.dtypes import DType
from fastnn.core.modes import modes
from fastnn.core.strided import StridedArray
from fastnn.errors import DeviceUnavailableError

if TYPE_CHECKING:
    import typing_extensions

    from fastnn.core.expression import Formula

Shape = tuple[int, ...]
Subscript = int | slice | EllipsisType | None


class Shaped(Protocol):
    """An array, or its `Spec`."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...


class Array(Shaped, Protocol):
    """A NumPy array, a device's, or a recording's stand-in. It has a layout and makes views: kernels do the rest."""

    @property
    def strides(self) -> Shape:
        """In bytes."""

    @property
    def nbytes(self) -> int: ...
    @property
    def T(self) -> Self: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: Subscript | tuple[Subscript, ...], /) -> Self: ...
    def swapaxes(self, first: int, second: int, /) -> Self: ...
    @overload
    def transpose(self, order: Sequence[int], /) -> Self: ...
    @overload
    def transpose(self, *order: int) -> Self: ...
    @overload
    def reshape(self, size: int, /, *sizes: int) -> Self: ...
    @overload
    def reshape(self, shape: Sequence[int], /, *, copy: bool = ...) -> Self: ...


A = TypeVar("A", bound=Array)
if TYPE_CHECKING:  # of a record of arrays, such as `Destination`. Python 3.11's TypeVar has no default
    A_co = typing_extensions.TypeVar("A_co", bound=Array, covariant=True, default=Array)
else:
    A_co = TypeVar("A_co", bound=Array, covariant=True)
P = ParamSpec("P")
R = TypeVar("R")
Form = TypeVar("Form", bound=Callable[..., object])


class MemoryInfo(NamedTuple):
    """Bytes. `peak` is the most that was in use at once since `reset_peak_memory`."""

    free: int
    total: int
    in_use: int
    peak: int


@dataclass
class Timing:
    """One kernel launch, as `Backend.profile` saw it."""

    op: str
    kernel: str
    seconds: float
    bytes: int
    flops: int
    line: str = ""  # of the model


class Backend(ABC):
    """One device: its memory, its queue of work and its kernels."""

    device: str
    float_dtypes: tuple[DType, ...]
    fastest_dtype: DType
    least_to_compile = 0  # elements that a program's ops must read to repay their compiling
    packs_bits = True  # its loops can store booleans eight to a byte
    array_type: type[StridedArray] = StridedArray  # of the stand-ins for its arrays in a recording

    @property
    def has_fp8(self) -> bool:
        return False

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The device's `name`, and the versions of the libraries that drive it."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: DType) -> Array: ...

    @abstractmethod
    def write(self, destination: Array, values: np.ndarray) -> None:
        """Queue a copy from the host. `values` may be reused as soon as this returns."""

    @abstractmethod
    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Queue a copy to the host, without waiting. The function returned waits for it, in any thread."""

    @abstractmethod
    def memory_info(self) -> MemoryInfo: ...

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def run(self, kernel: Kernel[..., R], args: tuple[object, ...], kwargs: dict[str, object]) -> R: ...

    @abstractmethod
    def replayable(self, work: Callable[[], None], rehearse: bool = True) -> Callable[[], None]:
        """A function that does what `work` does, as one graph launch where the device has graphs.

        `work` must launch the same kernels on the same arrays every time, leave its results in arrays that
        outlive it, and never read from or write to the host. With `rehearse` it is first called with
        launches switched off, so that all its kernels compile at once; it must then cache no results.
        """

    @abstractmethod
    def profile(self, work: Callable[[], None]) -> list[Timing]:
        """Call `work` once, one kernel at a time, and time each."""

    def upload(self, values: np.ndarray) -> Array:
        """A copy of `values` on this device, with its axes in the same order in memory."""
        order = memory_order(values)
        array = self.empty([values.shape[axis] for axis in order], values.dtype)
        self.write(array, values.transpose(order))
        return array.transpose(inverse(order))

    def download(self, array: Array) -> np.ndarray:
        return self.download_later(array)()

    def rehearse(self, work: Callable[[], None]) -> None:  # noqa: B027 - NumPy has nothing to compile
        """Start compiling, in the background, what `work` will launch. See `replayable` for what it may do."""

    def side_stream(self, *reads: Array) -> AbstractContextManager[None]:
        """Work that may overlap with what follows it, until `join`. It keeps `reads` alive meanwhile."""
        return modes.kernel_recorder.side_stream() if modes.kernel_recorder else self._side_stream(reads)

    def _side_stream(self, reads: Sequence[Array]) -> AbstractContextManager[None]:
        return nullcontext()

    def for_real(self) -> AbstractContextManager[None]:
        """Work that runs, and may be read on the host, even inside a rehearsal or a replayed step's first call."""
        return nullcontext()

    def compiled_forms(self) -> AbstractContextManager[None]:
        """Around compiled work: on the CPU, kernels then leave NumPy, the reference, for machine code."""
        return nullcontext()

    def batched(self, steps: Sequence[R], kept: dict[int, Sequence[R]]) -> Sequence[R]:
        """A schedule's steps, with those joined that the device can start at once. `kept` is the schedule's cache."""
        return steps

    def can_fuse(self, formula: Formula) -> bool:
        return formula.is_traceable

    def fuses_gemm(self, call: Any, prologue: Any, epilogues: Any) -> bool:
        """Whether one kernel for a GEMM and these loops beats one for each. See `compiler/gemm_step.py`."""
        return False

    def without_memory(self, empty: Callable[[Shape, DType], Array]) -> AbstractContextManager[None]:
        """Kernels only start to build, and `empty` makes their arrays. NumPy cannot run so."""
        raise NotImplementedError

    def join(self) -> None:  # noqa: B027 - nothing to do where nothing overlaps
        """Make later work wait for everything on the side stream."""


class Kernel(Generic[P, R]):
    """A function on arrays: its NumPy form, and its form on each other kind of device.

    The first argument is an array, and decides the device. It writes only to an argument that is named `out`, is a
    `Destination`, or is in `in_place`.

    The NumPy form states the signature. With `scripts/mypy_kernels.py`, mypy holds each call to it with `Array` in the
    place of `np.ndarray`, and the CUDA form with `DeviceArray`.
    """

    in_place: tuple[str, ...] = ()
    only_writes = False  # it returns nothing, so a recording need not probe it
    is_gemm = False  # its one result is a GEMM's, so a loop that reads it may become its epilogue
    any_strides = False  # it is as fast with gaps between the rows of `out`

    def __init__(self, numpy_form: Callable[P, R]) -> None:
        self.name = numpy_form.__name__
        self.forms: dict[str, Callable[..., Any]] = {"cpu": numpy_form}
        functools.update_wrapper(self, numpy_form)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if modes.kernel_recorder:
            return modes.kernel_recorder.call(self, {**dict(zip(self._parameters, args, strict=False)), **kwargs})
        return backend_of(args[0]).run(self, args, kwargs)

    def by_name(self, arguments: Mapping[str, object]) -> R:
        """The call. Each form may have its own names for the parameters, so they are passed by position."""
        given = [arguments.get(name, parameter.default) for name, parameter in self._parameters.items()]
        return backend_of(given[0]).run(self, tuple(given), {})

    @functools.cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.forms["cpu"]).parameters)

    def cuda(self, form: Form) -> Form:
        """Decorator that gives this kernel its CUDA form."""
        self.forms["cuda"] = form
        return form

    def llvm(self, form: Callable[P, R]) -> Callable[P, R]:
        """Decorator that gives it the form that the CPU runs in compiled work."""
        self.forms["llvm"] = form
        return form

    def composite(self, form: Form) -> Form:
        """Decorator for a form made of other kernels, which a recording on the CPU takes in its place. For a case that
        it does not cover, it returns NotImplemented before it has called any."""
        self.forms["composite"] = form
        return form

    def form(self, kind: str) -> Callable[..., R]:
        if kind not in self.forms:
            raise NotImplementedError(f"the kernel {self.name} has no {kind} form")
        return self.forms[kind]


def writing(*names: str) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Decorator for a `Kernel` that changes these arguments in place."""

    def decorate(numpy_form: Callable[P, R]) -> Kernel[P, R]:
        kernel = Kernel(numpy_form)
        kernel.in_place = names
        return kernel

    return decorate


def memory_order(array: Array) -> Shape:
    """The axes from outermost to innermost in memory. Axes of one element, or broadcast, stay put."""
    strides = array.strides
    movable = [axis for axis, size in enumerate(array.shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(movable, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in movable else axis for axis in range(array.ndim))


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def backend_of(array: object) -> Backend:
    if isinstance(array, np.ndarray | np.generic):
        return get_backend("cpu")
    return array.backend  # type: ignore[attr-defined]  # a `StridedArray`, or a `Spec`


def address_of(array: Array) -> int:
    return array.pointer if isinstance(array, StridedArray) else np.asarray(array).ctypes.data


_backends: dict[str, Backend] = {}


def get_backend(device: str) -> Backend:
    """The backend of `cpu`, `cuda` (the selected GPU) or `cuda:N`, loaded on first use."""
    if device not in _backends:
        if device == "cpu":
            _backends[device] = importlib.import_module("fastnn.core.cpu").CpuBackend()
        elif device == "cuda":
            return get_backend(f"cuda:{importlib.import_module('fastnn.cuda').current_device()}")
        elif match := re.fullmatch(r"cuda:(0|[1-9]\d*)", str(device)):
            _backends[device] = importlib.import_module("fastnn.cuda").open_backend(int(match[1]))
        else:
            raise DeviceUnavailableError(f"unknown device {device!r}: use cpu, cuda or cuda:N", ("device",))
    return _backends[device]
