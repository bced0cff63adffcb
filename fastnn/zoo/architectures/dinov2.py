"""DINOv2 (Oquab et al., 2023): a ViT with a learned scale on each branch, whose head also reads the patches' mean."""

from dataclasses import replace
from typing import Literal

from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures import vit
from fastnn.zoo.architectures.base import Activation, Count, Positive
from fastnn.zoo.architectures.family import Key, Names
from fastnn.zoo.config_file import ConfigFile, Values


class DINOv2Settings(vit.ViTSettings):
    heads: Count = 6
    """Attention heads."""
    width: Count = 384
    """Features of each token."""
    patch: Count = 14
    """The side of each square patch, in pixels."""
    activation: Activation = "gelu"
    """Inside each MLP."""
    norm_eps: Positive = 1e-6
    """LayerNorm's epsilon."""
    layer_scale: float = 1.0
    """Where the learned scale on each branch's features starts."""
    pool: Literal["token", "mean", "token_and_mean"] = "token_and_mean"
    """What the head reads: the class token, the mean of the patches, or the two side by side."""


def _read(config: ConfigFile) -> Values:
    """A gated MLP is narrowed by a third, to keep its size."""
    inner = int(config.get("hidden_size", 768) * config.get("mlp_ratio", 4))
    return {"mlp_width": (inner * 2 // 3 + 7) // 8 * 8 if config.get("use_swiglu_ffn") else inner}


def _write(settings: DINOv2Settings, info: DataInfo) -> Values:
    if info.input_shape[1] != info.input_shape[2]:
        raise UserError("transformers' DINOv2 holds only a square table of positions: use --format onnx")
    ratio = (settings.mlp_width or 0) / settings.width * (1.5 if settings.gated_mlp else 1)
    return {"mlp_ratio": round(ratio), "use_mask_token": False}


def _names(settings: DINOv2Settings) -> Names:
    gated = {"mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"} if settings.gated_mlp else {}
    scales = {"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1"}
    return {**vit.TRANSFORMERS_NAMES, **scales, **gated}


_TIMM_SIZES: dict[str, Values] = {
    "small": {"width": 384, "depth": 12, "heads": 6},
    "base": {"width": 768, "depth": 12, "heads": 12},
    "large": {"width": 1024, "depth": 24, "heads": 16},
    "giant": {"width": 1536, "depth": 40, "heads": 24, "gated_mlp": True, "mlp_ratio": 2.66667 * 2},
}
_TIMM_KINDS: dict[str, Values] = {"dinov2": {}, "reg4_dinov2": {"registers": 4, "class_position": False}}

DINOv2Settings.families = (
    replace(
        vit.TRANSFORMERS,
        model_type="dinov2",
        stem="Dinov2",
        processor="Bit",
        keys={
            **vit.TRANSFORMERS_KEYS,
            "norm_eps": Key("layer_norm_eps", 1e-6),
            "patch": Key("patch_size", 14),
            "layer_scale": Key("layerscale_value", 1.0),
            "gated_mlp": Key("use_swiglu_ffn", False),
            "drop_path": Key("drop_path_rate", 0.0),
        },
        read=_read,
        write=_write,
        prefix="dinov2.",
        names=_names,
    ),
    replace(
        vit.TIMM,
        models={
            f"vit_{size}_patch14_{kind}": sizes | more | {"pool": "token"}
            for size, sizes in _TIMM_SIZES.items()
            for kind, more in _TIMM_KINDS.items()
        },
    ),
)
