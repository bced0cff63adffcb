"""A class for each pixel. The model gives (N, classes, H, W), and targets are int64 (N, H, W)."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fastnn import nn
from fastnn.core.backend import Shape
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import IGNORED, Dataset, Sample
from fastnn.nn.objective import PixelObjective
from fastnn.ops.constructors import arange
from fastnn.tasks import pictures
from fastnn.tasks.base import Batch, Columns, Evaluation, Json, Losses, Prediction, Summary
from fastnn.tasks.metrics import Counts
from fastnn.tasks.supervised import OnClasses

_SKETCH_SIDE = 64  # of the copy of each mask that is kept for the report
_COUNTED_AT_ONCE = 256  # masks, for `balance`


class Segmentation(OnClasses):
    name = "segmentation"
    objective_type = PixelObjective
    metrics = ("miou", "dice", "accuracy")
    predicts_masks = True

    def output_shape(self, specs: Mapping[str, Spec]) -> Shape:
        return self.info.outputs, *self.info.input_shape[1:]

    def class_counts(self, targets: np.ndarray) -> np.ndarray:
        counts = np.zeros(self.info.outputs, np.int64)
        for start in range(0, len(targets), _COUNTED_AT_ONCE):
            masks = targets[start : start + _COUNTED_AT_ONCE]
            counts += super().class_counts(masks[masks < self.info.outputs].astype(np.int64))
        return counts

    def divergence(self, outputs: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        return super().divergence(outputs.permute(0, 2, 3, 1), teachers.permute(0, 2, 3, 1), temperature)

    @property
    def _sketch_stride(self) -> int:
        return math.ceil(max(self.info.input_shape[1:]) / _SKETCH_SIDE)

    def observe(self, model: nn.Module, batch: Batch, losses: Losses) -> Batch:
        labels, stride = batch["target"], self._sketch_stride
        guesses = self.judged_outputs(model, batch, losses).argmax(1)
        classes = arange(self.info.outputs, device=labels.device)

        def count(pixels: Tensor) -> Tensor:
            return (pixels.flatten(1).unsqueeze(-1) == classes).float().sum(1)

        return {
            "right": count(labels.where(labels == guesses, IGNORED)),
            "guessed": count(guesses.where(labels != IGNORED, IGNORED)),
            "support": count(labels),
            "label sketch": labels[:, ::stride, ::stride],
            "guess sketch": guesses[:, ::stride, ::stride],
        }

    def summarize(self, columns: Columns) -> Summary:
        counts = Counts(*(columns[name].sum(0, dtype=np.float64) for name in Counts._fields))
        values = {"miou": counts.over_present(counts.iou), "dice": counts.macro_f1, "accuracy": counts.accuracy}
        per_class = counts.per_class(self.class_names, iou=counts.iou)
        return Summary({name: float(value) for name, value in values.items()}, {"per_class": per_class})

    def describe(self, evaluation: Evaluation, dataset: Dataset) -> dict[str, Json]:
        height = math.ceil(self.info.input_shape[1] / self._sketch_stride)

        def verdict(row: int) -> dict[str, Json]:
            picture = dataset.picture(evaluation.split, int(evaluation.samples[row]))
            masks = {name: evaluation.columns[f"{name} sketch"][row].reshape(height, -1) for name in ("label", "guess")}
            tinted = {
                name: pictures.with_mask(picture, mask.astype(int), self.info.outputs) for name, mask in masks.items()
            }
            return {"masks": {name: pictures.png(each) for name, each in tinted.items()}}

        colours = ["#" + colour.tobytes().hex() for colour in pictures.class_colours(self.info.outputs)]
        return {
            "scores": evaluation.details["per_class"],
            "colours": dict(zip(self.class_names, colours, strict=True)),
            "mistakes": self.mistakes(evaluation, dataset, verdict),
        }

    def show_sample(self, picture: np.ndarray, target: np.ndarray) -> Json:
        return {"png": pictures.png(pictures.with_mask(picture, target, self.info.outputs)), "label": ""}

    def decode(self, outputs: np.ndarray, sources: Sequence["str | Sample"], top: int) -> Iterator[Prediction]:
        for scores, source in zip(outputs, sources, strict=True):
            mask = self.preprocessor.class_map(scores, source).astype(np.uint8 if len(scores) <= 255 else np.uint16)
            shares = (
                np.bincount(mask.ravel(), minlength=len(scores))[: len(scores)] / mask.size
            )  # a crop leaves some unseen
            yield {"mask": mask, "shares": dict(zip(self.class_names, shares.tolist(), strict=True))}
