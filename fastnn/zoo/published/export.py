"""One of our models as transformers names it, by the tables that also import it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fastnn.core.modes import using
from fastnn.data.base import TARGET_FORMS, DataInfo
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.errors import UserError
from fastnn.zoo.architectures.base import Architecture
from fastnn.zoo.architectures.family import Transformers
from fastnn.zoo.config_file import ConfigFile, Values
from fastnn.zoo.published.describe import TASKS, class_name
from fastnn.zoo.published.files import Weights
from fastnn.zoo.published.preprocessing import FILTERS

_ONLY_IN_TRAINING = ("dropout", "drop_path", "zero_init_residual", "context")  # endings of keys


def to_transformers(
    settings: Architecture,
    weights: Mapping[str, np.ndarray],
    info: DataInfo,
    class_names: Sequence[str] | None = None,
    like: str | None = None,
) -> tuple[Values, Weights]:
    """config.json and the weights. `like` is the model type to prefer, where several fit."""
    family, config, theirs = _fitting_family(settings, info, like)
    config |= {"architectures": [class_name(family, info.task)]}
    if info.target.per != "token":
        labels = class_names or [f"LABEL_{index}" for index in range(info.outputs)]
        config |= {
            "id2label": {str(index): name for index, name in enumerate(labels)},
            "label2id": {name: index for index, name in enumerate(labels)},
            "problem_type": next(kind for kind, task in TASKS.items() if TARGET_FORMS[task] == info.target),
        }
    if info.input_kind == "image":
        channels, height, width = info.input_shape
        config |= {"num_channels": channels, "image_size": height if height == width else [height, width]}
    with using(shapes_only=True):
        model = theirs.build(info)
    own = dict([*model.named_parameters(), *model.named_buffers()])
    absent = [name for name in own.keys() & model.state_dict() if name not in weights and not name.endswith(".bias")]
    if changed := sorted([*absent, *(weights.keys() - model.state_dict().keys())]):
        raise UserError(f"the model's layers were changed, as {changed[0]} shows: use --format onnx")
    renamed: Weights = {}
    for name in (name for name in model.state_dict() if name in own):  # a tied weight comes once
        values = weights[name] if name in weights else np.zeros(own[name].shape, np.float32)
        values = values[..., None, None] if name.endswith(family.pointwise) else values
        names = family.their_names(theirs, name)
        parts = np.split(values.T if name.endswith(family.transposed) else values, len(names))
        renamed.update(zip(names, parts, strict=True))
    counters = [name.replace("running_mean", "num_batches_tracked") for name in renamed if "running_mean" in name]
    return config, renamed | {name: np.zeros((), np.int64) for name in counters}


def their_names(settings: Architecture, info: DataInfo, name: str, like: str | None = None) -> tuple[str, ...]:
    """Of one of our parameters or layers. There are several where ours stacks theirs."""
    family, _, theirs = _fitting_family(settings, info, like)
    return family.their_names(theirs, name)


def image_processor(ours: ImagePreprocessor) -> Values:
    """preprocessor_config.json."""
    (height, width), exact = ours.size, ours.seen == ours.size and ours.value_range is None
    if not exact or ours.fit == "pad" or (ours.fit == "crop" and height != width):
        raise UserError("transformers has no processor that prepares images as this model needs: use --format onnx")
    rows, columns = ours.kept
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": rows} if ours.fit == "crop" else {"height": rows, "width": columns},
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "resample": next(number for number, name in FILTERS.items() if name == ours.interpolation),
        "do_convert_rgb": ours.channels == 3,
        "rescale_factor": 1 / ours.full_scale,
        "image_mean": list(ours.mean),
        "image_std": list(ours.std),
    }


def _fitting_family(
    settings: Architecture, info: DataInfo, like: str | None
) -> tuple[Transformers, Values, Architecture]:
    """A family fits if its config, read back, gives the same model. Returns it, the config, and what that gives."""
    ours, obstacles = settings.filled(info), []
    families = [each for each in settings.families if isinstance(each, Transformers)]
    for family in sorted(families, key=lambda each: each.model_type != like):
        config = family.config(ours, info) | ({} if info.pad_id is None else {"pad_token_id": info.pad_id})
        values = family.values(ConfigFile("the export", Path("config.json"), config))
        theirs = type(settings).model_validate(values).filled(info)
        differing = [key for key, value in ours if not _equivalent(key, value, getattr(theirs, key))]
        if not differing:
            return family, config, theirs
        obstacles.append(differing)
    keys = ", ".join(f"`{key}: {getattr(ours, key)}`" for key in min(obstacles, key=len, default=[]))
    reason = f"with {keys}" if keys else "of this architecture"
    raise UserError(f"transformers has no model {reason}: use --format onnx")


def _equivalent(key: str, ours: object, theirs: object) -> bool:
    """A bias that only their model has is written as zeros."""
    return ours == theirs or key.endswith(_ONLY_IN_TRAINING) or (key.endswith("bias") and theirs is True)
