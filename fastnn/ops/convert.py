"""Ops that change where or how a tensor is held, and not its values."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastnn.core import arrays, dtypes
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, backend_of, get_backend
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.modes import modes
from fastnn.core.op import Op, Spec, register
from fastnn.core.tensor import check_dtype
from fastnn.errors import HostReadError
from fastnn.ops.shape import broadcasts_to


@register
@dataclass(frozen=True)
class Cast(Op):
    name = "cast"
    float32_inputs = (0,)
    dtype: dtypes.DType

    def infer(self, x: Array) -> Spec:
        check_dtype(self.dtype, backend_of(x))
        return Spec(x.shape, self.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        return arrays.pointwise(arrays.ROUNDED, x, dtype=self.dtype)

    def backward(self, ctx: Context, g: Array) -> Array:
        return g

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(dtypes.float64), (3, 8))
        yield Case(cls(dtypes.float32), Integers((3, 8), 256, dtypes.uint8))


@register
@dataclass(frozen=True)
class Transfer(Op):
    name = "transfer"
    device: str

    def infer(self, x: Spec) -> Spec:
        if modes.recorder:
            raise HostReadError("it moves a tensor between devices: make the tensor with device=x.device")
        check_dtype(x.dtype, get_backend(self.device))
        return Spec(x.shape, x.dtype, get_backend(self.device))

    def forward(self, ctx: Context, x: Array) -> Array:
        return get_backend(self.device).upload(backend_of(x).download(x))

    def backward(self, ctx: Context, g: Array) -> Array:
        return backend_of(ctx.inputs[0]).upload(backend_of(g).download(g))

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls("cpu"), (3, 4))


@register
@dataclass(frozen=True)
class Detach(Op):
    name = "detach"
    differentiable_outputs = 0

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array) -> Array:
        return x

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), Floats((3, 4), grad=False))


@register
@dataclass(frozen=True)
class Assign(Op):
    """`copy_`, as a recorded step holds it."""

    name = "assign"
    float32_inputs = (0, 1)
    differentiable_outputs = 0

    def infer(self, x: Spec, values: Spec | float) -> Spec:
        shape = getattr(values, "shape", ())
        self.require(broadcasts_to(shape, x.shape), f"{shape} cannot be copied into {x.shape}")
        return Spec(x.shape, x.dtype)

    def forward(self, ctx: Context, x: Array, values: Array | float) -> Array:
        return arrays.assign(x, values)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), Floats((3, 4), grad=False), Floats((4,), grad=False))
