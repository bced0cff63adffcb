"""What the user's own `forward` may do that a recording of it would get wrong in silence."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastnn import nn
from fastnn.core.modes import modes, using
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError, UserError
from fastnn.step.python_state import Change, Snapshot
from fastnn.step.repeatable import ChangingStateError, record_repeatable
from fastnn.step.trace import is_symbolic

_KEY = ("model", "file")


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """A tensor that a recording leaves behind, such as a cached mask, has no values."""
    before = Snapshot([model])
    try:
        yield
    finally:
        before.restore()


class Watched:
    """Takes the place of a model's `forward`. It does nothing more, except while the model is recorded."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.forward: Callable[..., Any] = model.forward
        self.unrecordable: str | None = None  # kept, since evaluation may read what only training changes

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if modes.recorder is None or modes.watching:
            return self.forward(*args, **kwargs)
        if self.unrecordable:
            raise HostReadError(self.unrecordable)
        assert modes.recorder
        nodes, first_node = modes.recorder.nodes, len(modes.recorder.nodes)

        def check(changes: list[Change]) -> None:
            _refuse_assigned_buffers(changes)
            _refuse_stray_weights(self.model, [value for node in nodes[first_node:] for value in node.inputs])

        try:
            with using(watching=True):
                return record_repeatable(lambda: self.forward(*args, **kwargs), [self.model], check)
        except ChangingStateError as reason:
            self.unrecordable = str(reason)
            raise


def _refuse_assigned_buffers(changes: list[Change]) -> None:
    for change in changes:
        name = change.key
        if isinstance(change.holder, nn.Module) and name in vars(change.holder).get("_buffers", {}):
            raise UserError(
                f"{type(change.holder).__name__}.forward assigns to the buffer `{name}`, which must stay one tensor: "
                f"write self.{name}.copy_(...) inside fastnn.no_grad()",
                _KEY,
            )


def _refuse_stray_weights(model: nn.Module, inputs: list[Any]) -> None:
    owned = set(model.parameters())
    for value in inputs:
        if _is_weight(value) and value not in owned:
            raise UserError(
                f"`forward` uses a weight of shape {value.shape} that would be neither trained nor saved: "
                "make its layer in __init__, as an attribute",
                _KEY,
            )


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
