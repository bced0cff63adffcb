"""Calling a module, with the functions that watch or change what goes in and out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastnn.core.hooks import RemovableHandle
from fastnn.core.modes import modes
from fastnn.core.tensor import Tensor
from fastnn.ops.user_function import Function, FunctionCtx

Hook = Callable[..., Any]
Gradients = tuple[Tensor | None, ...]


class HookMethods:
    forward: Any

    def _invoke(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "_hooks" not in vars(self):
            return self._invoke(*args, **kwargs)
        for hook, with_kwargs in self._listed("before"):
            if with_kwargs:
                args, kwargs = hook(self, args, kwargs) or (args, kwargs)
            elif (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        backward_hooks = [hook for hook, _ in self._listed("backward")] if modes.grad_enabled else []
        watch = _BackwardWatch(self, backward_hooks, args) if backward_hooks else None
        args = watch.inputs() if watch else args
        result = self._invoke(*args, **kwargs)
        for hook, with_kwargs in self._listed("after"):
            changed = hook(self, args, kwargs, result) if with_kwargs else hook(self, args, result)
            result = result if changed is None else changed
        return watch.outputs(result) if watch else result

    def _listed(self, when: str) -> list[tuple[Hook, bool]]:
        return list(vars(self)["_hooks"].get(when, {}).values())

    def _add_hook(self, when: str, hook: Hook, prepend: bool, with_kwargs: bool) -> RemovableHandle[tuple[Hook, bool]]:
        return RemovableHandle(vars(self).setdefault("_hooks", {}).setdefault(when, {}), (hook, with_kwargs), prepend)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle[tuple[Hook, bool]]:
        """`hook(module, args)` runs before `forward`. What it returns, unless None, replaces the arguments."""
        return self._add_hook("before", hook, prepend, with_kwargs)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle[tuple[Hook, bool]]:
        """`hook(module, args, output)` runs after `forward`. What it returns, unless None, replaces the output."""
        return self._add_hook("after", hook, prepend, with_kwargs)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle[tuple[Hook, bool]]:
        """`hook(module, grad_input, grad_output)`. What it returns, unless None, replaces `grad_input`."""
        return self._add_hook("backward", hook, prepend, False)


class _Tap(Function):
    """Hands tensors on as they are, and their gradients through `on_gradients`."""

    @staticmethod
    def forward(ctx: FunctionCtx, on_gradients: Hook, *tensors: Tensor) -> tuple[Tensor, ...]:
        vars(ctx)["on_gradients"] = on_gradients
        return tensors

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> Gradients:
        return None, *vars(ctx)["on_gradients"](gradients)


def _tapped(values: Sequence[object], on_gradients: Callable[[Gradients], Gradients]) -> tuple[object, ...]:
    """`on_gradients` sees one gradient for each value, None for those that have none."""
    places, count = [place for place, each in enumerate(values) if getattr(each, "requires_grad", False)], len(values)

    def for_all(gradients: Iterable[Tensor]) -> list[Tensor | None]:
        results = on_gradients(tuple(map(dict(zip(places, gradients, strict=True)).get, range(count))))
        return [results[place] for place in places]

    tapped = dict(zip(places, _Tap.apply(for_all, *(values[place] for place in places)), strict=True))
    return tuple(tapped.get(place, each) for place, each in enumerate(values))


class _BackwardWatch:
    """One call of a module that has backward hooks."""

    def __init__(self, module: HookMethods, hooks: Sequence[Hook], args: Sequence[object]) -> None:
        self.module, self.hooks, self.args = module, hooks, args
        self.untracked = () if any(getattr(each, "requires_grad", False) for each in args) else (None,) * len(args)
        self.grad_output: Gradients = ()

    def inputs(self) -> tuple[object, ...]:
        args, self.args = self.args, ()
        return _tapped(args, self._call_hooks)

    def outputs(self, result: object) -> object:
        tapped = _tapped(result if isinstance(result, tuple) else (result,), self._keep)
        return tapped if isinstance(result, tuple) else tapped[0]

    def _keep(self, grad_output: Gradients) -> Gradients:
        self.grad_output = grad_output
        if self.untracked:  # no gradient will reach the inputs, so this is the time
            self._call_hooks(self.untracked)
        return grad_output

    def _call_hooks(self, grad_input: Gradients) -> Gradients:
        for hook in self.hooks:
            grad_input = hook(self.module, grad_input, self.grad_output) or grad_input
        return grad_input
