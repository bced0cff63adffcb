"""A model from a `layers` list. Each layer is built for the shape that the one before it gives."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from fastnn import nn
from fastnn.config import validate
from fastnn.config.base import Settings
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import HostReadError, Key, ShapeError, UserError
from fastnn.nn.registry import LAYERS, inferred_arguments
from fastnn.zoo.arguments import check_arguments, parameters_of
from fastnn.zoo.cards import did_you_mean
from fastnn.zoo.shapes import dry_run, symbolic_input

MOST_LAYERS = 10_000
_DEEPEST = 32


class LayersOptions(Settings):
    context: Annotated[int, Field(ge=1)] | None = None
    """For text: the tokens in a sample."""


class _Repeat(Settings):
    times: Annotated[int, Field(ge=1, le=MOST_LAYERS)]
    layers: list[Any]


def build_layers(layers: list[Any], info: DataInfo) -> nn.Module:
    model = nn.Sequential()
    _Builder(info).extend(model, layers, symbolic_input(info), ("model", "layers"), outermost=True)
    return model


class _Builder:
    def __init__(self, info: DataInfo) -> None:
        self.info, self.count = info, 0

    def extend(self, chain: nn.Sequential, layers: Any, x: Tensor, key: Key, outermost: bool = False) -> Tensor:
        """Append `layers` to `chain`, and return what they make of `x`."""
        if not isinstance(layers, list) or not layers:
            raise UserError("a list of one or more layers belongs here, such as [flatten, relu]", key)
        if len(key) > 3 * _DEEPEST:
            raise UserError(f"`residual` and `repeat` nest more than {_DEEPEST} deep", key[:3])
        for index, entry in enumerate(layers):
            name, arguments = _parse(entry, (*key, index))
            place = (*key, index, name) if isinstance(entry, Mapping) else (*key, index)
            if name == "residual":
                layer, x = self._residual(arguments, x, place)
            elif name == "repeat":
                layer, x = self._repeat(arguments, x, place)
            else:
                layer, x = self._layer(name, arguments, x, place, is_head=outermost and index == len(layers) - 1)
            chain.append(layer)
        return x

    def _residual(self, layers: Any, x: Tensor, key: Key) -> tuple[nn.Module, Tensor]:
        block = nn.Residual()
        y = self.extend(block, layers, x, key)
        if y.shape != x.shape:
            raise UserError(
                f"a residual block adds its result to its input, but it turns {_shown(x)} into {_shown(y)}: "
                "keep the channels, and pad its convolutions",
                key,
            )
        return block, y

    def _repeat(self, arguments: Any, x: Tensor, key: Key) -> tuple[nn.Module, Tensor]:
        if not isinstance(arguments, Mapping):
            raise UserError("write this as `repeat: {times: 2, layers: [...]}`", key)
        repeat, block = validate(_Repeat, arguments, key), nn.Sequential()
        for left in reversed(range(repeat.times)):
            before = self.count
            x = self.extend(block, repeat.layers, x, (*key, "layers"))
            if self.count + left * (self.count - before) > MOST_LAYERS:
                raise UserError(f"that makes more than {MOST_LAYERS:,} layers: lower `times`", (*key, "times"))
        return block, x

    def _layer(self, name: str, arguments: Any, x: Tensor, key: Key, is_head: bool) -> tuple[nn.Module, Tensor]:
        self.count += 1
        if name not in LAYERS:
            hint = did_you_mean(name, [*LAYERS, "residual", "repeat"])
            raise UserError(f"there is no layer `{name}`.{hint}", key)
        factory = LAYERS[name]
        if not isinstance(arguments, Mapping | None):
            wanted = ", ".join(parameters_of(factory)) or "none"
            raise UserError(f"give the arguments of {name} by name, as `{{key: value}}`. It takes: {wanted}", key)
        arguments = check_arguments(factory, name, self._inferred(name, x, key, is_head) | dict(arguments or {}), key)
        if "num_embeddings" in arguments and arguments["num_embeddings"] < (self.info.vocabulary or 0):
            raise UserError(f"{name}: the data has {self.info.vocabulary} tokens", (*key, "num_embeddings"))
        try:
            layer = factory(**arguments)
            y = dry_run(layer, x)
        except (ValueError, TypeError, IndexError, ZeroDivisionError, NotImplementedError, HostReadError) as error:
            raise UserError(f"{name} fails on its input of {_shown(x)}: {error}", key) from error
        if not isinstance(y, Tensor):
            raise UserError(f"{name} must return one tensor, and returns a {type(y).__name__}", key)
        if 0 in y.shape:
            raise UserError(f"{name} shrinks {_shown(x)} to nothing: {_shown(y)}", key)
        return layer, y

    def _inferred(self, name: str, x: Tensor, key: Key, is_head: bool) -> dict[str, Any]:
        try:
            inferred = inferred_arguments(name, x.shape)
        except ShapeError:
            raise UserError(f"{name} needs more dimensions than its input of {_shown(x)} has", key) from None
        if name == "embedding":
            if self.info.vocabulary is None:
                raise UserError("an embedding looks up tokens, and this data has none", key)
            inferred["num_embeddings"] = self.info.vocabulary
        if name == "linear" and is_head:
            inferred["out_features"] = self.info.outputs
        return inferred


def _parse(entry: Any, key: Key) -> tuple[str, Any]:
    if isinstance(entry, str):
        return entry, None
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        return str(name), arguments
    raise UserError("a layer is a name (`relu`), or one name with its arguments (`linear: {out_features: 10}`)", key)


def _shown(x: Tensor) -> str:
    return f"({', '.join(['batch', *map(str, x.shape[1:])])})"
