"""From pixels on the device to a batch: which kernels the `augment` settings call for."""

import dataclasses
from dataclasses import replace

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.backend import Array, Backend
from fastnn.core.op import Spec
from fastnn.core.random import Noise
from fastnn.core.tensor import Tensor
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.settings import AugmentSettings, RandAugmentSettings
from fastnn.data.order import Order
from fastnn.errors import UserError
from fastnn.ops import augment_policy
from fastnn.ops.augment import Draw, Rendering, render_batch

SITE = 1 << 32  # far from the sites of a model's dropout. Each policy takes one after it
_MOVES = ("crop_padding", "padding_mode", "resized_crop", "flip", "vertical_flip")


class Renderer:
    """Makes one rank's batches. With no policy that is one kernel; else the policies come between its two halves."""

    def __init__(self, backend: Backend, images: ImagePreprocessor, augment: AugmentSettings, order: Order) -> None:
        plain, info = images.rendering(), images.info()
        known = {field.name for field in dataclasses.fields(Rendering)}
        chosen = {name: value for name, value in vars(augment).items() if name in known}
        self._how, self.order = replace(plain, **chosen), order
        self.partners = int(self._how.mixes)  # samples needed beyond this rank's own
        self._affine = backend.upload(images.affine())
        self._quantiles = backend.upload(self._how.mix_quantiles()) if self._how.mixes else None
        self._policies = [backend.upload(policy) for policy in _policies(augment, images.size)]
        if self._policies:
            self._moves = replace(plain, **{name: chosen.pop(name) for name in _MOVES})
            self._how = replace(plain, box=(0, 0, *plain.size), **chosen)
            self._unscaled = backend.upload(np.array([[1], [0]], np.float32).repeat(images.channels, axis=1))
            self._in_turn = backend.upload(np.arange(order.size + self.partners, dtype=dtypes.int64)[None])

        target, self.target_dtype = Spec((order.size, info.outputs), dtypes.float32), dtypes.float32
        if info.target.per == "pixel":
            target = Spec((order.size, *images.size), dtypes.int64)
            self.target_dtype = np.dtype(np.int16 if info.outputs <= 2**15 else np.int32)
        elif info.target.holds == "class":
            target, self.target_dtype = target if self._how.mixes else Spec((order.size,), dtypes.int64), dtypes.int64
        self.specs = {"input": Spec((order.size, *info.input_shape), dtypes.float32), "target": target}

    def __call__(self, pixels: Array, targets: Array, ids: Array, key: Array) -> dict[str, Tensor]:
        noise, first = Noise(key, SITE, 0, (self.order.whole, len(Draw))), self.order.first_sample
        if self._policies:
            pixels, moved = render_batch(pixels, targets, ids, noise, first, self._unscaled, None, self._moves)
            assert moved is not None
            masks = moved if moved.ndim == 3 else None
            for site, policy in enumerate(self._policies, SITE + 1):
                draws = Noise(key, site, 0, (self.order.whole,))
                pixels, masks = augment_policy.apply_policy(pixels, masks, policy, draws, first, self._how.grey)
            targets, ids = moved if masks is None else masks, self._in_turn
        pixels, moved = render_batch(pixels, targets, ids, noise, first, self._affine, self._quantiles, self._how)
        assert moved is not None
        return {"input": Tensor(arrays.channels_first(pixels)), "target": Tensor(moved)}


def _policies(augment: AugmentSettings, size: tuple[int, int]) -> list[np.ndarray]:
    policies = [augment_policy.rotation(augment.rotate)] if augment.rotate else []
    if augment.rand_augment:
        chosen = RandAugmentSettings() if augment.rand_augment is True else augment.rand_augment
        policies += [augment_policy.rand_augment(chosen.magnitude, size)] * chosen.ops
    return [*policies, augment_policy.trivial_augment()] if augment.trivial_augment else policies


def check_augment(augment: AugmentSettings, images: ImagePreprocessor) -> None:
    def first_of(*names: str) -> str | None:
        return next((name for name in names if getattr(augment, name)), None)

    side, channels, target = min(images.size), images.channels, images.info().target
    colours = first_of("hue", "color_jitter", "rand_augment", "trivial_augment")
    problems = [
        ("crop_padding", augment.crop_padding >= side, f"must be less than the image's side, {side}"),
        (colours, images.full_scale != 255, "needs uint8 pixels"),
        (colours, channels not in (1, 3), f"needs grey or RGB images, and these have {channels} channels"),
        (first_of("rotate"), channels > 32, f"takes up to 32 channels, and these images have {channels}"),
        (first_of("hue"), channels == 1, "needs colour images, and these are grey"),
        (first_of("mixup", "cutmix"), target.holds == "amounts", "needs classes, and this is a regression"),
        (first_of("mixup"), target.per == "pixel", "cannot blend masks: use cutmix, which pastes them"),
    ]
    for name, applies, problem in problems:
        if name and applies:
            raise UserError(f"{name} {problem}", ("data", "augment", name))
