"""`Module` and `Parameter`: what owns weights, and how they are found, moved, saved and loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.backend import get_backend
from fastnn.core.device import MemoryFormat, placement
from fastnn.core.dtypes import DTypeLike
from fastnn.core.modes import modes, no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.nn.hooks import HookMethods

T = TypeVar("T")


class Parameter(Tensor):
    """A tensor that a module trains."""

    role = "weight"  # or "norm", which is not decayed, or "table", which Muon leaves to AdamW
    in_base = False  # frozen under adapters, so that checkpoints leave it to the published model's files
    original: np.ndarray | None = None  # for checkpoints: a frozen weight's values, if the device has them rounded

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        super().__init__(data.array, requires_grad)


class Buffer(Tensor):
    """A tensor that becomes a buffer of the module that it is assigned to, as with `register_buffer`."""

    def __init__(self, data: Tensor, *, persistent: bool = True) -> None:
        super().__init__(data.array)
        self.persistent = persistent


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


def _placeable(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(
        self: Module, *args: object, device: str | None = None, dtype: DTypeLike = None, **kwargs: object
    ) -> None:
        init(self, *args, **kwargs)
        if device is not None or dtype is not None:
            self.to(device, dtype)

    return __init__


class Module(HookMethods):
    """Attributes that are parameters or modules belong to it, as do the buffers that it registers."""

    training = True

    def __init_subclass__(cls, **options: object) -> None:
        """Each of our own layers takes `device` and `dtype`, as PyTorch's do."""
        super().__init_subclass__(**options)
        if cls.__module__.startswith("fastnn.nn.") and "__init__" in vars(cls):
            cls.__init__ = _placeable(cls.__init__)  # type: ignore[method-assign]

    if not TYPE_CHECKING:  # a type checker would then let any attribute be set

        def __setattr__(self, name: str, value: object) -> None:
            if isinstance(value, Buffer):
                vars(self).setdefault("_buffers", {})[name] = value.persistent
            super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """A tensor that moves with the module and, if `persistent`, is saved with it, but is not trained."""
        setattr(self, name, tensor)
        vars(self).setdefault("_buffers", {})[name] = persistent

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def get_submodule(self, target: str) -> Module:
        return dict(self.named_modules(remove_duplicate=False))[target]

    def set_submodule(self, target: str, module: Module) -> None:
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        return dict(self.named_parameters(remove_duplicate=False))[target]

    def get_buffer(self, target: str) -> Tensor:
        return dict(self.named_buffers(remove_duplicate=False))[target]

    def add_module(self, name: str, module: Module) -> None:
        setattr(self, name, module)

    register_module = add_module

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, value) for name, value in vars(self).items() if isinstance(value, Module))

    @property
    def _modules(self) -> Mapping[str, Module]:
        """Private in PyTorch too, but many models loop over it."""
        return MappingProxyType(dict(self.named_children()))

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

    def _named(
        self, wanted: Callable[[Tensor, bool | None], bool], prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Tensors for which `wanted(tensor, persistent)` holds. `persistent` is None for all but buffers."""
        for path, module in self.named_modules(prefix=prefix, remove_duplicate=False) if recurse else [(prefix, self)]:
            buffers = vars(module).get("_buffers", {})
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and wanted(value, buffers.get(name)):
                    yield _join(path, name), value

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once, under its first name."""
        named = self._named(lambda tensor, _: isinstance(tensor, Parameter), prefix, recurse)
        return _distinct(named) if remove_duplicate else named

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        named = self._named(lambda _, persistent: persistent is not None, prefix, recurse)
        return _distinct(named) if remove_duplicate else named

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def state_dict(self) -> dict[str, Tensor]:
        """The live parameters and persistent buffers. A tied parameter comes under each of its names."""
        return dict(self._named(lambda tensor, persistent: isinstance(tensor, Parameter) or bool(persistent)))

    def load_state_dict(self, state_dict: Mapping[str, Tensor | np.ndarray], strict: bool = True) -> IncompatibleKeys:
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

    def to(
        self,
        device: Tensor | int | DTypeLike = None,
        dtype: DTypeLike = None,
        non_blocking: bool = False,
        *,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Move in place. `dtype` applies to floating-point tensors alone."""
        device, dtype = placement(device, dtype)
        with no_grad():
            for tensor in [*self.parameters(), *self.buffers()]:
                moved = tensor.to(device, dtype if dtypes.is_float(tensor.dtype) else None)
                if moved is not tensor:
                    tensor.array = moved.array
                    tensor.grad = tensor.half_copy = tensor.grad_buffer = None
        return self

    def cuda(self, device: int | str | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def cpu(self) -> Self:
        return self.to("cpu")

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtypes.bfloat16)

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

    def extra_repr(self) -> str:
        plain = bool | int | float | str | tuple
        shown = {name: value for name, value in vars(self).items() if isinstance(value, plain)}
        return ", ".join(f"{name}={value}" for name, value in shown.items() if name != "training" and name[0] != "_")

    def __repr__(self) -> str:
        children = "".join(f"\n({name}): {child!r}" for name, child in self.named_children())
        return (
            f"{type(self).__name__}({self.extra_repr()}" + children.replace("\n", "\n  ") + ("\n)" if children else ")")
        )


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _distinct(named: Iterator[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    seen = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value
