"""`Module` and `Parameter`: what owns weights, and how they are found, moved, saved and loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.backend import get_backend
from fastnn.core.modes import modes, no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError


class Parameter(Tensor):
    """A tensor that a module trains."""

    role = "weight"  # or "norm", which is not decayed, or "table", which Muon leaves to AdamW
    in_base = False  # frozen under adapters, so that checkpoints leave it to the published model's files
    original: np.ndarray | None = None  # for checkpoints: a frozen weight's values, if the device has them rounded

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        super().__init__(data.array, requires_grad)


def blank(shape: Sequence[int], order: Sequence[int] | None = None) -> Tensor:
    """A float32 tensor for an initialiser to fill. Under `shapes_only` it takes no memory."""
    if any(not isinstance(size, int | np.integer) or size < 1 for size in shape):
        raise ShapeError(f"a layer's sizes must be whole numbers of 1 or more, not {tuple(shape)}")
    if modes.shapes_only:
        return Tensor(Spec(tuple(shape), dtypes.float32, get_backend("cpu")))
    return Tensor(arrays.empty_in_order(np.empty(0, np.float32), shape, tuple(order or range(len(shape)))))


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Attributes that are parameters or modules belong to it, as do the buffers that it registers."""

    training = True
    forward: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """A tensor that moves with the module and, if `persistent`, is saved with it, but is not trained."""
        vars(self).setdefault("_buffers", {})[name] = persistent
        setattr(self, name, tensor)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def get_submodule(self, target: str) -> Module:
        return dict(self.named_modules(remove_duplicate=False))[target]

    def add_module(self, name: str, module: Module) -> None:
        setattr(self, name, module)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def named_modules(self, *, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        def walk(module: Module, path: str) -> Iterator[tuple[str, Module]]:
            yield path, module
            for name, child in module.named_children():
                yield from walk(child, _join(path, name))

        return _distinct(walk(self, prefix)) if remove_duplicate else walk(self, prefix)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named(self, wanted: Callable[[Tensor, bool | None], bool]) -> Iterator[tuple[str, Any]]:
        """Tensors for which `wanted(tensor, persistent)` holds. `persistent` is None for all but buffers."""
        for path, module in self.named_modules(remove_duplicate=False):
            buffers = vars(module).get("_buffers", {})
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and wanted(value, buffers.get(name)):
                    yield _join(path, name), value

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        return _distinct(self._named(lambda tensor, _: isinstance(tensor, Parameter)))

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return _distinct(self._named(lambda _, persistent: persistent is not None))

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def state_dict(self) -> dict[str, Tensor]:
        """The live parameters and persistent buffers. A tied parameter comes under each of its names."""
        return dict(self._named(lambda tensor, persistent: isinstance(tensor, Parameter) or bool(persistent)))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy tensors or NumPy arrays in. One name is enough for a tied parameter."""
        own = self.state_dict()
        covered = {id(own[name]) for name in state_dict if name in own}
        missing = [name for name, tensor in own.items() if id(tensor) not in covered]
        # PyTorch's BatchNorm counts its batches, for a cumulative average that ours does not offer.
        unexpected = [name for name in state_dict if name not in own and not name.endswith("num_batches_tracked")]
        if strict and (missing or unexpected):
            raise ValueError(f"the weights do not fit the model: missing {missing}, unexpected {unexpected}")
        shared = [name for name in own if name in state_dict]
        for name in shared:
            if (shape := tuple(state_dict[name].shape)) != own[name].shape:
                raise ShapeError(f"{name} has shape {shape} in the weights and {own[name].shape} in the model")
        with no_grad():
            for name in shared:
                own[name].copy_(state_dict[name])
        return IncompatibleKeys(missing, unexpected)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move in place. `dtype` applies to floating-point tensors alone."""
        if device is not None and not isinstance(device, str):
            device, dtype = None, device
        with no_grad():
            for tensor in [*self.parameters(), *self.buffers()]:
                moved = tensor.to(device, dtype if dtypes.is_float(tensor.dtype) else None)
                if moved is not tensor:
                    tensor.array = moved.array
                    tensor.grad = tensor.half_copy = tensor.grad_buffer = None
        return self

    def cuda(self, device: int | None = None) -> Self:
        return self.to("cuda" if device is None else f"cuda:{device}")

    def cpu(self) -> Self:
        return self.to("cpu")

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def apply(self, fn: Callable[[Module], None]) -> Self:
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.zero_()

    def __repr__(self) -> str:
        plain = bool | int | float | str | tuple
        shown = {name: value for name, value in vars(self).items() if isinstance(value, plain)}
        settings = [f"{name}={value}" for name, value in shown.items() if name != "training" and name[0] != "_"]
        children = "".join(f"\n({name}): {child!r}" for name, child in self.named_children())
        return (
            f"{type(self).__name__}({', '.join(settings)}"
            + children.replace("\n", "\n  ")
            + ("\n)" if children else ")")
        )


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
