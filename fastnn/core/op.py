"""The op registry. One entry holds all there is to know of an op, so none can exist unchecked."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

from fastnn.core.backend import Array, Backend, Shape
from fastnn.core.dtypes import DType
from fastnn.errors import ShapeError

if TYPE_CHECKING:
    from fastnn.core.cases import Case
    from fastnn.core.tensor import Tensor


@dataclass(frozen=True)
class Spec:
    """An array without its values. Tensors hold one, with its backend, while a step is recorded."""

    shape: Shape
    dtype: DType
    backend: Backend | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Op:
    """A frozen dataclass whose fields are the op's settings. Its inputs are arrays, numbers or None.

    `infer(*inputs)` checks the inputs, by shape and dtype alone, and returns a `Spec` for each output.
    `forward(ctx, *inputs)` returns the outputs. It is made of kernels, so it serves every device.
    `backward(ctx, *gradients)` takes a gradient, or None, for each output and returns one for each input.
    Trailing Nones may be left out, and broadcasts and dtypes are put right for it. It never writes to a
    gradient that it was given.
    """

    name: ClassVar[str]
    # Under autocast, float32 inputs are converted if the op asks for it or another input is 16-bit...
    autocast: ClassVar[bool] = False
    # ...except those at these positions.
    float32_inputs: ClassVar[tuple[int, ...]] = ()
    # Outputs past this many have no gradient. Integer outputs never have one.
    differentiable_outputs: ClassVar[int] = 1

    infer: Callable[..., Spec | tuple[Spec, ...]]
    forward: Callable[..., Array | tuple[Array, ...]]
    backward: Callable[..., Array | tuple[Array | None, ...] | None]

    @property
    def gradient_terms(self) -> int:
        """Above 1, `backward` takes each gradient as a tuple of up to this many terms, and adds them."""
        return 1

    @classmethod
    def cases(cls) -> Iterator[Case]:
        """Small calls, for `gradcheck` and for parity between devices."""
        raise NotImplementedError(f"the op {cls.name} has no cases")

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        """Calls large enough to fill a GPU, for `bench --ops`."""
        return iter(())

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise ShapeError(f"{self.name}: {problem}")


class FusedOp(Op):
    """An op that does the work of several. `plain(*tensors)` is those several: its test oracle."""

    plain: Callable[..., Tensor | tuple[Tensor, ...]]


class _Registry(dict[str, type[Op]]):
    def __missing__(self, name: str) -> type[Op]:
        """A tensor may come before the ops, as when a process starts by unpickling one."""
        importlib.import_module("fastnn.ops")
        if name not in self:
            raise KeyError(name)
        return self[name]


OPS = _Registry()

OpType = TypeVar("OpType", bound=type[Op])


def register(op: OpType) -> OpType:
    if op.name in OPS:
        raise ValueError(f"an op named {op.name} is already registered")
    OPS[op.name] = op
    return op
