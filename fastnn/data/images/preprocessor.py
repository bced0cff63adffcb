"""How an image becomes a model's input."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastnn.core.random import Noise
from fastnn.data import stored
from fastnn.data.base import DataInfo, Preprocessor
from fastnn.data.images.settings import ImageSettings
from fastnn.errors import UserError
from fastnn.ops.augment import Draw, Rendering, render_batch

_MEASURED_PIXELS = 1 << 21  # enough for a mean and a standard deviation, and quick


@dataclass(frozen=True)
class ImagePreprocessor(Preprocessor):
    """An image is scaled to cover `kept` and cut to it. The centre `seen` of that is resized to `size`."""

    kept: tuple[int, int]
    seen: tuple[int, int]
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: Sequence[str] | None = None
    interpolation: str = "bicubic"
    full_scale: float = 255.0  # the stored value that counts as 1
    target_mean: tuple[float, ...] = ()  # for regression
    target_std: tuple[float, ...] = ()
    squeeze: bool = False  # the whole image is scaled to `kept`, whatever its shape

    @classmethod
    def load(cls, folder: Path, values: dict[str, Any]) -> ImagePreprocessor:
        fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
        return cls(**fields)

    @classmethod
    def published(cls, image: dict[str, Any], class_names: Sequence[str] | None) -> ImagePreprocessor:
        size = published_size(image) or (224, 224)
        kept = kept_size(size, image.get("crop_fraction") or 1.0)
        interpolation = image.get("interpolation") or "bicubic"
        mean, std = tuple(image["mean"]), tuple(image["std"])
        return cls(kept, size, size, mean, std, class_names, interpolation, squeeze=not image.get("crop_fraction"))

    def files(self) -> dict[str, bytes]:
        return stored.files("image", **asdict(self))

    @property
    def channels(self) -> int:
        return len(self.mean)

    def info(self) -> DataInfo:
        shape = (self.channels, *self.size)
        if self.target_mean:
            return DataInfo("regression", "image", shape, len(self.target_mean))
        return DataInfo("classification", "image", shape, len(self.class_names or ()))

    def affine(self) -> np.ndarray:
        mean, std = np.array(self.mean), np.array(self.std)
        return np.stack([1 / (self.full_scale * std), -mean / std]).astype(np.float32)

    def rendering(self, **augment: Any) -> Rendering:
        top, left = (round((kept - seen) / 2) for kept, seen in zip(self.kept, self.seen, strict=True))
        grey = float(np.mean(self.mean)) * self.full_scale
        return Rendering(self.size, (top, left, *self.seen), len(self.class_names or ()), grey, **augment)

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
        from fastnn.data.images.reading import named_pixels

        with ThreadPoolExecutor() as pool:
            for are_arrays, group in itertools.groupby(inputs, lambda name: name.lower().endswith((".npy", ".npz"))):
                for names, pixels in named_pixels(list(group), are_arrays, self, batch_size, pool, skip_unreadable):
                    yield names, self.normalise(pixels)


def published_size(image: dict[str, Any]) -> tuple[int, int] | None:
    size = image.get("size")
    if not size:
        return None
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def chosen_size(settings: ImageSettings, image: dict[str, Any], default: tuple[int, int]) -> tuple[int, int]:
    return (settings.size, settings.size) if settings.size else published_size(image) or default


def kept_size(size: tuple[int, int], crop_fraction: float) -> tuple[int, int]:
    return int(size[0] / crop_fraction + 1e-6), int(size[1] / crop_fraction + 1e-6)


def measured_ids(samples: int, kept: tuple[int, int]) -> np.ndarray:
    """Evenly spread training images, on which to measure mean and standard deviation."""
    count = min(samples, max(256, _MEASURED_PIXELS // (kept[0] * kept[1])))
    return np.arange(count) * samples // count


def statistics(
    settings: ImageSettings, image: dict[str, Any], pixels: np.ndarray, full_scale: float = 255.0
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Mean and std for each channel: the config's, else the published model's, else those of `pixels`."""
    channels = pixels.shape[-1]
    chosen = {"mean": settings.mean or image.get("mean"), "std": settings.std or image.get("std")}
    for name, values in chosen.items():
        if not values:
            measure = getattr(np, name)
            values = [float(measure(pixels[..., each], dtype=np.float64)) / full_scale for each in range(channels)]
            values = [float(f"{value:.6g}") or float(name == "std") for value in values]
        elif len(values) not in (1, channels):
            raise UserError(f"{name} has {len(values)} values, and the images {channels} channels", ("data", name))
        chosen[name] = tuple(values) * (channels // len(values))
    return chosen["mean"], chosen["std"]  # type: ignore[return-value]
