"""Functions that see, and may replace, a gradient on its way back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Self, TypeVar

from fastnn.core import arrays
from fastnn.core.autograd import Context, Leaf, Output
from fastnn.core.backend import Array
from fastnn.core.op import Op, Spec

Hook = TypeVar("Hook")
GradientHook = Callable[[Array], Array]


class RemovableHandle(Generic[Hook]):
    """Adds `hook` to `hooks` until `remove`, or until the end of a `with` block."""

    def __init__(self, hooks: dict[RemovableHandle[Hook], Hook], hook: Hook, prepend: bool = False) -> None:
        self.hooks, later = hooks, dict(hooks) if prepend else {}
        hooks[self] = hook
        for handle in later:
            hooks[handle] = hooks.pop(handle)

    def remove(self) -> None:
        self.hooks.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _Hooked(Op):
    """Takes an op's place in one call's context, and runs the hooks of each output before that op's backward pass."""

    def __init__(self, op: Op, outputs: int) -> None:
        self.op = op
        self.hooks: list[dict[RemovableHandle[GradientHook], GradientHook]] = [{} for _ in range(outputs)]
        vars(self).update(name=op.name, differentiable_outputs=op.differentiable_outputs)

    def backward(self, ctx: Context, *gradients: Array) -> Array | tuple[Array | None, ...] | None:
        hooked = []
        for gradient, hooks in zip(gradients, self.hooks, strict=False):
            for hook in list(hooks.values()) if gradient is not None else ():
                gradient = hook(arrays.pointwise(arrays.IDENTITY, gradient))  # a copy: the hook may write to it
            hooked.append((gradient,) if gradient is not None and self.op.gradient_terms > 1 else gradient)
        return self.op.backward(ctx, *hooked)


def add_hook(output: Output, hook: GradientHook) -> RemovableHandle[GradientHook]:
    context = output.context
    if not isinstance(context.op, _Hooked):
        context.op = _Hooked(context.op, context.output_count)
    return RemovableHandle(context.op.hooks[output.position], hook)


class _Accumulate(Op):
    name = "accumulate"

    def backward(self, ctx: Context, g: Array) -> Array:
        return g


class Gate(Context):
    """Stands before a leaf that has hooks, so that they see the sum over all its uses. It serves every pass."""

    def __init__(self, leaf: Leaf, spec: Spec) -> None:
        super().__init__(_Accumulate(), [leaf], [spec])

    @property
    def saved(self) -> tuple[()]:
        return ()

    @saved.setter
    def saved(self, values: object) -> None:
        """There is nothing to let go after a backward pass."""
