"""A model from a `layers` list. Each layer is built for the shape that the one before it gives."""

import inspect
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from fastnn import nn
from fastnn.config import validate
from fastnn.config.base import Settings
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import HostReadError, Key, UserError
from fastnn.zoo.arguments import check_arguments, parameters_of
from fastnn.zoo.cards import did_you_mean
from fastnn.zoo.shapes import Adapter, dry_run, symbolic_input

MOST_LAYERS = 10_000
_DEEPEST = 32
_CONTAINERS = ("Module", "ModuleDict", "ModuleList", "Residual", "Sequential")
# Arguments that are the size of one of the input's axes. They are filled in where they have no default.
_AXES = {
    **dict.fromkeys(["in_channels", "num_channels", "num_features", "max_len", "max_length"], 1),
    **dict.fromkeys(["in_features", "input_size", "normalized_shape", "embed_dim", "embedding_dim", "d_model"], -1),
}


class LayersOptions(Settings):
    context: Annotated[int, Field(ge=1)] | None = None
    """For text: the tokens in a sample."""


class _Repeat(Settings):
    times: Annotated[int, Field(ge=1, le=MOST_LAYERS)]
    layers: list[Any]


def snake_case(name: str) -> str:
    """`BatchNorm2d` as `batch_norm2d`, `RMSNorm` as `rms_norm` and `LeakyReLU` as `leaky_relu`."""
    name = re.sub(r"P?ReLU|SiLU|SwiGLU", lambda word: word[0].capitalize(), name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def layer_classes() -> dict[str, Any]:
    """All that a `layers` list can name, but for `residual` and `repeat`."""
    members = {name: getattr(nn, name) for name in nn.__all__ if name not in _CONTAINERS}
    return {
        snake_case(name): member
        for name, member in members.items()
        if isinstance(member, type) and issubclass(member, nn.Module) and not name.endswith("Loss")
    }


def build_layers(layers: list[Any], info: DataInfo) -> nn.Module:
    model = nn.Sequential()
    _Builder(info).extend(model, layers, symbolic_input(info), ("model", "layers"), outermost=True)
    return model


class _Builder:
    def __init__(self, info: DataInfo) -> None:
        self.info, self.classes, self.count = info, layer_classes(), 0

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
        if name not in self.classes:
            hint = did_you_mean(snake_case(name), [*self.classes, "residual", "repeat"])
            raise UserError(f"there is no layer `{name}`.{hint}", key)
        factory = self.classes[name]
        if not isinstance(arguments, Mapping | None):
            wanted = ", ".join(parameters_of(factory)) or "none"
            raise UserError(f"give the arguments of {name} by name, as `{{key: value}}`. It takes: {wanted}", key)
        given = dict(arguments or {})
        arguments = check_arguments(factory, name, self._inferred(factory, x, is_head) | given, key)
        if arguments.get("batch_first") is False:
            raise UserError(f"{name}: in a `layers` list the batch always comes first", (*key, "batch_first"))
        if "num_embeddings" in arguments and arguments["num_embeddings"] < (self.info.vocabulary or 0):
            raise UserError(f"{name}: the data has {self.info.vocabulary} tokens", (*key, "num_embeddings"))
        try:
            layer = factory(**arguments)
            y = dry_run(adapted := Adapter(layer, _input_count(layer)), x)
            plain = adapted.copies == 1 and isinstance(dry_run(layer, x), Tensor)
        except (ValueError, TypeError, IndexError, ZeroDivisionError, NotImplementedError, HostReadError) as error:
            raise UserError(f"{name} fails on its input of {_shown(x)}: {error}", key) from error
        if 0 in y.shape:
            raise UserError(f"{name} shrinks {_shown(x)} to nothing: {_shown(y)}", key)
        return layer if plain else adapted, y

    def _inferred(self, factory: Any, x: Tensor, is_head: bool) -> dict[str, Any]:
        parameters = parameters_of(factory)
        known = {name: x.shape[axis] for name, axis in _AXES.items() if x.ndim > 1}
        if "num_embeddings" in parameters and x.dtype.kind in "iu":
            known = {"num_embeddings": self.info.vocabulary}
        if is_head:
            known["out_features"] = self.info.outputs
        required = {name for name, each in parameters.items() if each.default is each.empty}
        inferred: dict[str, Any] = {name: size for name, size in known.items() if name in required}
        return inferred | ({"batch_first": True} if "batch_first" in parameters else {})


def _parse(entry: Any, key: Key) -> tuple[str, Any]:
    if isinstance(entry, str):
        return entry, None
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, arguments),) = entry.items()
        return str(name), arguments
    raise UserError("a layer is a name (`relu`), or one name with its arguments (`linear: {out_features: 10}`)", key)


def _input_count(layer: nn.Module) -> int:
    """Attention in a chain attends to its own input."""
    return 3 if list(inspect.signature(layer.forward).parameters)[:3] == ["query", "key", "value"] else 1


def _shown(x: Tensor) -> str:
    return f"({', '.join(['batch', *map(str, x.shape[1:])])})"
