"""In-place methods and operators.

Where no gradient is involved they write to the tensor's memory. Where one is, memory stays as it was, since a
backward pass may need it: the tensor, and any that it is a view of, take on the result instead.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from fastnn.core import dtypes
from fastnn.core.backend import inverse
from fastnn.core.modes import modes, using
from fastnn.core.op import Spec
from fastnn.core.overlap import overlaps
from fastnn.errors import HostReadError, ShapeError


class Viewed(NamedTuple):
    """Where a view came from."""

    base: Any
    op: Any  # None for `detach`
    shared: bool | None = None  # True where PyTorch always shares memory and we may not; False for the reverse


def _in_place(name: str) -> Any:
    return lambda self, *args, **kwargs: self._change(lambda: getattr(self, name)(*args, **kwargs))


def _drawn(name: str) -> Any:
    """`rand` takes the two ends of its range, and `randn` a mean and a standard deviation."""

    def fill(self: Any, first: float = 0.0, second: float = 1.0) -> Any:
        noise = self._noise(name)
        return self.copy_(noise * (second - first if name == "rand" else second) + first)

    return fill


class InPlaceMethods:
    array: Any
    shape: Any
    dtype: Any
    origin: Any
    half_copy: Any
    requires_grad: bool
    viewed: Viewed | None = None
    read_as_copy = False  # a recorded contiguous() shares its memory, where PyTorch's would have copied it
    _apply: Any
    _as_operand: Any
    _noise: Any

    add_ = __iadd__ = _in_place("add")
    sub_ = __isub__ = _in_place("sub")
    mul_ = __imul__ = _in_place("mul")
    div_ = __itruediv__ = _in_place("div")
    pow_ = __ipow__ = _in_place("pow")
    __iand__ = _in_place("__and__")
    __ior__ = _in_place("__or__")
    __ifloordiv__ = _in_place("__floordiv__")
    __imod__ = _in_place("__mod__")
    addcmul_ = _in_place("addcmul")
    addcdiv_ = _in_place("addcdiv")
    lerp_ = _in_place("lerp")
    clamp_ = _in_place("clamp")
    masked_fill_ = _in_place("masked_fill")
    relu_ = _in_place("relu")
    sqrt_ = _in_place("sqrt")
    uniform_ = _drawn("rand")
    normal_ = _drawn("randn")

    def zero_(self) -> Self:
        return self.copy_(0)

    def fill_(self, value: Any) -> Self:
        return self.copy_(value)

    def copy_(self, source: Any) -> Self:
        """Overwrite the values with a tensor, array or number, which is broadcast and converted."""
        source = self._as_operand(source)
        if modes.grad_enabled and (self.requires_grad or getattr(source, "requires_grad", False)):
            self._become(self._apply("overwrite", source, index=(...,)))
        else:
            self._write(source)
        return self

    def _change(self, compute: Callable[[], Any]) -> Self:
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

    def _bases(self) -> list[Any]:
        """This tensor, the one that it is a view of, and so on."""
        return [self, *(self.viewed.base._bases() if self.viewed else ())]

    def _write(self, values: Any) -> None:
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

    def _become(self, result: Any) -> None:
        if self.requires_grad and self.origin is None and not isinstance(self.array, Spec):
            raise RuntimeError("a leaf tensor that requires a gradient can change in place only in fastnn.no_grad()")
        if self.viewed and self.viewed.op and self.viewed.shared is not False:
            self.viewed.base._become(_in_base(self.viewed, result))
        if modes.recorder:
            _rename(self, result)
        self.array, self.origin, self.requires_grad = result.array, result.origin, result.requires_grad
        self.half_copy = None


def _in_base(viewed: Viewed, values: Any) -> Any:
    """What the base of a view holds once the view holds `values`."""
    base, op, _ = viewed
    if op.name == "slice":
        return base._apply("overwrite", values, index=op.index)
    if op.name == "expand":
        raise ShapeError("an expanded tensor cannot be written to: clone it first")
    return values.permute(inverse(op.order)) if op.name == "permute" else values.reshape(base.shape)


def _is_recorded_and_unshared(tensor: Any) -> bool:
    """Then nothing can tell a write from a new value, and a new value does not stand in the way of fusion."""
    if not modes.recorder or tensor.requires_grad or tensor.viewed:
        return False
    nodes = modes.recorder.nodes
    shared = [node.inputs[0] for node in nodes if hasattr(node.op, "view") or node.op.name == "detach"]
    return _is_made_by(nodes, tensor) and not any(tensor is each for each in shared)


def _is_made_by(nodes: Any, tensor: Any) -> bool:
    return any(tensor is output for node in nodes for output in node.outputs)


def _rename(tensor: Any, result: Any) -> None:
    """In the recorded ops, let a stand-in be what `tensor` has been so far, and `tensor` be `result`."""
    nodes = modes.recorder.nodes
    if not _is_made_by(nodes, tensor):
        raise HostReadError("it writes a value that has a gradient into an input or a buffer: use detach(), or `=`")
    names = {id(tensor): copy.copy(tensor), id(result): tensor}
    for node in nodes:
        node.inputs = [names.get(id(value), value) for value in node.inputs]
        node.outputs = [names.get(id(value), value) for value in node.outputs]
