"""Modules that hold other modules, or parameters."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar

from fastnn.core.tensor import Tensor
from fastnn.nn.module import Module, Parameter

T = TypeVar("T")


class ModuleList(Module):
    def __init__(self, modules: Iterable[Module] | None = ()) -> None:
        self.extend(modules or ())

    def append(self, module: Module) -> Self:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__} holds modules, not {type(module).__name__}")
        self.add_module(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        for module in modules:
            self.append(module)
        return self

    __iadd__ = extend

    def __add__(self, other: Iterable[Module]) -> Self:
        return type(self)().extend([*self, *other])

    def _replace_all(self, modules: list[Module]) -> None:
        for name, _ in list(self.named_children()):
            delattr(self, name)
        self.extend(modules)

    def insert(self, index: int, module: Module) -> None:
        self._replace_all([*list(self)[:index], module, *list(self)[index:]])

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self)
        del modules[index]
        self._replace_all(modules)

    def pop(self, key: int) -> Module:
        module = self[key]
        del self[key]
        return module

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


class _Named(Module, Generic[T]):
    def _members(self) -> dict[str, T]:
        raise NotImplementedError

    def __setitem__(self, name: str, member: T) -> None:
        setattr(self, name, member)

    def update(self, members: Mapping[str, T] | Iterable[tuple[str, T]]) -> None:
        for name, member in dict(members).items():
            self[name] = member

    def __getitem__(self, name: str) -> T:
        return self._members()[name]

    def __delitem__(self, name: str) -> None:
        delattr(self, name)

    def pop(self, key: str) -> T:
        member = self[key]
        del self[key]
        return member

    def __iter__(self) -> Iterator[str]:
        return iter(self._members())

    def __len__(self) -> int:
        return len(self._members())

    def keys(self) -> KeysView[str]:
        return self._members().keys()

    def values(self) -> ValuesView[T]:
        return self._members().values()

    def items(self) -> ItemsView[str, T]:
        return self._members().items()


class ModuleDict(_Named[Module]):
    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})

    def _members(self) -> dict[str, Module]:
        return dict(self.named_children())


class ParameterDict(_Named[Tensor]):
    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        self.update(parameters or {})

    def _members(self) -> dict[str, Tensor]:
        return dict(self.named_parameters(recurse=False, remove_duplicate=False))

    def __setitem__(self, name: str, member: Tensor) -> None:
        setattr(self, name, _as_parameter(member))


class ParameterList(Module):
    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(() if values is None else values)

    def append(self, value: Tensor) -> Self:
        setattr(self, str(len(self)), _as_parameter(value))
        return self

    def extend(self, values: Iterable[Tensor]) -> Self:
        for value in values:
            self.append(value)
        return self

    __iadd__ = extend

    def __iter__(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=False, remove_duplicate=False))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> "Parameter | ParameterList":
        chosen = list(self)[index]
        return ParameterList(chosen) if isinstance(chosen, list) else chosen

    def __setitem__(self, index: int, value: Tensor) -> None:
        setattr(self, str(range(len(self))[index]), _as_parameter(value))


def _as_parameter(value: Tensor) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value)
