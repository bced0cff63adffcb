"""A model from a `layers` list. Each layer is built for the shape that the one before it gives."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fastnn import nn
from fastnn.config import validate
from fastnn.config.arguments import Problems, did_you_mean, parameters_of, require_arguments, typed_arguments
from fastnn.config.base import Settings
from fastnn.config.scalars import spelling
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import HostReadError, Key, ShapeError, UserError
from fastnn.nn.registry import LAYERS, inferred_arguments
from fastnn.zoo.shapes import dry_run, symbolic_input

logger = logging.getLogger("fastnn")

MOST_LAYERS = 10_000
_DEEPEST = 32


class ContextOption(Settings):
    context: Annotated[int, Field(ge=1)] | None = None
    """For text: the tokens in a sample."""


class _Repeat(Settings):
    times: Annotated[int, Field(ge=1, le=MOST_LAYERS)]
    layers: list[Any]


class Entry(NamedTuple):
    """One item of a list, checked as far as it can be without the data."""

    name: str
    key: Key
    arguments: dict[str, Any]
    inner: list["Entry"]  # of `residual` and `repeat`

    @property
    def size(self) -> int:
        return self.arguments.get("times", 1) * sum(each.size for each in self.inner) if self.inner else 1


def parse_layers(layers: object, key: Key, depth: int = 0) -> list[Entry]:
    """Raises one error that lists every wrong name and argument."""
    if not isinstance(layers, list) or not layers:
        raise UserError("a list of one or more layers belongs here, such as [flatten, relu]", key)
    if depth > _DEEPEST:
        raise UserError(f"`residual` and `repeat` nest more than {_DEEPEST} deep", key)
    entries, problems = [], Problems()
    for index, item in enumerate(layers):
        with problems.noted():
            entries.append(_parse(item, (*key, index), depth))
    problems.raise_any()
    return entries


def _parse(item: object, key: Key, depth: int) -> Entry:
    if isinstance(item, Mapping) and len(item) == 1:
        ((written, arguments),) = item.items()
        key = (*key, written)
    elif isinstance(item, str):
        written, arguments = item, None
    else:
        raise UserError("a layer is a name (`relu`), or one name with its arguments (`linear: {out_features: 9}`)", key)
    names = {spelling(name): name for name in (*LAYERS, "residual", "repeat")}
    name = written if written in LAYERS else names.get(spelling(str(written)))
    if name is None:
        hint = did_you_mean(str(written), names.values()) or " If it is your own, name its Python file in `model.file`."
        raise UserError(f"there is no layer `{written}`.{hint}", key)
    if name == "residual":
        return Entry(name, key, {}, parse_layers(arguments, key, depth + 1))
    if name == "repeat":
        if not isinstance(arguments, Mapping):
            raise UserError("write this as `repeat: {times: 2, layers: [...]}`", key)
        repeat = validate(_Repeat, arguments, key)
        entry = Entry(name, key, {"times": repeat.times}, parse_layers(repeat.layers, (*key, "layers"), depth + 1))
        if entry.size > MOST_LAYERS:
            raise UserError(f"that makes more than {MOST_LAYERS:,} layers: lower `times`", (*key, "times"))
        return entry
    if not isinstance(arguments, Mapping | None):
        wanted = ", ".join(parameters_of(LAYERS[name])) or "none"
        raise UserError(f"give the arguments of {name} by name, as `{{key: value}}`. It takes: {wanted}", key)
    return Entry(name, key, typed_arguments(LAYERS[name], name, arguments or {}, key), [])


def build_layers(layers: list[Any], info: DataInfo) -> nn.Module:
    entries = parse_layers(layers, ("model", "layers"))
    at = -2 if len(entries) > 1 and entries[-1].name in ("softmax", "log_softmax", "sigmoid") else -1
    if (head := entries[at]).name == "linear":
        entries[at] = head._replace(arguments={"out_features": info.outputs} | head.arguments)
    model = nn.Sequential()
    _extend(model, entries, symbolic_input(info), info)
    if info.target.per == "token" and any(map(_looks_ahead, model.modules())):
        logger.warning(
            "A layer of this language model sees later tokens, which are its targets, so the loss will mislead. "
            "Give attention `causal: true` and conv1d `padding: causal`, and drop `bidirectional`."
        )
    return model


def _looks_ahead(layer: object) -> bool:
    if isinstance(layer, nn.Conv1d):
        return layer.padding != "causal" and layer.weight.shape[-1] > 1
    return getattr(layer, "causal", True) is False or getattr(layer, "bidirectional", False)


def _extend(chain: nn.Sequential, entries: list[Entry], x: Tensor, info: DataInfo) -> Tensor:
    """Append the layers to `chain`, and return what they make of `x`."""
    for entry in entries:
        if entry.inner:
            layer: nn.Module = (block := nn.Residual() if entry.name == "residual" else nn.Sequential())
            y = _extend(block, entry.inner * entry.arguments.get("times", 1), x, info)
        else:
            layer, y = _layer(entry, x, info)
        if entry.name == "residual" and y.shape != x.shape:
            raise UserError(
                f"a residual block adds its result to its input, but it turns {_shown(x)} into {_shown(y)}: "
                "keep the channels, and pad its convolutions",
                entry.key,
            )
        chain.append(layer)
        x = y
    return x


def _layer(entry: Entry, x: Tensor, info: DataInfo) -> tuple[nn.Module, Tensor]:
    name, key = entry.name, entry.key
    try:
        arguments = inferred_arguments(name, x.shape) | entry.arguments
    except ShapeError:
        raise UserError(f"{name} needs more dimensions than its input of {_shown(x)} has", key) from None
    if name == "embedding":
        if info.vocabulary is None:
            raise UserError("an embedding looks up tokens, and this data has none", key)
        if arguments.setdefault("num_embeddings", info.vocabulary) < info.vocabulary:
            raise UserError(f"the data has {info.vocabulary} tokens: leave this out", (*key, "num_embeddings"))
    require_arguments(LAYERS[name], name, arguments, key)
    try:
        layer = LAYERS[name](**arguments)
        y = dry_run(layer, x)
    except (ValueError, TypeError, IndexError, ZeroDivisionError, NotImplementedError, HostReadError) as error:
        raise UserError(f"{name} fails on its input of {_shown(x)}: {error}", key) from error
    if not isinstance(y, Tensor):
        raise UserError(f"{name} must return one tensor, and returns a {type(y).__name__}", key)
    if 0 in y.shape:
        raise UserError(f"{name} shrinks {_shown(x)} to nothing: {_shown(y)}", key)
    return layer, y


def _shown(x: Tensor) -> str:
    return f"({', '.join(['batch', *map(str, x.shape[1:])])})"
