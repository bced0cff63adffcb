"""timm's ResNets. Their weights already have our names."""

from fastnn.data.base import DataInfo
from fastnn.zoo.published.base import ConfigFile, Published

_VARIANTS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet26": ("bottleneck", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}


def describe(config: ConfigFile) -> Published:
    block, depths = config.choose("architecture", _VARIANTS)
    config.require("model_args", {})
    config.require("global_pool", "avg")
    config.require("pretrained_cfg.crop_mode", "center")
    config.require("pretrained_cfg.interpolation", "bilinear", "bicubic")
    channels, height, width = config.get("pretrained_cfg.input_size", [3, 224, 224])
    if height != width:
        config.refuse("pretrained_cfg.input_size", "square images")
    classes = config.get("num_classes", config.get("pretrained_cfg.num_classes", 1000))
    names = config.get("label_names", config.get("pretrained_cfg.label_names"))
    image = {
        "size": height,
        "crop_fraction": config.get("pretrained_cfg.crop_pct", 0.875),
        "interpolation": config.get("pretrained_cfg.interpolation", "bilinear"),
        "mean": config.get("pretrained_cfg.mean", [0.485, 0.456, 0.406]),
        "std": config.get("pretrained_cfg.std", [0.229, 0.224, 0.225]),
    }
    return Published(
        config.source,
        "resnet",
        {"block": block, "depths": depths},
        DataInfo("classification", "image", (channels, height, width), classes),
        convert=lambda weights: weights,
        head="fc",
        class_names=names or [str(index) for index in range(classes)],
        image=image,
    )
