"""`Tensor`, and `apply`, through which every op is called."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypedDict, TypeVar, Unpack, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from fastnn.core import arrays, dtypes, overlap, random
from fastnn.core.autograd import Context, Output
from fastnn.core.backend import Array, Backend, Shape, address_of, backend_of, get_backend
from fastnn.core.conversion import ConversionMethods
from fastnn.core.device import Device, MemoryFormat
from fastnn.core.dtypes import DType, DTypeLike
from fastnn.core.expression import Scalar
from fastnn.core.generator import Generator, drawing_from
from fastnn.core.methods import Sizes, sizes_of
from fastnn.core.modes import modes
from fastnn.core.op import OPS, Op, Spec
from fastnn.errors import HostReadError, ShapeError

_Specs_co = TypeVar("_Specs_co", covariant=True)


class _Placement(TypedDict, total=False):
    dtype: DTypeLike
    device: str | None
    requires_grad: bool


class _Infers(Protocol[_Specs_co]):
    """An op, by whether it has one output or several."""

    @property
    def infer(self) -> Callable[..., _Specs_co]: ...


class _Shareable(Protocol):
    """An array with memory of its own, which a recording's stand-in is not."""

    def __dlpack__(self, **options: object) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class Tensor(ConversionMethods):
    """An array on a device that remembers how it was computed. Make one with `fastnn.tensor`."""

    __array_priority__ = 1000  # so that `numpy_number * tensor` reaches our operators
    is_sparse = False

    def __init__(self, array: Array | Spec | ArrayLike = (), requires_grad: bool = False, *sizes: int) -> None:
        """Wraps an array. As in PyTorch, `Tensor(2, 3)` and `Tensor([1, 2])` make float32 tensors."""
        if isinstance(array, Tensor):
            array = array.array
        elif isinstance(array, int):
            shape = (array,) if requires_grad is False else (array, requires_grad, *sizes)
            array, requires_grad = np.zeros(shape, np.float32), False
        elif not hasattr(array, "dtype"):
            array = np.array(array, np.float32)
        self.array = cast(Array, array)  # a `Spec` only while ops are listed, when nothing reads more than its shape
        self._grad = None
        self.requires_grad = requires_grad
        self.origin: Output | None = None
        self.half_copy: Array | None = None  # what autocast reads of a parameter; the optimizer keeps it current
        self.grad_buffer: Array | None = None  # a parameter's place in the optimizer's flat buffer

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def backend(self) -> Backend:
        return backend_of(self.array)

    @property
    def device(self) -> Device:
        return str.__new__(Device, self.backend.device)

    @property
    def is_cuda(self) -> bool:
        return self.device != "cpu"

    def is_complex(self) -> bool:
        return False

    def is_floating_point(self) -> bool:
        return dtypes.is_float(self.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Point at other memory. An optimizer takes the new values into its own buffer at its next step."""
        if modes.recorder:
            raise HostReadError("it assigns to a tensor's .data: use copy_ inside fastnn.no_grad()")
        if values.array is not self.array:
            if (values.shape, values.dtype, values.backend) != (self.shape, self.dtype, self.backend):
                self.grad = self.grad_buffer = None
            self.array, self.half_copy, self.viewed = values.array, None, None

    def detach(self) -> Tensor:
        if modes.recorder:
            detached = self._apply("detach")
        else:
            detached = Tensor(self.array)
            detached.half_copy = self.half_copy
        if self.origin is None:  # otherwise the link would keep a whole graph alive
            detached._mark_as_view(self, None)
        return detached

    def detach_(self) -> Self:
        if modes.recorder:
            raise HostReadError("it detaches a tensor in place: use `x = x.detach()`")
        self.origin, self.requires_grad, self.viewed = None, False, None
        return self

    def clone(self, *, memory_format: MemoryFormat | None = None) -> Tensor:
        return self._apply("copy" if memory_format is MemoryFormat.contiguous_format else "clone")

    def view(self, *shape: Sizes) -> Tensor:
        """`reshape`, for any layout. Where that must copy, a write to the result still reaches this tensor."""
        result = self.reshape(*shape)
        if result is not self and result.viewed:
            result.viewed = result.viewed._replace(shared=True)
        return result

    def view_as(self, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def is_contiguous(self, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> bool:
        x = self.permute(0, 2, 3, 1) if memory_format is MemoryFormat.channels_last and self.ndim == 4 else self
        return isinstance(x.array, Spec) or arrays.is_contiguous(x.array)

    def stride(self, dim: int | None = None) -> Shape | int:
        """In elements."""
        strides = tuple(each // self.dtype.itemsize for each in self._values().strides)
        return strides if dim is None else strides[dim]

    def data_ptr(self) -> int:
        return address_of(self._values())

    def element_size(self) -> int:
        return self.dtype.itemsize

    def pin_memory(self) -> Self:
        """An upload goes through pinned memory of the backend's own."""
        return self

    def contiguous(self, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> Tensor:
        """No op needs it, so only a transposed, sliced or expanded view is copied, and none in a recorded step."""
        chain = self._bases()
        if (
            memory_format is not MemoryFormat.contiguous_format
            or self.viewed is None
            or all(each.viewed and (each.viewed.op is None or each.viewed.op.name == "reshape") for each in chain[:-1])
        ):
            return self
        if isinstance(self.array, Spec):
            self.viewed, chain[-1].read_as_copy = self.viewed._replace(shared=False), True
            return self
        return self if arrays.is_contiguous(self.array) else self._apply("copy")

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = copy.copy(self)
        in_memory = not isinstance(self.array, Spec)
        array = arrays.assign(arrays.empty_like(self.array), self.array) if in_memory else self.array
        Tensor.__init__(twin, array, self.requires_grad)
        twin.viewed = twin._gate = twin._views = None
        return twin

    def __dlpack__(self, **options: object) -> object:
        if self.requires_grad:
            raise BufferError("a tensor that requires a gradient cannot be shared: use tensor.detach()")
        return cast(_Shareable, self._values()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return cast(_Shareable, self._values()).__dlpack_device__()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A copy of the values on the host."""
        return self.backend.download(self._values())

    def _values(self) -> Array:
        if isinstance(self.array, Spec):
            raise HostReadError("it reads a tensor's value in Python (item, numpy, or an `if` on a tensor)")
        if modes.recorder:
            raise HostReadError("it reads a stored tensor's value in Python, which may change between steps")
        return self.array

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(f"only a tensor of one element is a number, and this one has shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __contains__(self, element: Tensor | float) -> bool:
        return bool((self == element).any())

    def __format__(self, spec: str) -> str:
        return format(self.item() if spec or not self.shape else repr(self), spec)

    def __repr__(self) -> str:
        values = self.shape if isinstance(self.array, Spec) else np.array2string(self.numpy(), prefix=" " * 7)
        return f"tensor({values}, dtype={self.dtype}, device={self.device!r})"

    def new_tensor(self, data: ArrayLike, *, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
        return tensor(data, self.dtype if dtype is None else dtype, device or self.device)

    def new_full(
        self,
        size: Sizes,
        fill_value: float,
        *,
        dtype: DTypeLike = None,
        device: str | None = None,
        requires_grad: bool = False,
    ) -> Tensor:
        settings = {"shape": sizes_of([size]), "dtype": self.dtype if dtype is None else np.dtype(dtype)}
        made = anchor(device or self.device)._apply("full", **settings, value=np.asarray(fill_value).item())
        return made.requires_grad_(requires_grad)

    def new_zeros(self, *size: Sizes, **placement: Unpack[_Placement]) -> Tensor:
        return self.new_full(sizes_of(size), 0, **placement)

    def new_ones(self, *size: Sizes, **placement: Unpack[_Placement]) -> Tensor:
        return self.new_full(sizes_of(size), 1, **placement)

    new_empty = new_zeros  # unset memory would make a run unrepeatable

    def _apply(self, name: str, *others: object, **settings: object) -> Tensor:
        return apply(OPS[name](**settings), self, *others)

    def _apply_reversed(self, name: str, other: object) -> Tensor:
        return apply(OPS[name](), self._constant(other) if isinstance(other, np.ndarray) else other, self)

    def _constant(self, values: np.ndarray) -> Tensor:
        return tensor(values, device=self.device)

    def _arange(self, count: int) -> Tensor:
        return anchor(self.device)._apply("arange", shape=(count,), dtype=dtypes.int64, start=0, step=1)

    def _noise(self, kind: str, generator: Generator | None = None, shape: Shape | None = None) -> Tensor:
        dtype = dtypes.float64 if self.dtype == dtypes.float64 else dtypes.float32
        with drawing_from(generator, self.device):
            sites = tuple(random.next_site() for _ in range(2 if kind == "randn" else 1))
            return anchor(self.device)._apply("rand", shape=shape or self.shape, dtype=dtype, sites=sites)

    @staticmethod
    def _wrap(array: Array) -> Tensor:
        return Tensor(array)

    def _as_operand(self, source: Tensor | ArrayLike) -> Tensor | float:
        """A tensor on this one's device, or a number."""
        if isinstance(source, Tensor):
            return source if source.backend is self.backend else source.to(self.device, self.dtype)
        if isinstance(source, np.ndarray) and source.dtype == self.dtype and not self.is_cuda and not modes.recorder:
            return Tensor(source)
        return source if arrays.is_scalar(source) else tensor(source, self.dtype, self.device)


def anchor(device: str) -> Tensor:
    """The input of an op that makes a tensor from nothing: it names the device, and is never read."""
    return Tensor(get_backend(device).empty((1,), dtypes.uint8))


def tensor(data: ArrayLike, dtype: DTypeLike = None, device: str | None = "cpu", requires_grad: bool = False) -> Tensor:
    """A tensor with a copy of `data`. An array keeps its dtype; Python floats become float32."""
    values = np.asarray(data)
    if dtype is None and values.dtype == dtypes.float64 and not hasattr(data, "dtype"):
        dtype = dtypes.float32
    values = values.astype(values.dtype.newbyteorder("=") if dtype is None else dtype, copy=False)
    backend = get_backend(device or "cpu")
    check_dtype(values.dtype, backend)
    return Tensor(backend.upload(values)).requires_grad_(requires_grad)


def check_dtype(dtype: DType, backend: Backend) -> None:
    if dtype not in backend.float_dtypes and dtype.kind not in "biu":
        allowed = ", ".join(map(str, backend.float_dtypes))
        raise NotImplementedError(f"{backend.device} has no {dtype} tensors: use {allowed} or an integer type")


@overload
def apply(op: _Infers[Spec], *inputs: object) -> Tensor: ...
@overload
def apply(op: _Infers[tuple[Spec, ...]], *inputs: object) -> tuple[Tensor, ...]: ...
@overload
def apply(op: Op, *inputs: object) -> Any: ...
def apply(op: Any, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
    """Check, convert, and run or record one op. Returns a tensor, or a tuple for an op with several."""
    inputs = tuple(value.item() if isinstance(value, np.generic) else value for value in inputs)
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    backend = _common_backend(op, inputs, tensors)
    symbolic = modes.recorder is not None or any(isinstance(value.array, Spec) for value in tensors)
    modes.running_op = op.name
    values = _converted(op, inputs, symbolic)
    specs = op.infer(*values)
    tracked = modes.grad_enabled and any(value.requires_grad for value in tensors)

    if symbolic:
        context = None
        results = [Spec(spec.shape, spec.dtype, spec.backend or backend) for spec in _as_tuple(specs)]
    else:
        sources = [value._source() if tracked and isinstance(value, Tensor) else None for value in inputs]
        given = [Spec(x.shape, x.dtype, x.backend) if isinstance(x, Tensor) else None for x in inputs]
        context = Context(op, sources, given)
        if op.name == "assign":
            values = _ready_to_assign(*values)
        results = list(_as_tuple(op.forward(context, *values)))
        context.output_count = len(results)
        if tracked:
            overlap.watch(context)
        if modes.observer:
            modes.observer(op.name, tuple(results))

    outputs = [Tensor(result) for result in results]
    for position, output in enumerate(outputs[: op.differentiable_outputs] if tracked else ()):
        if dtypes.is_float(output.dtype):
            output.requires_grad = True
            output.origin = Output(context, position) if context else None
    if hasattr(op, "view"):
        outputs[0]._mark_as_view(inputs[0], op)
    if modes.recorder:
        modes.recorder.add(op, inputs, outputs)
    return tuple(outputs) if isinstance(specs, tuple) else outputs[0]


def _ready_to_assign(target: Array, source: Array | Scalar) -> list[Array | Scalar]:
    if any(size > 1 and not stride for size, stride in zip(target.shape, target.strides, strict=True)) and target.size:
        raise ShapeError("an expanded tensor cannot be written to: clone it first")
    overlap.before_write(target)
    if not arrays.is_scalar(source) and overlap.overlaps(target, source):
        source = arrays.assign(arrays.empty_like(source), source)
    return [target, source]


def _as_tuple(value: object) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _common_backend(op: Op, inputs: Sequence[object], tensors: Sequence[Tensor]) -> Backend | None:
    for value in inputs:
        if not (value is None or isinstance(value, Tensor) or arrays.is_scalar(value)):
            raise TypeError(f"{op.name} takes tensors and numbers, not {type(value).__name__}: use fastnn.tensor")
    backends = {value.backend for value in tensors}
    if len(backends) > 1:
        devices = " and ".join(sorted(backend.device for backend in backends))
        raise ShapeError(f"{op.name}: its inputs are on {devices}; move them to one device with .to()")
    return backends.pop() if backends else None


def _converted(op: Op, inputs: Sequence[object], symbolic: bool) -> list[Any]:
    """The inputs' arrays, after autocast."""
    values = [value.array if isinstance(value, Tensor) else value for value in inputs]
    half = modes.half
    if half is None or not (op.autocast or any(isinstance(x, Tensor) and x.dtype == half for x in inputs)):
        return values
    for position, value in enumerate(inputs):
        if not isinstance(value, Tensor) or value.dtype != dtypes.float32 or position in op.float32_inputs:
            continue
        if half not in value.backend.float_dtypes:
            continue
        if symbolic:
            values[position] = Spec(value.shape, half)
        elif value.half_copy is not None and value.half_copy.dtype == half:
            values[position] = value.half_copy
        else:
            values[position] = arrays.cast(value.array, half)
    return values
