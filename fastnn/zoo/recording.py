"""What the user's own `forward` may do that a recording of it would get wrong in silence."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastnn import nn
from fastnn.core.modes import modes
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError, UserError
from fastnn.step.trace import is_symbolic

_KEY = ("model", "file")
Attributes = dict[nn.Module, dict[str, Any]]


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[Attributes]:
    """A tensor that a recording leaves behind, such as a cached mask, has no values."""
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        yield before
    finally:
        for module, attributes in before.items():
            vars(module).update(attributes)
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]


class Watched:
    """Takes the place of a model's `forward`. It does nothing more, except while the model is recorded."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.forward: Callable[..., Any] = model.forward
        self.unrecordable: str | None = None  # kept, since evaluation may read what only training changes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if modes.recorder is None:
            return self.forward(*args, **kwargs)
        first_node, generators = len(modes.recorder.nodes), _generators(self.model)
        with attributes_restored(self.model) as before:
            result = self.forward(*args, **kwargs)
            changes = list(_changes(before))
        for module, name, _, _ in changes:
            if name in vars(module).get("_buffers", {}):
                raise UserError(
                    f"{type(module).__name__}.forward assigns to the buffer `{name}`, which must stay one tensor: "
                    f"write self.{name}.copy_(...) inside fastnn.no_grad()",
                    _KEY,
                )
        owned = set(self.model.parameters())
        for value in (value for node in modes.recorder.nodes[first_node:] for value in node.inputs):
            if _is_weight(value) and value not in owned:
                raise UserError(
                    f"`forward` uses a weight of shape {value.shape} that would be neither trained nor saved: "
                    "make its layer in __init__, as an attribute",
                    _KEY,
                )
        for module, name, old, new in changes:
            if isinstance(old, int | float) and isinstance(new, int | float) and new != old:
                self.unrecordable = f"it changes the number {type(module).__name__}.{name}: use a buffer and copy_"
        if _generators(self.model) != generators:
            self.unrecordable = "it draws from Python's or NumPy's generator: use fastnn.rand, which also repeats"
        if self.unrecordable:
            raise HostReadError(self.unrecordable)
        return result


def watch(model: nn.Module) -> None:
    """Refuse weights that the model holds without owning them, and check each recording of it from now on."""
    owned = set(model.parameters())
    for module in model.modules():
        for name, value in vars(module).items():
            if not isinstance(value, nn.Module) and any(weight not in owned for weight in _weights_in(value)):
                mend = "nn.Parameter" if isinstance(value, Tensor) else "nn.ModuleList, nn.ModuleDict or attributes"
                raise UserError(
                    f"{type(module).__name__}.{name} is a plain {type(value).__name__}, so its weights would be "
                    f"neither trained nor saved: use {mend}",
                    _KEY,
                )
    if hasattr(model, "forward") and not isinstance(model.forward, Watched):
        model.forward = Watched(model)


def unwatch(model: nn.Module) -> None:
    """Hand a module back to its owner as it was."""
    if isinstance(watched := vars(model).get("forward"), Watched):
        del model.forward
        if getattr(model, "forward", None) != watched.forward:
            model.forward = watched.forward


def _is_weight(value: Any) -> bool:
    is_stored = isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and not is_symbolic(value))
    return is_stored and value.requires_grad


def _weights_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, nn.Module):
        yield from filter(_is_weight, value.parameters())
    elif isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _weights_in(item)
    elif _is_weight(value):
        yield value


def _changes(before: Attributes) -> Iterator[tuple[nn.Module, str, Any, Any]]:
    """Each attribute that was assigned to, with its old value, which may be the class's, and its new one."""
    for module, attributes in before.items():
        for name, value in vars(module).items():
            if value is not (old := attributes.get(name, getattr(type(module), name, None))):
                yield module, name, old, value


def _generators(model: nn.Module) -> bytes:
    """The state of the global generators, and of those that the model holds."""
    kinds = random.Random | np.random.Generator | np.random.RandomState
    held = [value for module in model.modules() for value in vars(module).values() if isinstance(value, kinds)]
    return pickle.dumps([random.getstate(), np.random.get_state(), *held])
