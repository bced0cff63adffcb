"""A tensor's part in autograd: its gradient, its hooks, and `backward`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, cast

from fastnn.core import arrays, autograd, dtypes, hooks, overlap
from fastnn.core.arrays import Destination
from fastnn.core.autograd import Output
from fastnn.core.backend import Array, Backend
from fastnn.core.inplace import Viewed
from fastnn.core.modes import modes, using
from fastnn.core.op import Op, Spec
from fastnn.core.sampling import SamplingMethods
from fastnn.errors import HostReadError, ShapeError


class GradientMethods(SamplingMethods):
    grad_buffer: Array | None
    _grad: Self | None
    _gate: hooks.Gate | None = None  # of a leaf with hooks
    _views: weakref.WeakValueDictionary[int, Self] | None = None  # of a gradient in an optimizer's buffer

    if TYPE_CHECKING:

        @property
        def backend(self) -> Backend: ...

    @property
    def grad(self) -> Self | None:
        return self._grad

    @grad.setter
    def grad(self, gradient: Self | None) -> None:
        dropped = weakref.ref(self._grad) if self._grad is not None and self._grad._views is not None else None
        self._grad = gradient
        kept = dropped() if dropped else None
        if kept is not None and kept is not gradient:  # the user holds it, and the buffer will be written again
            kept._move_out()

    def _move_out(self) -> None:
        """Give this tensor, and the views of it, memory of their own."""
        self.array = arrays.assign(arrays.empty_like(shared := self.array), self.array)
        for view in list(self._views.values()) if self._views else ():
            if view.viewed and not modes.kernel_recorder and overlap.overlaps(view.array, shared):
                base, op, _ = view.viewed
                view.array = op.view(base.array) if op else base.array
        self._views = None

    def _mark_as_view(self, base: Self, op: Op | None) -> None:
        self.viewed = Viewed(base, op)
        if base._views is not None:
            self._views = base._views
            self._views[id(self)] = self

    @property
    def grad_fn(self) -> Op | None:
        return None if self.origin is None else self.origin.context.op

    @property
    def is_leaf(self) -> bool:
        return self.origin is None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and not dtypes.is_float(self.dtype):
            raise ShapeError(f"only floating-point tensors have gradients, and this one is {self.dtype}")
        self.requires_grad = requires_grad
        return self

    def backward(
        self, gradient: Self | None = None, retain_graph: bool | None = False, create_graph: bool = False
    ) -> None:
        if create_graph:
            raise NotImplementedError("create_graph: fastnn has no gradients of gradients")
        if modes.recorder:
            modes.recorder.flush()
        if not self.requires_grad:
            raise RuntimeError("backward: this tensor depends on no tensor that requires a gradient")
        if gradient is None:
            if self.numel() != 1:
                raise RuntimeError(f"backward needs a gradient argument for a tensor of shape {self.shape}")
            seed = arrays.assign(arrays.empty_like(self.array), 1)
        elif gradient.shape != self.shape or gradient.backend is not self.backend:
            raise ShapeError(f"backward: the gradient must have shape {self.shape} and be on {self.device}")
        else:
            seed = arrays.cast(gradient.array, self.dtype)
        if self.origin is None:
            arrays.store(self.gradient_destination(), seed)
        else:
            autograd.backward(self.origin, seed, bool(retain_graph))

    def gradient_destination(self) -> Destination:
        if self.grad is not None:
            return Destination(self.grad.array, add=True)
        self._grad = self._wrap(arrays.empty_like(self.array) if self.grad_buffer is None else self.grad_buffer)
        if self.grad_buffer is not None:
            self._grad._views = weakref.WeakValueDictionary()
        return Destination(self._grad.array)

    def register_hook(self, hook: Callable[[Self], Self | None]) -> hooks.RemovableHandle[hooks.GradientHook]:
        """`hook(gradient)` is called in each backward pass. What it returns, unless None, replaces the gradient."""
        if isinstance(self.array, Spec):
            raise HostReadError("it puts a hook on a gradient in its forward pass")
        if not self.requires_grad:
            raise RuntimeError("a hook needs a tensor that requires a gradient")

        def on_arrays(gradient: Array) -> Array:
            with using(grad_enabled=False, half=None):
                result = hook(self._wrap(gradient))
            if result is not None and result.shape != gradient.shape:
                raise ShapeError(f"a hook returned shape {result.shape} for a gradient of shape {gradient.shape}")
            return gradient if result is None else arrays.cast(result.array, gradient.dtype)

        if self.origin is None and self._gate is None:
            self._gate = hooks.Gate(self, Spec(self.shape, self.dtype, self.backend))
        return hooks.add_hook(cast(Output, self._source()), on_arrays)

    def retain_grad(self) -> None:
        """Give this tensor a `grad` too, as a leaf has."""
        if self.origin is not None or not self.requires_grad or isinstance(self.array, Spec):
            own = weakref.ref(self)

            def keep(gradient: Self) -> None:
                if (tensor := own()) is not None:
                    arrays.store(tensor.gradient_destination(), gradient.array)

            self.register_hook(keep)

    def _source(self) -> Output | Self | None:
        """Where an op that reads this tensor sends its gradient."""
        if not self.requires_grad:
            return None
        if self.origin is None and self._gate is not None:
            self._gate.inputs = [Spec(self.shape, self.dtype, self.backend)]  # it may have been moved since
            return Output(self._gate, 0)
        return self if self.origin is None else self.origin
