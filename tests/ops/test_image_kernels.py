import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from fastnn.core.backend import get_backend
from fastnn.core.random import Noise
from fastnn.ops import augment_policy
from fastnn.ops.augment import IGNORED
from fastnn.ops.augment_policy import Change
from fastnn.ops.crops import FILTERS, resize_crops

PIXELS = np.random.default_rng(0).normal((90, 120, 150), 25, (70, 66, 3)).clip(0, 255).astype(np.uint8)
MASK = (PIXELS[..., 0] % 5).astype(np.int64)


def changed(policy, pixels, device, count=1):
    backend = get_backend(device)
    images, masks = (backend.upload(np.stack([each] * count)) for each in (pixels.astype(np.float32), MASK))
    noise = Noise(backend.upload(np.array([3, 4])), 7, 0, (count + 2,))
    return [*map(backend.download, augment_policy.apply_policy(images, masks, backend.upload(policy), noise, 3, 77.0))]


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("row", "pillow"),
    [
        ((Change.NONE,), lambda image: image),
        ((Change.BRIGHTNESS, 1.6), lambda image: ImageEnhance.Brightness(image).enhance(1.6)),
        ((Change.SATURATION, 0.3), lambda image: ImageEnhance.Color(image).enhance(0.3)),
        ((Change.CONTRAST, 1.7), lambda image: ImageEnhance.Contrast(image).enhance(1.7)),
        ((Change.SHARPNESS, 1.9), lambda image: ImageEnhance.Sharpness(image).enhance(1.9)),
        ((Change.POSTERIZE, 32), lambda image: ImageOps.posterize(image, 3)),
        ((Change.SOLARIZE, 100), lambda image: ImageOps.solarize(image, 100)),
        ((Change.AUTOCONTRAST,), ImageOps.autocontrast),
        ((Change.EQUALIZE,), ImageOps.equalize),
    ],
)
def test_each_change_of_colour_is_pillows_but_for_rounding(device, mode, row, pillow):
    image = Image.fromarray(PIXELS).convert(mode)
    (pixels,), (mask,) = changed(augment_policy.table([row]), np.atleast_3d(image), device)
    np.testing.assert_allclose(pixels, np.atleast_3d(pillow(image)), atol=1.5)
    np.testing.assert_array_equal(mask, MASK)


def test_a_warp_is_pillows_and_moves_the_mask(device):
    (pixels,), (mask,) = changed(augment_policy.rotation(20)[-1:], PIXELS, device)
    wanted = np.asarray(Image.fromarray(MASK.astype(np.int32)).rotate(20, fillcolor=IGNORED))
    assert (mask != wanted).mean() < 0.002 and (mask == IGNORED).mean() > 0.1
    np.testing.assert_allclose(pixels[0, 0], 77)
    inner = np.s_[15:-15, 15:-15]
    np.testing.assert_allclose(
        pixels[inner], np.asarray(Image.fromarray(PIXELS).rotate(20, Image.BILINEAR))[inner], atol=1.01
    )


@pytest.mark.gpu
def test_the_gpu_draws_the_changes_that_the_cpu_does():
    policy = augment_policy.rand_augment(13, PIXELS.shape[:2])
    (pixels, masks), (wanted, wanted_masks) = (changed(policy, PIXELS, device, 24) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(pixels, wanted, atol=5e-3)
    assert (masks != wanted_masks).mean() < 1e-3  # a place half way between two pixels may round either way


@pytest.mark.gpu
@pytest.mark.parametrize("interpolation", FILTERS)
def test_the_gpu_resizes_crops_as_pillow_does(interpolation):
    crops = [PIXELS, PIXELS[:1, :1], PIXELS[:24, :20], PIXELS[:9, :61], PIXELS[:55, :7]]
    starts = np.cumsum([0] + [crop.size for crop in crops[:-1]])
    places = np.array([(start, *crop.shape[:2], 3 * crop.shape[1]) for start, crop in zip(starts, crops, strict=True)])
    packed, results = np.concatenate([crop.ravel() for crop in crops]), []
    for backend in map(get_backend, ("cuda", "cpu")):
        out = backend.empty((len(crops), 24, 20, 3), np.uint8)
        resize_crops(backend.upload(packed), backend.upload(places), interpolation, out)
        results.append(backend.download(out).astype(int))
    np.testing.assert_array_equal(results[0][2], crops[2])
    assert np.abs(results[0] - results[1]).max() <= 1 and (results[0] != results[1]).mean() < 0.02
