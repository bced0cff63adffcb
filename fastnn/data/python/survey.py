"""Which task the user's samples are for, and how many classes they have."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Literal

import numpy as np

from fastnn.data import labels
from fastnn.data.base import IGNORED, TARGET_FORMS, DataInfo, Fields, ModelNeeds, Split
from fastnn.data.python.preprocessor import PythonPreprocessor
from fastnn.data.python.settings import PythonSettings
from fastnn.data.python.source import Field, Layout, Source
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")
_TASK = ("data", "task")
_SHAPES = {
    "classification": "one integer",
    "multi_label": "a row of 0s and 1s",
    "segmentation": "integers of the image's height and width",
    "language_model": "integers of the input's shape",
}

# Chunks of a split's samples: all of them, or an even spread.
Scan = Callable[[Split, bool], Iterable[Fields]]


def survey(
    settings: PythonSettings, needs: ModelNeeds, train: Source, layout: Layout, scan: Scan
) -> PythonPreprocessor:
    inputs, target = layout.get("input") or next(iter(layout.values())), layout.get("target")
    task = _task(settings, layout, scan) if target and "input" in layout else "custom"
    if settings.task not in ("auto", task):
        raise UserError(f'{settings.task} needs "input" and "target", and the samples have {list(layout)}', _TASK)
    kind: Literal["image", "features", "tokens"] = "image" if len(inputs.shape) == 3 else "features"
    vocabulary = None
    if inputs.dtype == "int64" and len(inputs.shape) == 1 and "input" in layout:
        kind, vocabulary = "tokens", settings.vocab_size or getattr(train.data, "vocab_size", None)
        fields = ["input", "target"] if task == "language_model" else ["input"]
        vocabulary = vocabulary or 1 + max(
            _range(scan(split, True), fields, settings.ignore_index)[1] for split in ("train", "val")
        )

    classes = settings.classes or getattr(train.data, "classes", None)
    names = [str(each) for each in classes] if isinstance(classes, Sized) and isinstance(classes, Iterable) else None
    outputs = len(names) if names else classes if isinstance(classes, int) else 0
    if task == "language_model":
        names, outputs = None, vocabulary or 0
    elif TARGET_FORMS[task].holds == "class" and not outputs:
        low, high = _range(scan("train", True), ["target"], settings.ignore_index)
        outputs = max(high + 1, 2)
        if needs.any_targets and settings.task == "auto" and (low < 0 or outputs > labels.MAX_CLASSES):
            task, outputs = "custom", 1
        elif task == "segmentation" and high == 255:
            raise UserError(
                "masks hold 255: set data.ignore_index=255, or data.classes=256 if it is a class", ("data",)
            )
        elif outputs > labels.MAX_CLASSES:
            raise UserError(f"the targets reach {high:,}, too many for classes: set data.task=regression", _TASK)
        elif settings.task == "auto" and outputs > 20:
            logger.info("The targets are taken for %d classes. If they are amounts, set data.task=regression.", outputs)
    elif target and task in ("multi_label", "regression"):
        names, outputs = (names if task == "multi_label" else None), math.prod(target.shape)
        if names and len(names) != outputs:
            raise UserError(f"{len(names)} classes are named, and a target has {outputs} labels", ("data", "classes"))
    if task in ("classification", "multi_label", "segmentation"):
        names = names or [str(number) for number in range(outputs)]
    return PythonPreprocessor(
        layout, DataInfo(task, kind, inputs.shape, outputs, vocabulary), names, settings.ignore_index
    )


def _task(settings: PythonSettings, layout: Layout, scan: Scan) -> str:
    inputs, target = layout["input"], layout["target"]
    fits = _fitting_tasks(inputs, target)
    if settings.task != "auto":
        if not fits[settings.task]:
            problem = f"for {settings.task} a target is {_SHAPES[settings.task]}, and here it is {target}"
            raise UserError(f"{problem}, beside an input that is {inputs}", _TASK)
        return settings.task
    fits["multi_label"] &= target.shape != (1,) and all(
        np.isin(each["target"], (0, 1)).all() for each in scan("train", False)
    )
    return next(task for task, fit in fits.items() if fit)


def _fitting_tasks(inputs: Field, target: Field) -> dict[str, bool]:
    """The likeliest first."""
    is_whole = target.dtype != "float32"
    return {
        "classification": is_whole and not target.shape,
        "language_model": is_whole
        and inputs.dtype == "int64"
        and len(inputs.shape) == 1
        and target.shape == inputs.shape,
        "segmentation": is_whole and len(inputs.shape) == 3 and target.shape == inputs.shape[1:],
        "multi_label": len(target.shape) == 1,
        "regression": True,
    }


def _range(chunks: Iterable[Mapping[str, np.ndarray]], fields: Sequence[str], ignored: int) -> tuple[int, int]:
    """The lowest and the highest value, of those that are not ignored."""
    low = high = 0
    for values in (chunk[name].astype(np.int64) for chunk in chunks for name in fields):
        counted = values[(values != IGNORED) & (values != ignored)]
        low, high = counted.min(initial=low), counted.max(initial=high)
    return int(low), int(high)
