"""How an encoder with no head makes one vector of a text: as its sentence-transformers files say, else by the mean."""

import json
from dataclasses import dataclass

import numpy as np

from fastnn.data import hub
from fastnn.errors import UserError
from fastnn.zoo.config_file import KEY, ConfigFile

_MODULES, _POOLING, _TEXTS = "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max", "pooling_mode_mean_tokens": "mean"}


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    normalizes: bool = False
    context: int | None = None  # texts are cut here

    def __call__(self, states: np.ndarray, present: np.ndarray) -> np.ndarray:
        """From (N, T, width) states, and (N, T) flags that are false for padding."""
        if self.mode == "cls":
            vectors = states[:, 0]
        elif self.mode == "max":
            vectors = states.max(1, where=present[..., None], initial=-np.inf)
        else:
            vectors = states.mean(1, where=present[..., None])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12) if self.normalizes else vectors


def read_pooling(source: str) -> Pooling:
    folder = hub.resolve(source, ["config.json", _MODULES, _POOLING, _TEXTS], KEY)
    if not (folder / _MODULES).exists():
        return Pooling()
    try:
        modules = [each["type"].rpartition(".")[2] for each in json.loads((folder / _MODULES).read_bytes())]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"cannot read {folder / _MODULES}: {error!r}", KEY) from None
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UserError(f"{source} embeds with {', '.join(modules)}: only Pooling and Normalize are supported", KEY)
    pooling, texts = ConfigFile.read(source, folder / _POOLING), ConfigFile(source, folder / _TEXTS, {}).beside(_TEXTS)
    texts.require("do_lower_case", False)
    flags = [_MODES.get(name, name) for name, is_on in pooling.values.items() if "_mode_" in name and is_on]
    if (mode := pooling.get("pooling_mode", " and ".join(flags))) not in _MODES.values():
        raise UserError(f"{source} pools by {mode}: only one of {', '.join(_MODES.values())} is supported", KEY)
    return Pooling(mode, "Normalize" in modules, texts.get("max_seq_length"))
