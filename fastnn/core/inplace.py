"""In-place methods and operators.

Where no gradient is involved they write to the tensor's memory. Where one is, memory stays as it was, since a
backward pass may need it: the tensor, and any that it is a view of, take on the result instead.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from fastnn.core import dtypes
from fastnn.core.autograd import Output
from fastnn.core.backend import Array, inverse
from fastnn.core.methods import ReturnsTensor
from fastnn.core.modes import modes, using
from fastnn.core.op import Spec
from fastnn.core.ordering import OrderingMethods
from fastnn.core.overlap import overlaps
from fastnn.errors import HostReadError, ShapeError

T = TypeVar("T", bound="InPlaceMethods")


class Viewed(NamedTuple):
    """Where a view came from."""

    base: InPlaceMethods
    op: Any  # None for `detach`
    shared: bool | None = None  # True where PyTorch always shares memory and we may not; False for the reverse


def _in_place(name: str) -> ReturnsTensor:
    def method(self: T, *args: object, **kwargs: object) -> T:
        return self._change(lambda: getattr(self, name)(*args, **kwargs))

    return method


def _reshaping(name: str) -> ReturnsTensor:
    def reshape(self: T, *args: object, **kwargs: object) -> T:
        if modes.recorder:
            raise HostReadError(f"it changes a tensor's shape in place: use `x = x.{name}(...)`")
        if modes.grad_enabled and self.requires_grad and self.origin is None:
            raise RuntimeError("a leaf tensor that requires a gradient can change in place only in fastnn.no_grad()")
        result = getattr(copy.copy(self), name)(*args, **kwargs)
        self.array, self.origin, self.viewed, self.half_copy = result.array, result.origin, result.viewed, None
        return self

    return reshape


class InPlaceMethods(OrderingMethods):
    array: Array
    origin: Output | None
    half_copy: Array | None
    requires_grad: bool
    viewed: Viewed | None = None
    read_as_copy = False  # a recorded contiguous() shares its memory, where PyTorch's would have copied it

    if TYPE_CHECKING:

        def _as_operand(self, source: Any) -> Self | float: ...
        @staticmethod
        def _wrap(array: Array) -> Any: ...

    add_ = __iadd__ = _in_place("add")
    sub_ = __isub__ = _in_place("sub")
    mul_ = __imul__ = _in_place("mul")
    div_ = __itruediv__ = _in_place("div")
    pow_ = __ipow__ = _in_place("pow")
    floor_divide_ = __ifloordiv__ = _in_place("floor_divide")
    remainder_ = __imod__ = _in_place("remainder")
    bitwise_and_ = __iand__ = _in_place("bitwise_and")
    bitwise_or_ = __ior__ = _in_place("bitwise_or")
    bitwise_xor_ = __ixor__ = _in_place("bitwise_xor")
    abs_, neg_, sign_, reciprocal_, square_ = map(_in_place, ("abs", "neg", "sign", "reciprocal", "square"))
    sqrt_, rsqrt_, exp_, log_, log1p_ = map(_in_place, ("sqrt", "rsqrt", "exp", "log", "log1p"))
    relu_, sigmoid_, tanh_, sin_, cos_ = map(_in_place, ("relu", "sigmoid", "tanh", "sin", "cos"))
    floor_, ceil_, round_, trunc_, nan_to_num_ = map(_in_place, ("floor", "ceil", "round", "trunc", "nan_to_num"))
    clamp_, clip_, clamp_min_, clamp_max_ = map(_in_place, ("clamp", "clip", "clamp_min", "clamp_max"))
    maximum_, minimum_ = map(_in_place, ("maximum", "minimum"))
    addcmul_, addcdiv_, lerp_, addmm_ = map(_in_place, ("addcmul", "addcdiv", "lerp", "addmm"))
    eq_, ne_, lt_, le_, gt_, ge_ = map(_in_place, ("eq", "ne", "lt", "le", "gt", "ge"))
    logical_not_, logical_and_, logical_or_ = map(_in_place, ("logical_not", "logical_and", "logical_or"))
    masked_fill_, masked_scatter_, tril_, triu_ = map(_in_place, ("masked_fill", "masked_scatter", "tril", "triu"))
    scatter_, scatter_add_, scatter_reduce_ = map(_in_place, ("scatter", "scatter_add", "scatter_reduce"))
    index_add_, index_copy_, index_fill_ = map(_in_place, ("index_add", "index_copy", "index_fill"))
    index_reduce_, cumsum_, erfinv_, renorm_ = map(_in_place, ("index_reduce", "cumsum", "erfinv", "renorm"))
    squeeze_, unsqueeze_, transpose_, t_ = map(_reshaping, ("squeeze", "unsqueeze", "transpose", "t"))

    def fill_diagonal_(self, fill_value: float) -> Self:
        return self.masked_fill_(self._above_diagonal() == 0, fill_value)

    def zero_(self) -> Self:
        return self.copy_(0)

    def fill_(self, value: Self | float) -> Self:
        return self.copy_(value)

    def copy_(self, source: object, non_blocking: bool = False) -> Self:
        """Overwrite the values with a tensor, array or number, which is broadcast and converted."""
        source = self._as_operand(source)
        if modes.grad_enabled and (self.requires_grad or getattr(source, "requires_grad", False)):
            self._become(self._apply("overwrite", source, index=(...,)))
        else:
            self._write(source)
        return self

    def _change(self, compute: Callable[[], Self]) -> Self:
        with using(half=modes.half if self.dtype in dtypes.HALVES else None):  # float32 must keep its digits
            result = compute()
        if result.shape != self.shape:
            raise ShapeError(f"a result of shape {result.shape} cannot be written to a tensor of shape {self.shape}")
        if dtypes.is_float(result.dtype) and not dtypes.is_float(self.dtype):
            raise ShapeError(f"a {result.dtype} result cannot be written to a tensor of {self.dtype}")
        if result.requires_grad or _is_recorded_and_unshared(self):
            self._become(result.to(self.dtype))
        else:
            self._write(result)
        return self

    def _bases(self) -> list[InPlaceMethods]:
        """This tensor, the one that it is a view of, and so on."""
        return [self, *(self.viewed.base._bases() if self.viewed else ())]

    def _write(self, values: Self | float) -> None:
        chain = self._bases()
        if modes.recorder and chain[-1].read_as_copy:
            raise HostReadError("it writes in place to the source or the result of contiguous(): use clone()")
        with using(grad_enabled=False, half=None):
            self._apply("assign", values)
            for tensor in chain:
                if tensor.half_copy is not None:
                    tensor._wrap(tensor.half_copy)._apply("assign", tensor)
                base, _, shared = tensor.viewed or (None, None, None)
                if (
                    base is not None
                    and shared
                    and (isinstance(tensor.array, Spec) or not overlaps(tensor.array, base.array))
                ):
                    base._apply("assign", tensor.reshape(base.shape))

    def _become(self, result: InPlaceMethods) -> None:
        if self.requires_grad and self.origin is None and not isinstance(self.array, Spec):
            raise RuntimeError("a leaf tensor that requires a gradient can change in place only in fastnn.no_grad()")
        if self.viewed and self.viewed.op and self.viewed.shared is not False:
            self.viewed.base._become(_in_base(self.viewed, result))
        if modes.recorder:
            _rename(self, result)
        self.array, self.origin, self.requires_grad = result.array, result.origin, result.requires_grad
        self.half_copy = None


def _in_base(viewed: Viewed, values: InPlaceMethods) -> InPlaceMethods:
    """What the base of a view holds once the view holds `values`."""
    base, op, _ = viewed
    if op.name == "slice":
        return base._apply("overwrite", values, index=op.index)
    if op.name == "expand":
        raise ShapeError("an expanded tensor cannot be written to: clone it first")
    return values.permute(inverse(op.order)) if op.name == "permute" else values.reshape(base.shape)


def _is_recorded_and_unshared(tensor: InPlaceMethods) -> bool:
    """Then nothing can tell a write from a new value, and a new value does not stand in the way of fusion."""
    if not modes.recorder or tensor.requires_grad or tensor.viewed:
        return False
    nodes = modes.recorder.nodes
    shared = [node.inputs[0] for node in nodes if hasattr(node.op, "view") or node.op.name == "detach"]
    return _is_made_by(nodes, tensor) and not any(tensor is each for each in shared)


def _is_made_by(nodes: list[Any], tensor: InPlaceMethods) -> bool:
    return any(tensor is output for node in nodes for output in node.outputs)


def _rename(tensor: InPlaceMethods, result: InPlaceMethods) -> None:
    """In the recorded ops, let a stand-in be what `tensor` has been so far, and `tensor` be `result`."""
    assert modes.recorder
    nodes = modes.recorder.nodes
    if not _is_made_by(nodes, tensor):
        raise HostReadError("it writes a value that has a gradient into an input or a buffer: use detach(), or `=`")
    names = {id(tensor): copy.copy(tensor), id(result): tensor}
    for node in nodes:
        node.inputs = [names.get(id(value), value) for value in node.inputs]
        node.outputs = [names.get(id(value), value) for value in node.outputs]
