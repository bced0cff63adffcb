import numpy as np
import pytest
from PIL import Image

from fastnn.data.base import IGNORED
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded, training, validation

NAMES = ["sky", "road", "car"]
COLOURS = np.uint8([[0, 0, 255], [0, 255, 0], [255, 0, 0], [255, 255, 255]])
RAW = {"mean": [0], "std": [1]}
# Blocks of 16 pixels. The last kind is not labelled.
KINDS = np.array([[0, 1, 2, 1], [2, 0, 3, 0]]).repeat(16, 0).repeat(16, 1)
NUMBERS, WANTED = np.uint8([0, 1, 2, 255])[KINDS], np.where(KINDS == 3, IGNORED, KINDS)


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8)).convert("P")
    image.putpalette(np.resize(np.uint8(colours), (256, 3)).tobytes())
    return image


def shrunk(colours, number):
    """As a PNG optimiser leaves it: a palette in an order of the file's own."""
    return with_palette((KINDS + number) % 4, np.roll(colours, number, 0))


def save(root, mask=lambda number: Image.fromarray(NUMBERS), count=6):
    """A photo's brightest channel tells its pixel's class, from blue to red."""
    for folder in ("img", "masks"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray(COLOURS[KINDS]).save(root / f"img/{number}.bmp")
        mask(number).save(root / f"masks/{number}.png")
    return root


def pairs(root, **settings):
    settings = {"images": root / "img", "masks": root / "masks", "size": [32, 64], "classes": NAMES, **RAW, **settings}
    return opened(type="image_masks", **settings)


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (lambda number: Image.fromarray(NUMBERS), {"ignore_index": 255}),
        (lambda number: Image.fromarray(NUMBERS), {"classes": None}),
        (lambda number: Image.fromarray(NUMBERS).convert("RGBA"), {}),
        (lambda number: Image.fromarray(KINDS.astype(np.uint16)), {"ignore_index": 3}),
        (lambda number: with_palette(NUMBERS, COLOURS[::-1]), {"ignore_index": 255}),
        (lambda number: with_palette(NUMBERS, [0]), {}),
        (lambda number: shrunk(np.uint8([0, 1, 2, 255])[:, None].repeat(3, 1), 1), {}),
        (lambda number: shrunk(COLOURS, number), {"ignore_index": "white"}),
        (lambda number: Image.fromarray(COLOURS[KINDS]), {"ignore_index": 255}),
        (
            lambda number: Image.fromarray(COLOURS[::-1][KINDS]),
            {"classes": {"sky": "#fff", "road": [255, 0, 0], "car": "#00ff00"}, "ignore_index": [0, 0, 255]},
        ),
        (
            lambda number: Image.fromarray(np.uint8([23, 7, 26, 0])[KINDS]),
            {"classes": {"sky": 23, "road": 7, "car": 26}, "ignore_index": 0},
        ),
    ],
)
def test_every_way_to_save_a_mask_gives_its_classes(tmp_path, mask, settings):
    dataset = pairs(save(tmp_path, mask), **settings)
    assert (dataset.info.task, dataset.info.outputs) == ("segmentation", 3)
    np.testing.assert_array_equal(validation(dataset)[1][0], WANTED)
    again = pairs(tmp_path, fitted=stored_and_loaded(dataset, tmp_path / "checkpoint"), classes=None)
    np.testing.assert_array_equal(validation(again)[1][0], WANTED)


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_white_is_the_second_of_two_classes(tmp_path, mode):
    save(tmp_path, lambda number: Image.fromarray(KINDS == 1).convert(mode))
    np.testing.assert_array_equal(validation(pairs(tmp_path, classes=["no", "yes"]))[1][0], KINDS == 1)
    with pytest.raises(UserError, match=r"remove data\.ignore_index"):
        pairs(tmp_path, classes=["no", "yes"], ignore_index=255)


def test_colours_that_are_given_to_classes_by_their_order_are_shown(tmp_path, caplog):
    pairs(save(tmp_path, lambda number: Image.fromarray(COLOURS[KINDS])), ignore_index=255)
    assert 'data.classes: {sky: "#0000ff", road: "#00ff00", car: "#ff0000"}' in caplog.text


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
@pytest.mark.parametrize(
    "augment",
    [
        {"flip": True, "vertical_flip": True, "crop_padding": 5},
        {"resized_crop": [0.2, 1], "flip": True, "cutmix": 1},
        {"rotate": 60, "crop_padding": 5, "padding_mode": "reflect", "cutmix": 1},
    ],
)
def test_masks_move_with_their_photos(tmp_path, device, fit, augment):
    dataset = pairs(
        save(tmp_path), size=[36, 40], fit=fit, crop_fraction=0.9, augment=augment, interpolation="bilinear"
    )
    inputs, masks = map(np.concatenate, training(dataset, 4, range(3), device))
    is_pure = (inputs.max(1) > 0.8) & (np.sort(inputs, 1)[:, 1] < 0.2)
    assert is_pure.mean() > 0.2 and len(np.unique(masks, axis=0)) > 8
    np.testing.assert_array_equal(masks[is_pure], 2 - inputs.argmax(1)[is_pure])
    assert (masks[inputs.max(1) < 0.01] == IGNORED).all()


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_a_prediction_is_laid_over_the_photo_at_its_own_size(tmp_path, fit):
    how = pairs(save(tmp_path), size=16, fit=fit).preprocessor
    (name,), (inputs,) = read_all(how, tmp_path / "img/0.bmp")
    wanted = np.where((fit == "crop") & (abs(np.arange(64) - 31.5) > 16), 255, KINDS)
    for source in (name, Image.open(name), COLOURS[KINDS]):
        classes = how.class_map(inputs[::-1], source)
        assert classes.shape == (32, 64) and (classes == wanted)[KINDS < 3].mean() > 0.97


def test_stems_pair_across_folders_with_a_suffix_and_for_each_split(tmp_path):
    for split, count in [("train", 4), ("val", 2), ("test", 3)]:
        for mask in list(save(tmp_path / split, count=count).glob("masks/*")):
            mask.rename(tmp_path / split / "img" / f"{mask.stem}_mask.PNG")
    folders = {
        f"{split}_{kind}".removeprefix("train_"): tmp_path / split / "img"
        for split in ("train", "val", "test")
        for kind in ("images", "masks")
    }
    dataset = pairs(tmp_path, **folders, mask_suffix="_mask")
    assert dataset.sizes == {"train": 4, "val": 2, "test": 3}
    np.testing.assert_array_equal(validation(dataset, split="test")[1], [WANTED] * 3)


def test_subfolders_tell_equal_stems_apart(tmp_path):
    save(tmp_path, count=2)
    for folder in ("img", "masks"):
        (tmp_path / folder / "b").mkdir()
    Image.fromarray(COLOURS[KINDS]).save(tmp_path / "img/b/0.png")
    Image.fromarray(NUMBERS[::-1]).save(tmp_path / "masks/b/0.png")
    fitted = pairs(tmp_path).preprocessor
    np.testing.assert_array_equal(
        validation(pairs(tmp_path, fitted=fitted, val_fraction=1))[1], [WANTED, WANTED, WANTED[::-1]]
    )


@pytest.mark.parametrize(
    ("harm", "settings", "message"),
    [
        (lambda mask: mask.unlink(), {}, r"2\.bmp: it has no mask in(.|\n)*skip_unreadable"),
        (
            lambda mask: Image.fromarray(NUMBERS.T).save(mask),
            {},
            r"2\.png: it is 32×64, and its photo, upright, is 64×32",
        ),
        (
            lambda mask: Image.fromarray(NUMBERS | 4).save(mask),
            {},
            "hold 0, 1, 2, 4, 5, 6, 255, and there are 3 classes",
        ),
        (
            lambda mask: Image.fromarray(NUMBERS | 4).save(mask),
            {"classes": {"a": 0, "b": 1, "c": 2}, "ignore_index": 255},
            r"2\.png: it has 4 at x=0, y=0",
        ),
        (lambda mask: Image.fromarray(COLOURS[KINDS]).save(mask, "JPEG"), {}, "save it as PNG"),
        (lambda mask: mask.write_bytes(b""), {}, r"2\.png: it is empty"),
        (lambda mask: mask.with_suffix(".gif").touch(), {}, "have the same stem"),
        (lambda mask: None, {"mask_suffix": "_gt"}, "no photo in .* has a mask"),
        (lambda mask: None, {"augment": {"mixup": 1}}, "cannot blend masks"),
    ],
)
def test_what_is_wrong_with_masks_is_named(tmp_path, harm, settings, message):
    harm(save(tmp_path) / "masks/2.png")
    with pytest.raises(UserError, match=message):
        pairs(tmp_path, **settings)
