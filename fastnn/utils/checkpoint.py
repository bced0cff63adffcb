"""Activation checkpointing in a plain loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from fastnn import autograd
from fastnn.core import random, trees
from fastnn.core.modes import modes, using
from fastnn.core.tensor import Tensor
from fastnn.ops.user_function import Function, FunctionCtx

Result = TypeVar("Result")
Gradients = Sequence[Tensor | None]


def checkpoint(
    function: Callable[..., Result],
    *args: object,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: object,
) -> Result:
    """Keep only `function`'s inputs, and run it again in the backward pass, with the same random numbers.

    In a compiled step it is a plain call: there the compiler chooses what to keep, and has `recompute`.
    """
    if not modes.grad_enabled or modes.recorder or modes.kernel_recorder:
        return function(*args, **kwargs)
    inputs, site = trees.leaves((args, kwargs), Tensor), random.sites_used()
    same_modes = using(grad_enabled=True, half=modes.half, random_stream=modes.random_stream)
    twins = [Tensor(each.array, each.requires_grad) for each in inputs]  # the inner graph stops at these

    def run() -> tuple[Result, list[Tensor]]:
        remaining = iter(twins)
        given, named = trees.mapped(lambda _: next(remaining), (args, kwargs), Tensor)
        result = function(*given, **named)
        return result, [each for each in trees.leaves(result, Tensor) if each.requires_grad]

    result, outputs = run()
    leaves = autograd.leaves_of(outputs)
    originals = dict(zip(twins, inputs, strict=True))

    def gradients(arriving: Gradients) -> Gradients:
        with same_modes, random.from_site(site), ExitStack() as undo:
            for leaf in leaves:  # its hooks run once, in the outer pass
                undo.callback(setattr, leaf, "_gate", leaf._gate)
                leaf._gate = None
            return autograd.grad(run()[1], leaves, arriving, retain_graph=True, allow_unused=True)

    values = [Tensor(each.array) for each in outputs]
    linked = iter(_Recomputed.apply(gradients, values, *(originals.get(each, each) for each in leaves)))
    return trees.mapped(lambda each: next(linked) if each.requires_grad else each, result, Tensor)


class _Recomputed(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, gradients: object, values: list[Tensor], *read: Tensor) -> tuple[Tensor, ...]:
        vars(ctx)["gradients"], results = gradients, tuple(values)
        values.clear()  # the call keeps its arguments, and must not keep its results
        ctx.save_for_backward(*read)
        return results

    @staticmethod
    def backward(ctx: FunctionCtx, *arriving: Tensor) -> Gradients:
        return None, None, *vars(ctx)["gradients"](arriving)
