"""Read a published model's safetensors files into one of our models."""

import logging
from pathlib import Path

import numpy as np

from fastnn import nn
from fastnn.core import dtypes
from fastnn.core.modes import modes
from fastnn.errors import UserError
from fastnn.zoo.published.base import KEY, ConfigFile, Published, Weights

logger = logging.getLogger("fastnn")

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_STEMS = ("conv1.weight", "patch_embed.proj.weight")


def weights_folder(source: str) -> Path:
    from fastnn.data import hub

    return hub.resolve(source, ["config.json", _SINGLE, _INDEX, "model-*-of-*.safetensors"], KEY)


def read_weights(source: str) -> Weights:
    from safetensors import SafetensorError, safe_open

    folder = weights_folder(source)
    if (folder / _SINGLE).exists():
        names = [_SINGLE]
    elif (folder / _INDEX).exists():
        shards = ConfigFile(source, folder / _INDEX).get("weight_map", {}).values()
        names = sorted({Path(name).name for name in shards})
    else:
        raise UserError(f"{source} has no {_SINGLE}. Pickled weights (.bin, .pth) are never read: convert them", KEY)
    weights: Weights = {}
    for name in names:
        try:
            with safe_open(folder / name, "numpy") as file:
                weights |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - it is no mapping
        except (OSError, SafetensorError, TypeError, AttributeError) as error:
            raise UserError(f"cannot read {folder / name}: {error}. Download it again", KEY) from None
    return {key: array.astype(np.float32) if array.dtype in dtypes.HALVES else array for key, array in weights.items()}


def load_weights(model: nn.Module, published: Published, new_head: bool = True) -> None:
    """With `new_head`, a head that is absent or of another size keeps its fresh weights."""
    source, own = published.source, model.state_dict()
    weights = published.convert(read_weights(source))
    fresh = _fresh_head(model, published, weights) if new_head else []
    for name in _STEMS:
        if name in own and name in weights and (own[name].shape[1], weights[name].shape[1]) == (1, 3):
            logger.info("The images are grey, so the three colour channels of %s are summed.", name)
            weights[name] = weights[name].sum(1, keepdims=True)

    first: dict[int, str] = {}
    for name in (name for name in own if name in weights):
        if weights[name].shape != own[name].shape:
            raise UserError(
                f"{name} has shape {weights[name].shape} in {source} and {own[name].shape} in this model: "
                "keep the published sizes, for the model and for its images",
                KEY,
            )
        twin = first.setdefault(id(own[name]), name)
        if twin != name and not np.array_equal(weights[twin], weights.pop(name)):
            raise UserError(f"{twin} and {name} differ in {source}, but this model ties them: set `tied: false`", KEY)
    if missing := [name for name, tensor in own.items() if id(tensor) not in first and name not in fresh]:
        raise UserError(f"{source} has no weights for {_listed(missing)}", KEY)
    if unused := [name for name in weights if name not in own and not name.endswith("num_batches_tracked")]:
        logger.warning("These weights of %s are not used: %s.", source, _listed(unused))
    if not modes.shapes_only:
        model.load_state_dict(weights, strict=False)


def _fresh_head(model: nn.Module, published: Published, weights: Weights) -> list[str]:
    if published.head is None:
        return []
    outputs, found = getattr(model, published.head).out_features, weights.get(f"{published.head}.weight")
    if found is not None and len(found) == outputs:
        return []
    had = "no head" if found is None else f"a head of {len(found)} classes"
    logger.info("%s has %s: `%s` is replaced by a new one of %d.", published.source, had, published.head, outputs)
    names = [f"{published.head}.weight", f"{published.head}.bias"]
    for name in names:
        weights.pop(name, None)
    return names


def _listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
