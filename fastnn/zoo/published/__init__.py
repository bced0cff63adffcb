"""Published models, from `hf:OWNER/NAME` or a folder. Their own files say what they are."""

from fastnn.zoo.published import gpt2, llama, resnet, vit
from fastnn.zoo.published.base import KEY, ConfigFile, Published
from fastnn.zoo.published.weights import load_weights

__all__ = ["Published", "load_weights", "open_published"]

_FAMILIES = {"gpt2": gpt2, "llama": llama, "vit": vit}


def open_published(source: str) -> Published:
    """Reads the model's settings, and none of its weights."""
    from fastnn.data import hub

    folder = hub.resolve(source, ["config.json", "generation_config.json", "preprocessor_config.json"], KEY)
    config = ConfigFile(source, folder / "config.json")
    config.require("quantization_config", None)
    config.require("auto_map", None)  # it brings code of its own
    if config.get("architecture") is not None and config.get("model_type") is None:
        return resnet.describe(config)
    return config.choose("model_type", _FAMILIES).describe(config)
