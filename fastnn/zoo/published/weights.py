"""A published model's weights, under our names and fitted to one of our models."""

import logging
import re
from collections.abc import Iterable, Sequence

import numpy as np

from fastnn import nn
from fastnn.config import validate
from fastnn.core.modes import modes
from fastnn.errors import UserError
from fastnn.zoo.architectures import ARCHITECTURES
from fastnn.zoo.architectures.unet import UNet
from fastnn.zoo.config_file import KEY
from fastnn.zoo.published import preprocessing
from fastnn.zoo.published.describe import Published
from fastnn.zoo.published.files import Weights, read_weights

logger = logging.getLogger("fastnn")

_IMAGENET_CLASSES = 1000


def load_weights(
    model: nn.Module, published: Published, new_head: bool = True, classes: Sequence[str] | None = None
) -> list[str]:
    """Copy in what `published_weights` finds. Returns the names of the weights that stay as they were."""
    weights, own = published_weights(model, published, new_head, classes), model.state_dict()
    for name, values in {} if modes.shapes_only else weights.items():
        model.load_state_dict({name: values.astype(own[name].dtype, copy=False)}, strict=False)
    loaded = {id(own[name]) for name in weights}
    return [name for name, tensor in own.items() if id(tensor) not in loaded]


def published_weights(
    model: nn.Module, published: Published, new_head: bool = True, classes: Sequence[str] | None = None
) -> Weights:
    """By our names, with a tied weight once. Most are read-only views of the files, in the stored dtype.

    With `new_head`, a head that is absent, or is for other `classes`, is left out. Only `model`'s shapes are read.
    """
    if isinstance(model, UNet):
        weights = published_weights(model.encoder, published)
        return {f"encoder.{name}": values for name, values in weights.items()}
    source, own = published.source, model.state_dict()
    if published.image and not published.config.get("architecture") and not _has_processor(published):
        logger.warning("%s has no %s, so its family's usual preprocessing is assumed.", source, preprocessing.FILE)
    weights = _renamed(published, own)
    for name, adapt in published.family.adapt.items():
        if name in weights:
            weights[name] = adapt(model, published.config, weights[name])
    _fit_channels(weights, model)
    head = [name for name in own if name.rpartition(".")[0] in published.head] if new_head else []
    if head:
        _fit_head(weights, published, own[f"{published.head[-1]}.weight"].shape[0], classes)

    first: dict[int, str] = {}
    for name in list(weights):
        found, wanted = weights[name].shape, own[name].shape
        if found not in (wanted, (*wanted, 1, 1)):  # a 1×1 convolution is a linear layer
            raise UserError(
                f"{name} has shape {found} in {source} and {wanted} in this model: keep the published sizes", KEY
            )
        weights[name] = weights[name].reshape(wanted)
        twin = first.setdefault(id(own[name]), name)
        if twin != name and not np.array_equal(weights[twin], weights.pop(name)):
            raise UserError(f"{twin} and {name} differ in {source}, but this model ties them: set `tied: false`", KEY)
    if missing := [name for name, tensor in own.items() if id(tensor) not in first and name not in head]:
        use = "fine-tune it first" + ", or use `predict --embeddings`" * published.is_bare_backbone
        mend = f": it has no head, so {use}" if missing[0].startswith(published.head) else ""
        raise UserError(f"{source} has no weights for {_listed(missing)}{mend}", KEY)
    return weights


def _has_processor(published: Published) -> bool:
    return (published.folder / preprocessing.FILE).exists()


def _renamed(published: Published, names: Iterable[str]) -> Weights:
    """Those of `names` that the files hold."""
    family, settings = published.family, validate(ARCHITECTURES[published.architecture], published.values, KEY)
    stored = {_plain(name, family.prefix): values for name, values in read_weights(published.source).items()}
    weights = {}
    for name in names:
        theirs = [_plain(each, family.prefix) for each in family.their_names(settings, name)]
        if all(each in stored for each in theirs):
            parts = [stored.pop(each) for each in theirs]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            weights[name] = values.T if name.endswith(family.transposed) else values
    if unused := [name for name in stored if not family.ignores(name)]:
        logger.warning("These weights of %s are not used: %s.", published.source, _listed(unused))
    return weights


def _plain(name: str, prefix: str) -> str:
    """Files that came from TensorFlow call a norm's parameters gamma and beta."""
    return name.removeprefix(prefix).replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


def _fit_channels(weights: Weights, model: nn.Module) -> None:
    """Adapt a first convolution for colour to other channels, as timm does."""
    name, channels = next(((name, each.shape[1]) for name, each in model.named_parameters() if each.ndim == 4), ("", 3))
    if name not in weights or weights[name].shape[1] != 3 or channels == 3:
        return
    filters = weights[name].astype(np.float32)
    if channels == 1:
        logger.info("The images are grey, so the three colour channels of %s are summed.", name)
        weights[name] = filters.sum(1, keepdims=True)
    else:
        logger.info("The images have %d channels, so the three of %s are repeated and scaled.", channels, name)
        weights[name] = filters[:, np.arange(channels) % 3] * np.float32(3 / channels)


def _fit_head(weights: Weights, published: Published, outputs: int, classes: Sequence[str] | None) -> None:
    """Put the head's rows in the order of `classes`, or take the head out."""
    layer = published.head[-1]
    names = [name for name in (f"{layer}.weight", f"{layer}.bias") if name in weights]
    found = len(weights[names[0]]) if names else 0
    rows = _rows(published.class_names, classes, outputs) if found == outputs else None
    for name in names:
        values = weights.pop(name)
        if rows is not None:
            weights[name] = values[rows]
    if rows is None and (found or classes is not None):
        had = f"a head of {found} classes" if found else "no head"
        if found == outputs:
            had = f"a head for other classes ({_listed(published.class_names or [], 4)})"
        logger.info("%s has %s: `%s` is replaced by a new one of %d.", published.source, had, layer, outputs)


def _rows(theirs: Sequence[str] | None, ours: Sequence[str] | None, count: int) -> list[int] | None:
    """For each of our classes, its row in their head. None if they are not the same classes."""
    if ours is None or list(ours) == list(theirs or ours):
        return None if theirs is None and ours and count > 1 else list(range(count))
    orders = [[re.sub(r"^LABEL_(?=\d+$)", "", name) for name in theirs or ()], list(theirs or ())]
    if count == _IMAGENET_CLASSES and all(re.fullmatch(r"n\d{8}", name) for name in ours):
        orders.append(sorted(ours))  # ImageNet's folders are WordNet ids, and its classes are in their order
    order = next((each for each in orders if sorted(each) == sorted(ours)), None)
    return None if order is None else [order.index(name) for name in ours]


def _listed(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
