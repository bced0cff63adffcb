"""How a published model's images are prepared, as `ModelNeeds.image`."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastnn.zoo.config_file import ConfigFile, Values

FILE = "preprocessor_config.json"

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
# What each of transformers' image processors takes for a setting that its file leaves out.
_PROCESSORS: dict[str, Values] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "Bit": {"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224, **_CLIP},
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875},
    "EfficientNet": {"size": 346, "resample": 3, "crop_size": 289, "include_top": True},
}
_SQUEEZED_FROM = 384  # ConvNext's processor crops only images that are smaller


def of_timm(config: ConfigFile) -> Values:
    config.require("pretrained_cfg.interpolation", "bilinear", "bicubic")
    fraction = config.get("pretrained_cfg.crop_pct", 0.875)
    config.require("pretrained_cfg.crop_mode", "center", *(["squash"] if fraction == 1 else []))
    channels, *size = config.get("pretrained_cfg.input_size", [3, 224, 224])
    return _image(
        size,
        None if config.get("pretrained_cfg.crop_mode") == "squash" else fraction,
        config.get("pretrained_cfg.interpolation", "bilinear"),
        np.resize(config.get("pretrained_cfg.mean", _IMAGENET["image_mean"]), channels),
        np.resize(config.get("pretrained_cfg.std", _IMAGENET["image_std"]), channels),
    )


def of_transformers(model: ConfigFile, processor: str) -> Values:
    """With no file of its own, a model gets its usual `processor`, at the size that its config names."""
    file = model.beside(FILE)
    for key in ("image_processor_type", "feature_extractor_type"):
        if file.get(key):
            processor = re.split("ImageProcessor|FeatureExtractor", str(file.get(key)))[0]
            if processor not in _PROCESSORS:
                file.refuse(key, ", ".join(_PROCESSORS))
            break
    own_size = list(model.pair("image_size", 224))
    given = file.values or {"size": own_size, "crop_size": own_size}
    file = replace(file, values=_PROCESSORS[processor] | given)
    file.require("do_resize", True)
    filter_name = file.choose("resample", FILTERS)
    image = _image(*_geometry(file, processor), filter_name, *_statistics(file, model.get("num_channels", 3)))
    return image | {"rounds_down": True}


def _geometry(file: ConfigFile, processor: str) -> tuple[tuple[int, int], float | None]:
    """The size that the model sees, and its share of the resized image's shorter side."""
    size = _size(file, "size")
    keeps_shape = file.get("size.shortest_edge") or (processor == "Bit" and isinstance(file.get("size"), int))
    if processor == "ConvNext":
        return size, file.get("crop_pct") if size[0] < _SQUEEZED_FROM else None
    crop = _size(file, "crop_size") if file.get("do_center_crop") else None
    if not keeps_shape and crop in (None, size):
        return size, None
    if not keeps_shape or crop is None or not crop[0] == crop[1] <= size[0]:
        file.refuse("size", "a height and width with no crop, or a shortest edge with a square crop inside it")
    return crop, crop[0] / size[0]


def _size(file: ConfigFile, name: str) -> tuple[int, int]:
    if not isinstance(file.get(name), dict):
        return file.pair(name, 224)
    side = file.get(f"{name}.shortest_edge")
    return file.get(f"{name}.height", side), file.get(f"{name}.width", side)


def _statistics(file: ConfigFile, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """All of the processor's scalings, as one mean and standard deviation of pixels that run from 0 to 1."""
    own_mean, own_std = (np.resize(file.get(key, 0.5), channels) for key in ("image_mean", "image_std"))
    mean, std = (own_mean, own_std) if file.get("do_normalize", True) else (np.zeros(channels), np.ones(channels))
    if file.get("include_top"):  # EfficientNet's processor divides a second time
        std = std * own_std
    if not file.get("do_rescale", True):
        return mean / 255, std / 255
    white = 255 * file.get("rescale_factor", 1 / 255)
    return (mean + bool(file.get("rescale_offset"))) / white, std / white


def _image(
    size: Sequence[int], fraction: float | None, interpolation: str, mean: np.ndarray, std: np.ndarray
) -> Values:
    return {
        "size": size[0] if size[0] == size[1] else list(size),
        "crop_fraction": fraction,  # None: the whole image is squeezed into the size
        "interpolation": interpolation,
        "mean": mean.tolist(),
        "std": std.tolist(),
    }
