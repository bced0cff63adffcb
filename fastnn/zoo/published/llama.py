"""transformers' Llama, in both directions."""

from typing import Any

from fastnn.data.base import DataInfo
from fastnn.zoo.architectures.llama import LlamaSettings, RopeScaling
from fastnn.zoo.published.base import ConfigFile, Published, Weights

_KEYS = {  # ours: theirs, and their default
    "depth": ("num_hidden_layers", 32),
    "heads": ("num_attention_heads", 32),
    "width": ("hidden_size", 4096),
    "context": ("max_position_embeddings", 2048),
    "kv_heads": ("num_key_value_heads", None),
    "head_width": ("head_dim", None),
    "mlp_width": ("intermediate_size", 11008),
    "attention_dropout": ("attention_dropout", 0.0),
    "attention_bias": ("attention_bias", False),
    "mlp_bias": ("mlp_bias", False),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "rope_base": ("rope_theta", 10_000.0),
    "tied": ("tie_word_embeddings", False),
    "vocabulary": ("vocab_size", 32_000),
}


def describe(config: ConfigFile) -> Published:
    config.require("architectures", ["LlamaForCausalLM"], ["LlamaModel"])
    config.require("hidden_act", "silu", "swish")
    config.require("rope_interleaved", False)
    values = {ours: config.get(*theirs) for ours, theirs in _KEYS.items()}
    rope = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"  # renamed in transformers 5
    kind = f"{rope}.rope_type" if config.get(f"{rope}.rope_type") else f"{rope}.type"
    config.require(kind, "default", "linear", "llama3")
    for name in ("partial_rotary_factor", f"{rope}.partial_rotary_factor"):
        config.require(name, 1)
    values["rope_base"] = config.get(f"{rope}.rope_theta", values["rope_base"])
    if config.get(kind, "default") != "default":
        scaling = {key: value for key, value in config.get(rope).items() if key in RopeScaling.model_fields}
        values["rope_scaling"] = scaling | {"rope_type": config.get(kind)}
    info = DataInfo("language_model", "tokens", (values["context"],), values["vocabulary"], values["vocabulary"])
    return Published(config.source, "llama", values, info, _convert, end_of_text=config.end_of_text())


def _convert(weights: Weights) -> Weights:
    """Old files hold the rotary frequencies, which are no weights."""
    return {name.removeprefix("model."): each for name, each in weights.items() if not name.endswith(".inv_freq")}


def export(settings: LlamaSettings, weights: Weights) -> tuple[dict[str, Any], Weights]:
    """config.json and the weights, as transformers names them."""
    values = settings.filled().model_dump() | {"vocabulary": len(weights["embed_tokens.weight"])}
    config = {theirs: values[ours] for ours, (theirs, _) in _KEYS.items()}
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu"}
    if scaling := settings.rope_scaling:
        config["rope_scaling"] = scaling.model_dump(
            include={"rope_type", "factor"} if scaling.rope_type == "linear" else None
        )
    theirs = {f"model.{name}": array for name, array in weights.items() if name != "lm_head.weight"}
    return config, theirs if settings.tied else theirs | {"lm_head.weight": weights["lm_head.weight"]}
