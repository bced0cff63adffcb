"""transformers' GPT-2, in both directions."""

from typing import Any

import numpy as np

from fastnn.data.base import DataInfo
from fastnn.zoo.architectures.gpt import GPTSettings
from fastnn.zoo.published.base import ACTIVATIONS, ConfigFile, Published, Weights

_TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")  # stored as (in, out)
_MASKS = (".attn.bias", ".attn.masked_bias")  # old files hold the causal mask, which is no weight
_KEYS = {  # ours: theirs, and their default
    "depth": ("n_layer", 12),
    "heads": ("n_head", 12),
    "width": ("n_embd", 768),
    "mlp_width": ("n_inner", None),
    "positions": ("n_positions", 1024),
    "vocabulary": ("vocab_size", 50257),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tied": ("tie_word_embeddings", True),
    "dropout": ("resid_pdrop", 0.1),
}


def describe(config: ConfigFile) -> Published:
    config.require("architectures", ["GPT2LMHeadModel"], ["GPT2Model"])
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    values = {ours: config.get(*theirs) for ours, theirs in _KEYS.items()}
    for name in ("attn_pdrop", "embd_pdrop"):
        if config.get(name, 0.1) != values["dropout"]:
            config.refuse(name, "the same as resid_pdrop")
    values["activation"] = config.choose("activation_function", ACTIVATIONS, "gelu_new")
    values["context"] = values["positions"]
    info = DataInfo("language_model", "tokens", (values["context"],), values["vocabulary"], values["vocabulary"])
    return Published(config.source, "gpt", values, info, _convert, end_of_text=config.end_of_text())


def _convert(weights: Weights) -> Weights:
    return {
        name.removeprefix("transformer."): values.T if name.endswith(_TRANSPOSED) else values
        for name, values in weights.items()
        if not name.endswith(_MASKS)
    }


def export(settings: GPTSettings, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """config.json and the weights, as transformers names them."""
    values = settings.model_dump() | {"positions": len(weights["wpe.weight"]), "vocabulary": len(weights["wte.weight"])}
    config = {theirs: values[ours] for ours, (theirs, _) in _KEYS.items()} | {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "activation_function": next(name for name, ours in ACTIVATIONS.items() if ours == values["activation"]),
        "attn_pdrop": values["dropout"],
        "embd_pdrop": values["dropout"],
    }
    theirs = {} if values["tied"] else {"lm_head.weight": weights["lm_head.weight"]}
    for name, array in weights.items():
        if name == "lm_head.weight":
            continue
        theirs[f"transformer.{name}"] = array.T if name.endswith(_TRANSPOSED) else array
        if not values["bias"] and name not in ("wte.weight", "wpe.weight"):  # theirs always has biases
            theirs[f"transformer.{name.removesuffix('weight')}bias"] = np.zeros(len(array), array.dtype)
    return config, theirs
