"""`autograd.Function`: an op whose forward and backward passes the user writes on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from fastnn.core import arrays, random
from fastnn.core.autograd import Context
from fastnn.core.backend import Array, backend_of
from fastnn.core.modes import modes, using
from fastnn.core.op import Op, Spec
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.ops.shape import broadcasts_to


class FunctionCtx:
    """What `forward` leaves for `backward`. Anything may be set on it."""

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()
        self.materialize_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *args: Tensor) -> None:
        self.non_differentiable = args

    def set_materialize_grads(self, value: bool) -> None:
        """Whether an output that got no gradient gets zeros, or else None."""
        self.materialize_grads = value


class Function:
    """Subclass it with static methods `forward(ctx, *args)` and `backward(ctx, *gradients)`, and call `apply`.

    With a `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    forward: Any
    backward: Any
    setup_context: Any = None

    @classmethod
    def apply(cls, *args: object) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not modes.grad_enabled or not any(each.requires_grad for each in tensors):
            return _forward(cls, FunctionCtx([False] * len(args)), args)
        call = _Call(cls, args)
        if modes.recorder or any(isinstance(each.array, Spec) for each in tensors):
            call.first_site = random.sites_used()
            with using(recorder=None):  # to learn the results' shapes
                call.run([Spec(each.shape, each.dtype, each.backend) for each in tensors], [True] * len(tensors))
        outputs = iter(apply(call, *tensors))
        results = [next(outputs) if isinstance(each, Spec) else each for each in call.results]
        results = [each.detach() if place in call.constant else each for place, each in enumerate(results)]
        return tuple(results) if call.several else results[0]


def _forward(function: type[Function], ctx: FunctionCtx, args: Sequence[object]) -> Any:
    with using(grad_enabled=False):
        if function.setup_context is None:
            return function.forward(ctx, *args)
        result = function.forward(*args)
        function.setup_context(ctx, tuple(args), result)
        return result


class _Call(Op):
    """Its inputs are the tensors among the arguments, and its outputs those among the results."""

    first_site: int | None = None  # of the random numbers that it drew when it was recorded

    def __init__(self, function: type[Function], args: Sequence[object]) -> None:
        self.function = function
        self.places = [place for place, each in enumerate(args) if isinstance(each, Tensor)]
        self.args = [None if isinstance(each, Tensor) else each for each in args]
        self.results: list[Any] = []  # with a Spec for each tensor
        vars(self).update(name=function.__name__, float32_inputs=range(len(args)), differentiable_outputs=None)

    def run(self, inputs: Sequence[Array | Spec], needs: Sequence[bool]) -> tuple[FunctionCtx, list[Tensor]]:
        given, needed = dict(zip(self.places, inputs, strict=True)), dict(zip(self.places, needs, strict=True))
        args = [Tensor(given[place]) if place in given else each for place, each in enumerate(self.args)]
        own = FunctionCtx([needed.get(place, False) for place in range(len(args))])
        result = _forward(self.function, own, args)
        self.several = isinstance(result, tuple)
        results = result if self.several else (result,)
        self.results = [Spec(x.shape, x.dtype, x.backend) if isinstance(x, Tensor) else x for x in results]
        self.constant = {place for place, x in enumerate(results) if any(x is each for each in own.non_differentiable)}
        return own, [each for each in results if isinstance(each, Tensor)]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(each for each in self.results if isinstance(each, Spec))

    def forward(self, ctx: Context, *inputs: Array) -> tuple[Array, ...]:
        with nullcontext() if self.first_site is None else random.from_site(self.first_site):
            own, outputs = self.run(inputs, ctx.needs)
        ctx.save(own, [each.array for each in own.saved_tensors if each is not None])  # so that a write is noticed
        return tuple(each.array for each in outputs)

    def backward(self, ctx: Context, *gradients: Array | None) -> tuple[Array | None, ...]:
        own, arriving = ctx.saved[0], iter(gradients)

        def given(result: object) -> Tensor | None:
            if not isinstance(result, Spec) or ((g := next(arriving)) is None and not own.materialize_grads):
                return None
            return Tensor(arrays.assign(backend_of(result).empty(result.shape, result.dtype), 0 if g is None else g))

        with using(grad_enabled=False):
            found = self.function.backward(own, *map(given, self.results))
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self.args):
            raise RuntimeError(
                f"{self.name}.backward must return {len(self.args)} gradients or Nones, not {len(found)}"
            )
        for place, spec in zip(self.places, ctx.inputs, strict=True):
            if found[place] is not None and not broadcasts_to(spec.shape, found[place].shape):
                raise ShapeError(
                    f"{self.name}.backward returned shape {found[place].shape} for an input of shape {spec.shape}"
                )
        return tuple(None if found[place] is None else found[place].array for place in self.places)
