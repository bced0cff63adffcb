"""How an image becomes a model's input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from fastnn.core.random import Noise
from fastnn.data import stored
from fastnn.data.base import DataInfo, ModelNeeds, Preprocessor, Sample, TaskName
from fastnn.data.images.settings import ImageSettings, PhotoSettings
from fastnn.data.labels import Targets
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.ops.augment import Draw, Rendering, render_batch

if TYPE_CHECKING:  # these import Pillow, which arrays of images do not need
    from fastnn.data.images.framing import Framing
    from fastnn.data.images.legend import Legend

Published = Mapping[str, Any]  # `ModelNeeds.image`, or the like of an earlier run
_MEASURED_PIXELS = 1 << 21  # enough for a mean and a standard deviation, and quick


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    """An image is brought to the size `kept`, by `fit`. The middle `seen` of that is resized to `size`."""

    kept: tuple[int, int]
    seen: tuple[int, int]
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: Sequence[str] | None = None
    interpolation: str = "bicubic"
    full_scale: float = 255.0  # the kept value that counts as 1
    target_mean: tuple[float, ...] = ()  # for regression
    target_std: tuple[float, ...] = ()
    target_names: Sequence[str] = ()
    task: TaskName = "classification"  # or regression, wherever there is a `target_mean`
    fit: Literal["crop", "pad", "stretch"] = "crop"
    value_range: tuple[float, float] | None = None  # black and white, for photos of more than 8 bits
    file_column: str | None = None  # of the table that named the photos, so that `predict` can take one like it
    legend: Legend | None = None  # of mask files
    # As fastnn 0.1 did: JPEGs are decoded at reduced size, and random crops come from within `kept`.
    legacy: bool = False
    rounds_down: bool = False  # where the middle lies between two pixels, as transformers' processors do
    file_root: str | None = None  # given to `predict`, and not stored

    @classmethod
    def load(cls, folder: Path, values: JsonObject) -> ImagePreprocessor:
        fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
        if "fit" not in fields:
            fields |= {"fit": "stretch" if fields.pop("squeeze", False) else "crop", "legacy": True}
        if legend := fields.get("legend"):
            from fastnn.data.images.legend import Legend

            fields["legend"] = Legend(**legend | {"codes": tuple(legend["codes"])})
        return cls(**fields)

    @classmethod
    def published(cls, image: Published, class_names: Sequence[str] | None) -> ImagePreprocessor:
        size, fraction = as_size(image.get("size")) or (224, 224), image.get("crop_fraction")
        mean, std, interpolation = tuple(image["mean"]), tuple(image["std"]), image.get("interpolation") or "bicubic"
        kept = kept_size(size, fraction or 1.0)
        prepared = cls(kept, size, size, mean, std, class_names, interpolation, fit="crop" if fraction else "stretch")
        return replace(prepared, rounds_down=image.get("rounds_down", False))

    def overridden(self, settings: ImageSettings) -> ImagePreprocessor:
        """With whatever `settings` give in place of its own."""
        changes: dict[str, Any] = {
            name: _for_each_channel(values, self.channels, name)
            for name in ("mean", "std")
            if (values := getattr(settings, name))
        }
        size = changes["size"] = as_size(settings.size) or self.size
        if isinstance(settings, PhotoSettings):
            changes |= {name: v for name in ("fit", "interpolation", "value_range") if (v := getattr(settings, name))}
            seen = changes["seen"] = size if self.seen == self.size else self.seen
            if settings.crop_fraction or seen != self.seen:
                changes["kept"] = kept_size(seen, settings.crop_fraction or self.seen[0] / self.kept[0])
        return replace(self, **changes)

    def files(self) -> dict[str, bytes]:
        return stored.files("image", **{name: value for name, value in asdict(self).items() if name != "file_root"})

    def reading_with(self, **keys: object) -> Preprocessor:
        """For a table of file names: `image` is their column, and `root` the folder that they start from."""
        names = {"image": "file_column", "root": "file_root"}
        if others := {key: value for key, value in keys.items() if key not in names}:
            return super().reading_with(**others)
        changes: dict[str, Any] = {names[key]: str(value) for key, value in keys.items()}
        if not (changed := replace(self, **changes)).file_column:
            raise UserError("root is for a table of file names: name their column too, as data.image", ("data", "root"))
        return changed

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def targets(self) -> Targets:
        return Targets(self.info().task, self.target_names, self.class_names, self.target_mean, self.target_std)

    def with_targets(self, targets: Targets) -> ImagePreprocessor:
        return replace(
            self,
            task=targets.task,
            class_names=targets.class_names,
            target_names=tuple(targets.names),
            target_mean=tuple(targets.mean),
            target_std=tuple(targets.std),
        )

    @property
    def framing(self) -> Framing:
        from fastnn.data.images.framing import Framing

        return Framing(
            self.kept,
            self.seen,
            self.channels,
            self.interpolation,
            self.fit,
            self.value_range,
            self.legacy,
            self.rounds_down,
        )

    def info(self) -> DataInfo:
        task = "regression" if self.target_mean else self.task
        return DataInfo(task, "image", (self.channels, *self.size), len(self.target_mean or self.class_names or ()))

    def affine(self) -> np.ndarray:
        mean, std = np.array(self.mean), np.array(self.std)
        return np.stack([1 / (self.full_scale * std), -mean / std]).astype(np.float32)

    def rendering(self) -> Rendering:
        rounded = math.floor if self.rounds_down else round
        top, left = (rounded((kept - seen) / 2) for kept, seen in zip(self.kept, self.seen, strict=True))
        grey = float(np.mean(self.mean)) * self.full_scale
        return Rendering(self.size, (top, left, *self.seen), len(self.class_names or ()), grey)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """(N, C, H, W) for the model, from kept pixels (N, H, W, C), by the kernel that validation uses."""
        noise = Noise(np.zeros(2, np.int64), 0, 0, (len(pixels), len(Draw)))
        ids = np.arange(len(pixels))[None]
        return render_batch(pixels, None, ids, noise, 0, self.affine(), None, self.rendering())[0].transpose(0, 3, 1, 2)

    def target_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.target_std) + np.array(self.target_mean) if self.target_mean else outputs

    def read(
        self, inputs: Sequence[str], batch_size: int, skip_unreadable: bool = False
    ) -> Iterator[tuple[list[str], np.ndarray]]:
        from fastnn.data.images.inputs import named_pixels

        for names, pixels in named_pixels(inputs, self, batch_size, skip_unreadable):
            yield names, self.normalise(pixels)

    def convert(self, samples: Sequence[Sample]) -> np.ndarray:
        from fastnn.data.images.inputs import sample_pixels

        return self.normalise(np.stack([sample_pixels(sample, self) for sample in samples]))

    def class_map(self, scores: np.ndarray, source: str | Sample) -> np.ndarray:
        """What a crop has hidden from the model gets 255, or the first number after the classes."""
        from fastnn.data.images.inputs import own_size

        return self.framing.class_map(scores, own_size(source, self), unseen=max(255, len(scores)))


def inherited_from(needs: ModelNeeds, full_scale: float = 255.0) -> Published:
    """How the weights that training starts from had their images prepared: by an earlier run, or as published."""
    earlier = needs.earlier
    if not isinstance(earlier, ImagePreprocessor) or earlier.full_scale != full_scale:
        return needs.image
    names = ("size", "mean", "std", "interpolation", "fit", "value_range", "rounds_down")
    same = {name: getattr(earlier, name) for name in names}
    return same | {"crop_fraction": min(seen / kept for seen, kept in zip(earlier.seen, earlier.kept, strict=True))}


def as_size(size: int | Sequence[int] | None) -> tuple[int, int] | None:
    if not size:
        return None
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def chosen_size(settings: ImageSettings, image: Published, default: tuple[int, int]) -> tuple[int, int]:
    return as_size(settings.size) or as_size(image.get("size")) or default


def kept_size(size: tuple[int, int], crop_fraction: float) -> tuple[int, int]:
    return int(size[0] / crop_fraction + 1e-6), int(size[1] / crop_fraction + 1e-6)


def measured_ids(samples: int, kept: tuple[int, int]) -> np.ndarray:
    """Evenly spread training images, on which to measure mean and standard deviation."""
    count = min(samples, max(256, _MEASURED_PIXELS // (kept[0] * kept[1])))
    return np.arange(count) * samples // count


def statistics(
    settings: ImageSettings, image: Published, pixels: np.ndarray, full_scale: float = 255.0
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and std for each channel: the config's, else the published model's, else those of `pixels`."""
    channels, chosen = pixels.shape[-1], []
    for name in ("mean", "std"):
        if not (values := getattr(settings, name) or image.get(name)):
            measure = getattr(np, name)
            values = [float(measure(pixels[..., each], dtype=np.float64)) / full_scale for each in range(channels)]
            values = [float(f"{value:.6g}") or float(name == "std") for value in values]
        chosen.append(_for_each_channel(values, channels, name))
    return chosen[0], chosen[1]


def _for_each_channel(values: Sequence[float], channels: int, name: str) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise UserError(f"{name} has {len(values)} values, and the images {channels} channels", ("data", name))
    return tuple(values) * (channels // len(values))
