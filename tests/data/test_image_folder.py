import logging
import shutil
import struct
import time
import zlib

import numpy as np
import pytest
from PIL import Image

from fastnn.data import prefetch, published_preprocessor
from fastnn.data.base import ModelNeeds, Shard
from fastnn.data.images import survey
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.data.images.reading import read_image
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded, training, validation

PLAIN = ImagePreprocessor((16, 16), (16, 16), (16, 16), (0,) * 3, (1,) * 3)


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
    return opened(type="image_folder", path=path, size=8, **settings)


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
    np.testing.assert_allclose(read_image(str(tmp_path / name), PLAIN)[[2, 13], 8], [top, bottom], atol=2)


@pytest.mark.parametrize("suffix", [".jpg", ".heic"])
def test_a_photo_taken_sideways_is_upright(tmp_path, suffix):
    if suffix == ".heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    sideways = two_halves("RGB", "black", "white").resize((256, 256)).rotate(90)
    sideways.save(path := tmp_path / f"a{suffix}", exif=exif.tobytes())
    np.testing.assert_allclose(read_image(str(path), PLAIN)[[2, 13], 2:14], np.full((3, 12, 2), [0, 255]).T, atol=3)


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
        read_image(str(tmp_path / "a.png"), PLAIN)


def test_workers_and_streaming_change_no_batch_and_epochs_differ(tmp_path, device):
    settings = {"augment": {"resized_crop": [0.5, 1], "flip": True, "mixup": 1}, "crop_fraction": 0.8}
    ways = [{"stream": False}, {"stream": True, "workers": 0}, {"stream": True, "workers": 4}]
    datasets = [photos(fill(tmp_path), **settings, **way) for way in ways]
    assert len({dataset.fingerprint for dataset in datasets}) == 1
    steps, shard = [0, 1, 2, 3, 9, 4], Shard(1, 2)
    resident, *streamed = ([*training(d, 6, steps, device, shard=shard), *validation(d, 2, device)] for d in datasets)
    for batches in streamed:
        for got, wanted in zip(batches, resident, strict=True):
            np.testing.assert_array_equal(got, wanted)
    assert not np.array_equal(resident[1][:2], resident[1][2:4])
    np.testing.assert_array_equal(datasets[0].picture("val", 1), datasets[2].picture("val", 1))


def test_only_changed_files_are_decoded_again(tmp_path, monkeypatch, cache_folder):
    before, decoded, decode = photos(fill(tmp_path)), [], survey.decode
    monkeypatch.setattr(survey, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert photos(tmp_path).fingerprint == before.fingerprint and not decoded
    noise(tmp_path / "a/0.jpg", (30, 30))
    changed = photos(tmp_path)
    assert changed.fingerprint != before.fingerprint and len(decoded) == 1
    (entry,) = cache_folder.rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:999])
    np.testing.assert_array_equal(photos(tmp_path).splits["train"].inputs, changed.splits["train"].inputs)


def test_a_file_that_vanishes_while_streaming_is_named(tmp_path):
    dataset = photos(fill(tmp_path), stream=True, workers=2)
    shutil.rmtree(tmp_path / "b")
    with pytest.raises(UserError, match=r"cannot read .*b.\d\.jpg"):
        training(dataset, 15, [0])


def test_prediction_sees_what_validation_does_with_the_data_gone(tmp_path, caplog):
    fill(tmp_path / "data/train"), fill(tmp_path / "data/val", each=2)
    shutil.copy(tmp_path / "data/train/a/0.jpg", tmp_path / "data/val/a/1.jpg")
    dataset = photos(tmp_path / "data", crop_fraction=0.7)
    assert "exact copy in training" in caplog.text
    (tmp_path / "data/val").rename(tmp_path / "new")
    names, inputs = read_all(stored_and_loaded(dataset, tmp_path / "checkpoint"), tmp_path / "new")
    assert names[0] == str(tmp_path / "new/a/0.jpg")
    np.testing.assert_array_equal(inputs, validation(dataset)[0])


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
