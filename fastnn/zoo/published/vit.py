"""transformers' ViT."""

import re
from typing import Any

from fastnn.data.base import DataInfo
from fastnn.zoo.published.base import ACTIVATIONS, ConfigFile, Published, Weights, pack

_NAMES = {
    r"^vit\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
    r"^classifier": "head",
}


def describe(config: ConfigFile) -> Published:
    config.require("architectures", ["ViTForImageClassification"], ["ViTModel"])
    config.require("problem_type", "single_label_classification")
    config.require("pruned_heads", {})
    size = config.get("image_size", 224)
    for name in ("image_size", "patch_size"):
        if not isinstance(config.get(name, 1), int):
            config.refuse(name, "one number")
    values = {
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "width": config.get("hidden_size", 768),
        "mlp_width": config.get("intermediate_size", 3072),
        "activation": config.choose("hidden_act", ACTIVATIONS, "gelu"),
        "dropout": config.get("hidden_dropout_prob", 0.0),
        "attention_dropout": config.get("attention_probs_dropout_prob", 0.0),
        "qkv_bias": config.get("qkv_bias", True),
        "norm_eps": config.get("layer_norm_eps", 1e-12),
        "patch": config.get("patch_size", 16),
    }
    labels = config.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
    channels = config.get("num_channels", 3)
    return Published(
        config.source,
        "vit",
        values,
        DataInfo("classification", "image", (channels, size, size), len(labels)),
        _convert,
        head="head",
        class_names=[labels[index] for index in sorted(labels, key=int)],
        image=_preprocessing(config.beside("preprocessor_config.json"), size, channels),
    )


def _preprocessing(config: ConfigFile, size: int, channels: int) -> dict[str, Any]:
    config.require("size", size, {"height": size, "width": size})
    config.require("do_resize", True)
    config.require("do_center_crop", False)
    config.require("do_rescale", True)
    config.require("rescale_factor", 1 / 255)
    normalized = config.get("do_normalize", True)
    return {
        "size": size,
        "crop_fraction": None,  # the whole image is squeezed into the square
        "interpolation": config.choose("resample", {2: "bilinear", 3: "bicubic"}, 2),
        "mean": config.get("image_mean", [0.5] * channels) if normalized else [0.0] * channels,
        "std": config.get("image_std", [0.5] * channels) if normalized else [1.0] * channels,
    }


def _convert(weights: Weights) -> Weights:
    for pattern, ours in _NAMES.items():
        weights = {re.sub(pattern, ours, name): values for name, values in weights.items()}
    pack(weights, ["query", "key", "value"], "qkv")
    return weights
