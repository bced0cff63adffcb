"""From the `model` block to a module."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastnn import nn
from fastnn.config import own_code, validate
from fastnn.core.modes import modes
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo, ModelNeeds
from fastnn.errors import UserError
from fastnn.zoo import recording, user_model
from fastnn.zoo.architectures import ARCHITECTURES
from fastnn.zoo.architectures.base import Architecture
from fastnn.zoo.architectures.causal import DecoderSettings
from fastnn.zoo.architectures.unet import UNetSettings
from fastnn.zoo.cards import read_card
from fastnn.zoo.freezing import freeze
from fastnn.zoo.layers import ContextOption, build_layers
from fastnn.zoo.lora import Aliases, add_adapters, head_layers
from fastnn.zoo.placement import Placement, by_tensor, place
from fastnn.zoo.published import open_published
from fastnn.zoo.published.weights import published_weights
from fastnn.zoo.settings import ModelSettings

logger = logging.getLogger("fastnn")


def architecture_of(settings: ModelSettings) -> tuple[str, Architecture]:
    """The architecture's name and values: the card's, or the published model's, under the config's own."""
    name, options = settings.name or "", settings.options
    if settings.is_resolved:
        values: dict[str, Any] = {}
    elif settings.pretrained is None:
        card = read_card(name)
        name, values = card.architecture, card.settings
    else:
        published = open_published(settings.pretrained)
        if name == "unet":
            return name, validate(
                UNetSettings, UNetSettings.over(published.architecture, published.values, options), ("model",)
            )
        if name and read_card(name).architecture != published.architecture:
            raise UserError(
                f"{settings.pretrained} is a {published.architecture}, and {name} is not: leave `name` out",
                ("model", "name"),
            )
        name, values = published.architecture, published.values
    return name, validate(ARCHITECTURES[name], values | options, ("model",))


def model_needs(settings: ModelSettings) -> ModelNeeds:
    """What the model asks of the data, before the data is read."""
    if settings.file is not None:
        own_code.load_file(settings.file)
    if not settings.from_zoo:
        given = {"context": settings.options.get("context")}
        return ModelNeeds(validate(ContextOption, given, ("model",)).context)
    architecture = architecture_of(settings)[1]
    context, packs = getattr(architecture, "context", None), isinstance(architecture, DecoderSettings)
    if settings.pretrained is None:
        return ModelNeeds(context, packs=packs)
    image = open_published(settings.pretrained).image
    return ModelNeeds(context, None if image else settings.pretrained, image, packs=packs)


def resolve_model(settings: ModelSettings, info: DataInfo) -> ModelSettings:
    """`settings` with every value filled in, so that a checkpoint rebuilds it with no card and no network."""
    if not settings.from_zoo:
        return settings
    name, architecture = architecture_of(settings)
    if settings.pretrained and settings.name not in (None, name):
        resolved = architecture.model_dump(mode="json")
        card = read_card(settings.name).settings
        if differing := [key for key in card if card[key] != resolved[key] and key not in settings.options]:
            shown = ", ".join(f"{key} {resolved[key]}" for key in differing)
            logger.warning("%s is not a %s. Its own sizes are used: %s.", settings.pretrained, settings.name, shown)
    values = architecture.model_dump(mode="json")
    kept = {key: getattr(settings, key) for key in ModelSettings.model_fields if key not in settings.alternatives[0]}
    return ModelSettings(name=name, **kept, **values)


def build_model(
    settings: ModelSettings,
    info: DataInfo,
    load_pretrained: bool = True,
    *,
    weights: Callable[[nn.Module], Mapping[str, np.ndarray]] | None = None,
    placement: Placement | None = None,
    start: Callable[[nn.Module], Mapping[str, np.ndarray]] | None = None,
    classes: Sequence[str] | None = None,
    made: nn.Module | None = None,
) -> nn.Module:
    """The model in training mode, by default on the CPU. Under `using(shapes_only=True)` its weights take no memory.

    `weights(model)` are a checkpoint's, in place of initial or published ones. Those of adapters go over their base.
    `start(model)` are an earlier run's, which may be fewer. A published head is kept if it is for these `classes`.
    `made` is a module of the user's, in place of one built from `settings`.
    """
    loads_base = load_pretrained and (settings.has_base if weights else settings.pretrained is not None)
    with nn.init.deferred(settings.from_zoo and bool(weights or loads_base)) as initialisers:
        model = _bare_model(settings, info) if made is None else _adopted(made)
    found = start(model) if start else {}
    if loads_base:
        with _unlogged() if weights else nullcontext():  # the run has said how its model differs from the base
            found = published_weights(model, open_published(str(settings.pretrained)), classes=classes)
    own = model.state_dict()
    base: dict[Tensor, np.ndarray] = {own[name]: values for name, values in found.items()}
    fresh = [each for each in model.parameters() if base and each not in base]
    if settings.lora:
        _adapt(model, settings, info, fresh)
    freeze(model, settings, info, set(fresh))
    stored = by_tensor(model, weights(model), base) if weights else {}
    for parameter in model.parameters() if settings.has_base else ():
        parameter.in_base = parameter in base and parameter not in stored and not parameter.requires_grad
    if not modes.shapes_only:
        # The user's own code may write to a frozen weight, or compute with it in float32.
        placement = replace(placement, half=placement.half if settings.from_zoo else None) if placement else Placement()
        place(model, base | stored, initialisers, placement)
    return model


def _adapt(model: nn.Module, settings: ModelSettings, info: DataInfo, fresh: list[nn.Parameter]) -> None:
    """What the base has no weights for trains in full, and so does any head but a language model's."""
    assert settings.lora
    head = head_layers(model, settings.from_zoo)
    trained = [each for name in head if info.target.per != "token" for each in model.get_submodule(name).parameters()]
    aliases: Aliases = lambda name: ()  # noqa: E731
    if settings.pretrained:
        aliases = partial(open_published(settings.pretrained).family.their_names, architecture_of(settings)[1])
    add_adapters(model, settings.lora, head, [*fresh, *trained], aliases)


@contextmanager
def _unlogged() -> Iterator[None]:
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _adopted(model: nn.Module) -> nn.Module:
    recording.watch(model)
    return model.train()


def _bare_model(settings: ModelSettings, info: DataInfo) -> nn.Module:
    if settings.object is not None:
        raise UserError(
            f"the model was a {settings.object} that was passed to fastnn.train, and only its weights are stored: "
            f"from Python, pass model={settings.object}(...)",
            ("model", "object"),
        )
    if settings.file is not None:
        own_code.load_file(settings.file)
    if settings.layers is not None:
        model = build_layers(settings.layers, info).train()
        if settings.file is not None:
            recording.watch(model)
    elif settings.file is not None and settings.own_class is not None:
        model = user_model.build_user_model(settings.file, settings.options, info)
        recording.watch(model)
    else:
        name, architecture = architecture_of(settings)
        if not architecture.suits(info):
            raise UserError(
                f"{name} is for {_task(architecture.tasks[0])} on {_INPUTS[architecture.input_kinds[0]]}, and this "
                f"data is for {_task(info.task)} on {_INPUTS[info.input_kind]}: `fastnn models` lists the others",
                ("model", "name"),
            )
        model = architecture.build(info)
    return model


_INPUTS = {"image": "images", "features": "rows of numbers", "tokens": "text"}


def _task(task: str) -> str:
    return task.replace("language_model", "language modelling")
