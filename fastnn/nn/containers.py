"""Modules that hold other modules."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from fastnn.core.tensor import Tensor
from fastnn.nn.module import Module


class ModuleList(Module):
    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    def __iter__(self) -> Iterator[Any]:
        return self.children()

    def __len__(self) -> int:
        return sum(1 for _ in self.children())

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return type(self)().extend(chosen) if isinstance(chosen, list) else chosen

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module([name for name, _ in self.named_children()][index], module)


class Sequential(ModuleList):
    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for module in modules:
            if isinstance(module, Mapping):
                for name, each in module.items():
                    self.add_module(name, each)
            else:
                self.append(module)

    def forward(self, x: Tensor) -> Tensor:
        for module in self:
            x = module(x)
        return x


class Residual(Sequential):
    """The input plus what the modules make of it."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ModuleDict(Module):
    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        for name, module in (modules or {}).items():
            self.add_module(name, module)

    def __getitem__(self, name: str) -> Any:
        return dict(self.named_children())[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.named_children())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    keys = __iter__
    __setitem__ = Module.add_module
    items = Module.named_children
    values = Module.children
