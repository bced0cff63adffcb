import numpy as np
import pytest

from fastnn.data.base import Shard
from fastnn.errors import UserError
from fastnn.ops.augment import LUMA, Rendering
from tests.data.helpers import opened, training, validation

EVERYTHING = {"flip": True, "color_jitter": 0.4, "hue": 0.1, "erase": 0.5, "mixup": 0.8, "cutmix": 1.0}
RAW = {"mean": [0], "std": [1 / 255]}  # the model sees the stored numbers
NOISY = np.random.default_rng(0).integers(1, 256, (16, 10, 12, 3), np.uint8)


@pytest.fixture
def images(tmp_path):
    """Each image's label is its number."""

    def make(pixels=NOISY, targets=None, settings=RAW, **augment):
        targets = np.arange(len(pixels)) if targets is None else targets
        np.savez(tmp_path / "a.npz", x_train=pixels, y_train=targets, x_val=pixels[:5], y_val=targets[:5])
        return opened(type="npz", path=tmp_path / "a.npz", layout="nhwc", augment=augment, **settings)

    return make


def samples(dataset, steps=20):
    inputs, targets = training(dataset, 16, range(steps))
    return np.concatenate(inputs).transpose(0, 2, 3, 1), np.concatenate(targets)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_every_crop_and_flip_of_the_padded_image_occurs(images, mode):
    seen = set()
    for image, label in zip(*samples(images(crop_padding=1, padding_mode=mode, flip=True)), strict=True):
        padded = np.pad(NOISY[label], [(1, 1), (1, 1), (0, 0)], "constant" if mode == "zeros" else mode)
        ways = [(y, x, way) for y in range(3) for x in range(3) for way in (1, -1)]
        (way,) = [w for w in ways if np.allclose(padded[w[0] :, w[1] :][:10, :12][:, :: w[2]], image, atol=1e-3)]
        seen.add(way)
    assert len(seen) == 18


def test_the_two_flips_are_independent(images):
    ways = [(down, across) for down in (1, -1) for across in (1, -1)]
    seen = [
        next(
            at
            for at, (down, across) in enumerate(ways)
            if np.allclose(NOISY[label, ::down, ::across], image, atol=1e-3)
        )
        for image, label in zip(*samples(images(flip=True, vertical_flip=True)), strict=True)
    ]
    np.testing.assert_allclose(np.bincount(seen) / len(seen), 0.25, atol=0.07)


def test_rotation_reaches_its_bounds_and_no_further(images):
    ramp = np.broadcast_to(np.arange(0, 210, 10, dtype=np.uint8)[:, None], (16, 21, 21, 1))
    turned = samples(images(ramp, rotate=25))[0][..., 0]
    angles = np.degrees(np.arctan2(*(turned[:, [11, 10], [10, 11]] - turned[:, 10, 10, None]).T))
    assert -25.01 < angles.min() < -24 and 24 < angles.max() < 25.01


@pytest.mark.parametrize("policy", [{"rand_augment": {"ops": 1, "magnitude": 20}}, {"trivial_augment": True}])
def test_a_policy_changes_most_images_in_many_ways_and_keeps_their_labels(images, policy):
    pixels = np.tile(NOISY[:1] // 2 + 20, (16, 3, 3, 1))
    changed, labels = samples(images(pixels, **policy))
    assert 0.03 < np.mean(np.abs(changed - pixels[0]).max((1, 2, 3)) < 1e-3) < 0.25
    assert len(np.unique(changed.round(), axis=0)) >= 23  # of 9 changes in two directions, and 5 in one
    np.testing.assert_array_equal(labels, samples(images(pixels))[1])


def test_erasing_fills_one_rectangle_of_the_stated_area(images):
    pixels = np.full((16, 40, 50, 1), 9, np.uint8)
    erased = samples(images(pixels, erase=0.25, erase_area=[0.1, 0.3]), 40)[0][..., 0] == 0
    hit = erased[erased.any((1, 2))]
    assert len(hit) / len(erased) == pytest.approx(0.25, abs=0.05)
    assert np.array_equal(hit, hit.any(2)[:, :, None] & hit.any(1)[:, None, :])
    areas = hit.mean((1, 2))
    assert 0.09 < areas.min() < 0.12 and 0.28 < areas.max() < 0.32
    assert hit[:, [0, -1]].any((0, 2)).all() and hit[:, :, [0, -1]].any((0, 1)).all()


def test_resized_crops_have_the_stated_areas_and_shapes(images):
    rows, columns = np.mgrid[:64, :64]
    pixels = np.tile(np.stack([rows, columns, rows], -1).astype(np.uint8), (16, 1, 1, 1))
    crops = samples(images(pixels, settings={**RAW, "size": 16}, resized_crop=[0.2, 0.9]))[0]
    heights, widths = 16 * (crops[:, 8, 8, :2] - crops[:, 7, 7, :2]).T
    areas, ratios = heights * widths / 64**2, heights / widths
    assert 0.199 < areas.min() < 0.22 and 0.88 < areas.max() < 0.901
    assert 0.749 < ratios.min() < 0.77 and 1.3 < ratios.max() < 1.335


def test_resizing_matches_pytorch(images):
    torch = pytest.importorskip("torch")
    wanted = torch.nn.functional.interpolate(torch.tensor(NOISY[:5]).permute(0, 3, 1, 2).float(), 17, mode="bilinear")
    np.testing.assert_allclose(validation(images(settings={**RAW, "size": 17}))[0], wanted, atol=1e-3)


def test_jitter_scales_brightness_within_its_bounds_and_keeps_grey_grey(images):
    grey = images(np.full((16, 5, 5, 3), 102, np.uint8), settings={"mean": [0.4], "std": [0.4]}, color_jitter=0.3)
    changes = samples(grey)[0]
    assert np.ptp(changes, axis=(1, 2, 3)).max() < 1e-5
    assert -0.3 <= changes.min() < -0.28 and 0.28 < changes.max() <= 0.3


def test_hue_keeps_luma_and_reaches_every_colour(images):
    turned = samples(images(np.full((16, 5, 5, 3), (160, 100, 100), np.uint8), hue=0.5))[0][:, 0, 0]
    np.testing.assert_allclose(turned @ LUMA, np.dot((160, 100, 100), LUMA), atol=1e-3)
    assert np.bincount(turned.argmax(1)).min() > len(turned) / 4


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_mixed_labels_have_the_shares_of_the_mixed_pixels(images, kind):
    levels = np.arange(16, dtype=np.uint8) * 10
    pixels = np.broadcast_to(levels[:, None, None, None], (16, 10, 12, 1))
    mixed, shares = samples(images(pixels, **{kind: 1.0}, mix_probability=0.75))
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(mixed.mean((1, 2, 3)), shares @ levels, atol=1e-3)
    assert (shares.max(1) < 1).mean() == pytest.approx(0.75, abs=0.1)
    assert (np.ptp(mixed, axis=(1, 2, 3)).max() > 1) == (kind == "cutmix")


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 8, 500])
def test_mixing_shares_have_the_variance_of_the_beta_distribution(alpha):
    shares = Rendering((1, 1), (0, 0, 1, 1), mixup=alpha).mix_quantiles()[0]
    assert shares.mean() == pytest.approx(0.5, abs=1e-4)
    assert shares.var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.01)


def test_ranks_and_the_starting_step_change_no_sample(images):
    dataset = images(resized_crop=[0.3, 1], rotate=10, rand_augment={"ops": 2}, **EVERYTHING)
    whole = training(dataset, 8, [0, 1, 2, 300])
    ranks = [training(dataset, 8, [2, 300], shard=Shard(rank, 4)) for rank in range(4)]
    for part in range(2):
        np.testing.assert_array_equal(np.concatenate([rank[part] for rank in ranks], axis=1), whole[part][2:])


def test_validation_is_not_augmented(images):
    inputs, targets = validation(images(crop_padding=2, trivial_augment=True, **EVERYTHING))
    np.testing.assert_allclose(inputs.transpose(0, 2, 3, 1), NOISY[:5], atol=1e-4)
    assert targets.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"crop_padding": 10}, "less than the image's side, 10"),
        ({"pixels": NOISY[..., :1], "hue": 0.1}, "needs colour images"),
        ({"pixels": NOISY / 255, "color_jitter": 0.1}, "needs uint8"),
        ({"targets": np.linspace(0, 1, 16), "mixup": 1}, "needs classes"),
        ({"pixels": NOISY / 255, "rand_augment": True}, "rand_augment needs uint8"),
        ({"rand_augment": {"ops": 1}, "trivial_augment": True}, "keep one"),
        ({"crop_padding": 1, "resized_crop": [0.5, 1]}, "keep one"),
        ({"resized_crop": [0.9, 0.5]}, "smallest, largest"),
    ],
)
def test_augmentation_that_cannot_apply_is_refused(images, arguments, message):
    with pytest.raises(UserError, match=message):
        images(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        {"crop_padding": 2, "flip": True, "erase": 0.5},
        {"crop_padding": 3, "padding_mode": "reflect", "settings": {"size": 23}, "mixup": 0.2},
        {"vertical_flip": True, "flip": True, "rotate": 40, "cutmix": 1},
        {"resized_crop": [0.1, 1], "mix_probability": 0.7, **EVERYTHING},
        {"pixels": NOISY[..., :1] / 255, "targets": np.linspace(0, 1, 16), "flip": True},
    ],
)
def test_the_gpu_renders_what_the_cpu_does(images, arguments):
    dataset = images(**{"settings": {}, **arguments})
    on_each = [
        [*training(dataset, 16, [0, 1, 255, 256], device, seed=5, shard=Shard(1, 2)), *validation(dataset, 3, device)]
        for device in ("cuda", "cpu")
    ]
    for gpu, cpu in zip(*on_each, strict=True):
        np.testing.assert_allclose(gpu, cpu, atol=5e-5)
