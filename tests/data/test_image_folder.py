import io
import json
import logging
import math
import shutil
import struct
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from fastnn.data import load_preprocessor, prefetch, published_preprocessor
from fastnn.data.base import ModelNeeds
from fastnn.data.images import reading
from fastnn.data.images.frames import Frames
from fastnn.data.images.framing import Framing
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded, training, validation

RAW = {"mean": [0], "std": [1 / 255]}  # the model sees the stored numbers


def read_image(path):
    return Frames(Framing((16, 16), (16, 16))).load([str(path)]).pixels


def noise(path, size=(20, 14)):
    path.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(zlib.crc32("".join(path.parts[-3:]).encode()))
    Image.fromarray(generator.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(path)
    return path


def fill(root, classes="abc", each=6):
    for name in classes:
        for number in range(each):
            noise(root / name / f"{number}.jpg")
    return root


def photos(path, **settings):
    return opened(type="image_folder", path=path, **{"size": 8} | settings)


def test_a_class_absent_from_validation_leaves_the_others_their_numbers(tmp_path):
    fill(tmp_path / "Train"), fill(tmp_path / "val", "ac", 1)
    dataset = photos(tmp_path)
    assert (dataset.preprocessor.class_names, validation(dataset)[1].tolist()) == (["a", "b", "c"], [0, 2])
    fill(tmp_path / "val", "d", 1)
    with pytest.raises(UserError, match=r"d.0\.jpg: the class 'd' is not among"):
        photos(tmp_path)


def test_litter_and_a_wrapping_folder_change_nothing(tmp_path):
    clean = fill(tmp_path / "clean")
    messy = shutil.copytree(clean, tmp_path / "unzipped/photos")
    for name in (".DS_Store", "a/.DS_Store", "a/._0.jpg", "b/Thumbs.db", "b/notes.txt", "c/clip.MOV", "empty/x.aae"):
        for root in (messy, tmp_path / "unzipped/__MACOSX/photos"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(b"\0\5\26\7")
    (messy / "a/5.jpg").rename(messy / "a/5.JPEG")
    (messy / "b/loop").symlink_to(messy / "b")
    assert photos(tmp_path / "unzipped").fingerprint == photos(clean).fingerprint


def test_prediction_names_the_files_that_it_skips(tmp_path, caplog):
    caplog.set_level("INFO", "fastnn")
    fitted = photos(fill(tmp_path)).preprocessor
    (tmp_path / "a/scan.jp2").write_bytes(b"\0")
    assert len(read_all(fitted, tmp_path / "a")[0]) == len(list(tmp_path.glob("a/*"))) - 1 and "scan.jp2" in caplog.text


def test_train_may_be_a_class(tmp_path):
    assert photos(fill(tmp_path, ["bus", "train"])).preprocessor.class_names == ["bus", "train"]


def two_halves(mode, top, bottom):
    image = Image.new(mode, (32, 32), top)
    image.paste(Image.new(mode, (32, 16), bottom), (0, 16))
    return image


@pytest.mark.parametrize(
    ("name", "image", "top", "bottom"),
    [
        ("grey.png", two_halves("L", 50, 200), [50] * 3, [200] * 3),
        ("bilevel.png", two_halves("1", 0, 1), [0] * 3, [255] * 3),
        ("palette.gif", two_halves("RGB", "red", "blue").convert("P"), [255, 0, 0], [0, 0, 255]),
        ("rgba.png", two_halves("RGBA", (9, 9, 9, 0), (255, 0, 0, 128)), [255] * 3, [255, 127, 127]),
        ("cmyk.jpg", two_halves("CMYK", (255, 0, 0, 0), (0, 0, 0, 255)), [0, 255, 255], [0] * 3),
        ("16-bit.png", two_halves("I;16", 257 * 50, 65535), [50] * 3, [255] * 3),
        ("16-bit.tif", two_halves("I;16", 257 * 50, 200), [50] * 3, [1] * 3),
        ("float.tif", two_halves("F", 0.2, 1.0), [51] * 3, [255] * 3),
        ("photo.webp", two_halves("RGB", "gray", "white"), [128] * 3, [255] * 3),
    ],
)
def test_every_mode_becomes_correctly_scaled_rgb(tmp_path, name, image, top, bottom):
    image.save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name)[[2, 13], 8], [top, bottom], atol=2)


@pytest.mark.parametrize("suffix", [".jpg", ".heic"])
def test_a_photo_taken_sideways_is_upright(tmp_path, suffix):
    if suffix == ".heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    sideways = two_halves("RGB", "black", "white").resize((256, 256)).rotate(90)
    sideways.save(path := tmp_path / f"a{suffix}", exif=exif.tobytes())
    np.testing.assert_allclose(read_image(path)[[2, 13], 2:14], np.full((3, 12, 2), [0, 255]).T, atol=3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_truncated_jpeg_is_named_before_training_and_can_be_skipped(tmp_path, caplog, stream):
    whole = photos(fill(tmp_path), stream=stream)
    cut = noise(tmp_path / "b/cut.jpg", (64, 64))
    cut.write_bytes(cut.read_bytes()[:1500])
    for _ in range(2):  # the second time, from the cache
        with pytest.raises(UserError, match=r"cut\.jpg: .*truncated(.|\n)*skip_unreadable"):
            photos(tmp_path, stream=stream)
    assert photos(tmp_path, stream=stream, skip_unreadable=True).fingerprint == whole.fingerprint
    assert "cut.jpg" in caplog.text


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 90_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side):
    data = bytearray(noise(tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(UserError, match="limit of 300,000,000 pixels"):
        read_image(tmp_path / "a.png")


def test_prediction_sees_what_validation_does_with_the_data_gone(tmp_path, caplog):
    fill(tmp_path / "data/train"), fill(tmp_path / "data/val", each=2)
    shutil.copy(tmp_path / "data/train/a/0.jpg", tmp_path / "data/val/a/1.jpg")
    dataset = photos(tmp_path / "data", crop_fraction=0.7)
    assert "exact copy in training" in caplog.text
    wanted = validation(dataset)[0]
    (tmp_path / "data/val").rename(tmp_path / "new")
    names, inputs = read_all(stored_and_loaded(dataset, tmp_path / "checkpoint"), tmp_path / "new")
    assert names[0] == str(tmp_path / "new/a/0.jpg")
    np.testing.assert_array_equal(inputs, wanted)


def test_other_data_is_evaluated_with_the_checkpoints_classes_and_scaling(tmp_path):
    fitted = photos(fill(tmp_path / "first")).preprocessor
    other = photos(fill(tmp_path / "second", "bc"), fitted=fitted)
    assert other.preprocessor.mean == fitted.mean and validation(other)[1].tolist() == [1, 2]


@pytest.mark.parametrize("size", [(50, 37), (41, 64), (45, 45)])
@pytest.mark.parametrize("crop_fraction", [0.875, None])
def test_a_published_models_image_is_resized_and_cropped_as_published(tmp_path, size, crop_fraction):
    image = {"size": 24, "crop_fraction": crop_fraction, "interpolation": "bilinear", "mean": [0] * 3, "std": [1] * 3}
    photo = Image.open(path := noise(tmp_path / "a.png", size))
    width, height = (27 * side // min(size) if crop_fraction else 24 for side in size)
    top, left = round((height - 24) / 2), round((width - 24) / 2)
    wanted = np.asarray(photo.resize((width, height), Image.BILINEAR))[top : top + 24, left : left + 24]
    inputs = read_all(published_preprocessor(tmp_path, ModelNeeds(image=image), ["a"]), path)[1]
    np.testing.assert_allclose(inputs[0].transpose(1, 2, 0) * 255, wanted, atol=1.01)


@pytest.mark.parametrize(("classes", "message"), [("", "has none"), ("a", "two or more classes")])
def test_a_folder_without_classes_is_refused(tmp_path, classes, message):
    with pytest.raises(UserError, match=message):
        photos(fill(tmp_path, classes))


@pytest.mark.parametrize("is_slow", [True, False])
def test_a_loader_that_holds_up_training_says_so_once(monkeypatch, caplog, is_slow):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    loader = prefetch.Prefetcher(lambda step: (step, [lambda: spend(1 if is_slow else 0.01)]), 0, None, "Add workers.")
    with caplog.at_level(logging.WARNING):
        for step in range(100):
            assert loader.get(step) == step
            spend(0.5)
    assert caplog.text.count("Add workers.") == is_slow


def test_class_folders_that_look_alike_are_pointed_out(tmp_path, caplog):
    photos(fill(tmp_path, ["cats", "cats ", "dogs"]))
    assert "count as different: cats, cats ." in caplog.text


def test_class_folders_that_differ_only_in_width_are_two_classes(tmp_path):
    dataset = photos(fill(tmp_path, ["Ａ1", "A1"]))
    assert dataset.preprocessor.class_names == ["A1", "Ａ1"] and validation(dataset)[1].tolist() == [0, 1]


def test_test_is_a_split_of_its_own_beside_val_and_no_part_of_the_fingerprint(tmp_path, caplog):
    fill(tmp_path / "train"), fill(tmp_path / "val", each=1)
    without = photos(tmp_path)
    fill(tmp_path / "test", "bc", 2)
    dataset = photos(tmp_path)
    assert (dataset.fingerprint, dataset.sizes) == (without.fingerprint, {"train": 18, "val": 3, "test": 4})
    assert validation(dataset, split="test")[1].tolist() == [1, 1, 2, 2]
    assert dataset.names["test"][0] == str(Path("test/b/0.jpg"))
    fill(tmp_path / "test", ["unknown"], 1)
    assert "test" not in photos(tmp_path).sizes and "training has no class unknown" in caplog.text


def test_a_large_jpeg_gives_what_a_png_of_its_pixels_does(tmp_path):
    dataset = photos(fill(tmp_path / "data"))
    Image.open(noise(tmp_path / "a.jpg", (300, 200))).save(tmp_path / "a.png")
    inputs = read_all(dataset.preprocessor, tmp_path / "a.jpg", tmp_path / "a.png")[1]
    np.testing.assert_array_equal(inputs[0], inputs[1])
    in_memory = Image.open(tmp_path / "a.png")
    np.testing.assert_array_equal(dataset.preprocessor.convert([in_memory, np.asarray(in_memory)]), inputs)


def test_training_without_augmentation_sees_what_prediction_does(tmp_path):
    dataset = photos(fill(tmp_path, each=3), crop_fraction=0.8, size=[6, 9])
    predicted = {each.tobytes() for each in read_all(dataset.preprocessor, tmp_path)[1]}
    assert {each.tobytes() for each in training(dataset, 6, [0])[0][0]} < predicted


@pytest.mark.parametrize(
    ("fit", "wanted"),
    [
        ("crop", [[100, 100, 150, 150]] * 4),
        ("stretch", [[50, 100, 150, 200]] * 4),
        ("pad", [[0] * 4, [50, 100, 150, 200], [50, 100, 150, 200], [0] * 4]),
    ],
)
def test_a_wide_photo_is_cropped_with_a_warning_or_stretched_or_padded(tmp_path, caplog, fit, wanted):
    for path in fill(tmp_path, each=2).rglob("*.jpg"):
        Image.fromarray(np.uint8([[50, 100, 150, 200]]).repeat(8, 0).repeat(4, 1)).save(path, "PNG")
    dataset = photos(tmp_path, size=4, fit=fit, interpolation="nearest", **RAW)
    np.testing.assert_allclose(validation(dataset)[0][0, 0], wanted, atol=1e-3)
    assert ("hides 50% or more of most photos" in caplog.text) == (fit == "crop")
    caplog.clear()
    assert photos(tmp_path, size=[4, 8]).info.input_shape == (3, 4, 8) and "hides" not in caplog.text


def deep_png(values):
    rows, kind = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values), {2: 4, 3: 2, 4: 6}[values.shape[2]]
    head = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, kind, 0, 0, 0)
    chunks = [head, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, photometric="rgb" if values.ndim == 3 else None, **options)
    return file.getvalue()


def save_deep(path, values):
    if values.ndim == 2:
        Image.fromarray(values).save(path)
    else:
        path.write_bytes(tiff(values, compression="zlib") if path.suffix == ".tif" else deep_png(values))


DEEP = np.random.default_rng(0).integers(4096, size=(20, 32, 3), dtype=np.uint16)
GREY, OPAQUE = DEEP[..., 0], np.full((20, 32), 65535, np.uint16)
DEEP_FILES = {
    "big-endian": (lambda: tiff(DEEP, byteorder=">"), DEEP),
    "tiled": (lambda: tiff(DEEP, tile=(16, 16)), DEEP),
    "planar": (lambda: tiff(DEEP.transpose(2, 0, 1), planarconfig="separate"), DEEP),
    "planar, packed": (lambda: tiff(DEEP.transpose(2, 0, 1), planarconfig="separate", compression="zlib"), DEEP),
    "premultiplied": (lambda: tiff(np.dstack([DEEP, OPAQUE]), extrasamples=["assocalpha"]), DEEP),
    "float with alpha": (lambda: tiff(np.dstack([DEEP, OPAQUE]).astype("f4")), DEEP),
    "float64": (lambda: tiff(GREY.astype("f8")), GREY),
    "big-endian float, packed": (lambda: tiff(GREY.astype("f4"), byteorder=">", compression="zlib"), GREY),
    "big-endian signed, packed": (lambda: tiff(GREY.astype("i2"), byteorder=">", compression="zlib"), GREY),
    "PNG with alpha": (lambda: deep_png(np.dstack([DEEP, OPAQUE])), DEEP),
    "grey PNG with alpha": (lambda: deep_png(np.dstack([GREY, OPAQUE])), GREY),
    "PPM": (lambda: b"P6 32 20 65535\n" + DEEP.astype(">u2").tobytes(), DEEP),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
def test_every_kind_of_deep_file_gives_its_values(kind):
    make, wanted = DEEP_FILES[kind]
    assert reading.header(make()) == (20, 32, True)
    np.testing.assert_array_equal(np.atleast_3d(reading.deep_values(make())), np.atleast_3d(wanted))


@pytest.mark.parametrize(
    ("suffix", "dtype", "colour", "low", "high", "value_range"),
    [
        (".png", np.uint16, (), 2000, 2100, (0, 4095)),
        (".png", np.uint16, (3,), 300, 60000, (0, 65535)),
        (".tif", np.uint16, (3,), 300, 1000, (0, 1023)),
        (".tif", np.int32, (), -1000, 3000, (-1000, 3000)),
        (".tif", np.float32, (), 0.25, 0.75, (0, 1)),
        (".tif", np.float32, (3,), 0.5, 300, (0, 300)),
    ],
)
def test_deep_images_keep_their_depth_on_one_scale(tmp_path, suffix, dtype, colour, low, high, value_range):
    values = np.linspace(low, high, 4 * 64 * math.prod(colour)).astype(dtype).reshape(4, 8, 8, *colour)
    names = [tmp_path / "data" / part / f"0{suffix}" for part in ("train/a", "train/b", "val/a", "val/b")]
    for name, each in zip(names, values, strict=True):
        name.parent.mkdir(parents=True)
        save_deep(name, each)
    dataset = photos(tmp_path / "data", mean=[0], std=[1], augment={"resized_crop": [1, 1]})
    wanted = (values.reshape(4, 8, 8, -1).transpose(0, 3, 1, 2) - np.float64(value_range[0])) / np.ptp(value_range)
    wanted = np.broadcast_to(wanted, (4, 3, 8, 8))
    np.testing.assert_allclose(validation(dataset)[0], wanted[2:], atol=1e-6)
    (inputs,), (targets,) = training(dataset, 2, [0])
    np.testing.assert_allclose(inputs, wanted[targets], atol=1e-6)
    loaded = stored_and_loaded(dataset, tmp_path / "checkpoint")
    np.testing.assert_allclose(read_all(loaded, *names)[1], wanted, atol=1e-6)
    np.testing.assert_allclose(loaded.convert(list(values)), wanted, atol=1e-6)


@pytest.mark.parametrize(
    "change", [{"size": 12}, {"mean": [0.1]}, {"std": [2]}, {"crop_fraction": 0.5}, {"fit": "pad"}]
)
def test_an_override_applies_to_a_trained_models_preprocessing(tmp_path, change):
    fitted = photos(fill(tmp_path), **RAW).preprocessor
    overridden = opened(type="image_folder", path=tmp_path, fitted=fitted, **change)
    np.testing.assert_array_equal(validation(overridden)[0], validation(photos(tmp_path, **RAW | change))[0])


def test_a_checkpoint_of_the_first_format_keeps_its_reduced_decoding_and_its_central_crops(tmp_path):
    for path in fill(tmp_path / "data", each=2).rglob("*.jpg"):
        wide = np.zeros((64, 256), np.uint8)
        wide[:, 64:192] = np.random.default_rng(0).integers(100, 256, (64, 128))
        Image.fromarray(wide).save(path)
    old = {"format": 1, "kind": "image", "kept": [8, 8], "seen": [8, 8], "size": [8, 8], "squeeze": False}
    old |= {"mean": [0] * 3, "std": [1 / 255] * 3, "class_names": [*"abc"]}
    (tmp_path / "preprocessor.json").write_text(json.dumps(old))
    dataset = photos(tmp_path / "data", fitted=load_preprocessor(tmp_path), augment={"resized_crop": [0.1, 1]})
    assert training(dataset, 3, range(10))[0].min() > 100
    small = Image.open(path)
    small.draft(None, (16, 16))
    wanted = small.resize((8, 8), Image.BICUBIC, (24, 0, 40, 16))
    np.testing.assert_allclose(
        read_all(stored_and_loaded(dataset, tmp_path / "again"), path)[1][0, 0], wanted, atol=1e-3
    )


def test_photos_are_prepared_as_in_the_run_that_the_model_starts_from(tmp_path):
    earlier = photos(fill(tmp_path / "first"), size=[6, 10], fit="pad", crop_fraction=0.8, interpolation="bilinear")
    needs = ModelNeeds(earlier=earlier.preprocessor)
    later = opened(needs, type="image_folder", path=fill(tmp_path / "second", "xy")).preprocessor
    assert later == replace(earlier.preprocessor, class_names=["x", "y"])
