import os
import shutil
import sys

import numpy as np
import psutil
import pytest
from PIL import Image

import fastnn.cuda
from fastnn import config as configs
from fastnn.core.backend import MemoryInfo, get_backend
from fastnn.data.base import Shard
from fastnn.data.images import survey
from fastnn.data.images.framing import CROP_DRAWS, Framing
from fastnn.data.images.reading import plain_jpeg
from fastnn.errors import RunError, UserError
from fastnn.trainer.assemble import choose_device
from fastnn.trainer.settings import RunConfig
from tests.data.helpers import draw, training, validation
from tests.data.test_image_folder import RAW, fill, noise, photos

CROPS = {"resized_crop": [0.2, 1], "flip": True, "mixup": 1}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, threads decode")


@pytest.fixture
def large(monkeypatch):
    """Every set counts as too large to be read before training."""
    monkeypatch.setattr(survey, "SMALL_SET", 4)


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], Framing.decode
    monkeypatch.setattr(Framing, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


def assert_same(got, wanted):
    for mine, theirs in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(mine, theirs)


@pytest.mark.parametrize("augment", [CROPS, {"crop_padding": 1, "cutmix": 1}])
def test_workers_streaming_and_the_cache_change_no_batch_and_epochs_differ(tmp_path, device, augment):
    ways = [{"stream": False, "cache": False}, {"stream": True, "workers": 0}, {"stream": True, "workers": 4}]
    datasets = [photos(fill(tmp_path), augment=augment, crop_fraction=0.8, **way) for way in ways]
    assert len({dataset.fingerprint for dataset in datasets}) == 1
    steps, shard = [0, 1, 2, 3, 9, 4], Shard(1, 2)
    first, *others = ([*training(d, 6, steps, device, shard=shard), *validation(d, 2, device)] for d in datasets)
    for batches in others:
        assert_same(batches, first)
    assert not np.array_equal(first[1][:2], first[1][2:4])
    np.testing.assert_array_equal(datasets[0].picture("val", 1), datasets[2].picture("val", 1))


def test_ranks_and_the_starting_step_change_no_crop_and_the_seed_does(tmp_path, device):
    dataset = photos(fill(tmp_path, each=9), augment=CROPS)
    whole = training(dataset, 20, [0, 1, 2], device)
    ranks = [training(dataset, 20, [2], device, shard=Shard(rank, 2)) for rank in range(2)]
    assert_same([np.concatenate(part, axis=1) for part in zip(*ranks, strict=True)], [part[2:] for part in whole])
    assert not np.array_equal(training(dataset, 20, [0], device, seed=1)[0], whole[0][:1])


@linux_only
def test_processes_give_the_batches_of_threads_and_end_with_them(tmp_path, monkeypatch):
    settings = {"augment": CROPS, "workers": 2, "cache": False}
    wanted, before = training(photos(fill(tmp_path), **settings), 12, range(6)), set(psutil.Process().children())
    monkeypatch.setattr(survey, "_FEW", 0)
    dataset = photos(tmp_path, **settings)
    assert set(psutil.Process().children()) - before
    assert_same(training(dataset, 12, range(6)), wanted)
    assert set(psutil.Process().children()) <= before


@linux_only
def test_a_worker_that_dies_is_reported(tmp_path, monkeypatch):
    before = set(psutil.Process().children())
    monkeypatch.setattr(survey, "_FEW", 0)
    dataset = photos(fill(tmp_path), workers=2)
    for worker in set(psutil.Process().children()) - before:
        worker.kill()
    with pytest.raises(RunError, match=r"decodes photos ended with status -9.*one of .*\.jpg"):
        training(dataset, 12, [0])


def coordinates(root, height, width):
    """Red counts a photo's rows, and green its columns, from 0 to 255."""
    rows, columns = np.meshgrid(np.linspace(0, 255, height), np.linspace(0, 255, width), indexing="ij")
    for path in fill(root, each=6).rglob("*.jpg"):
        Image.fromarray(np.dstack([rows, columns, rows]).round().astype(np.uint8)).save(path, "PNG")
    return root


@pytest.mark.parametrize("areas", [[0.05, 0.3], [0.9, 1]])
def test_random_crops_reach_every_edge_of_a_wide_photo(tmp_path, device, areas):
    dataset = photos(coordinates(tmp_path, 30, 120), augment={"resized_crop": areas}, size=20, **RAW)
    crops = np.concatenate(training(dataset, 15, range(12), device)[0])
    assert crops[:, :2].min((0, 2, 3)).max() < 10 and crops[:, :2].max((0, 2, 3)).min() > 245
    heights, widths = np.ptp(crops[:, 0], (1, 2)) * 30, np.ptp(crops[:, 1], (1, 2)) * 120
    assert (heights / widths).min() > 0.68 and (heights / widths).max() < 1.45


def test_random_crops_have_torchvisions_areas_and_shapes():
    draws = np.random.default_rng(0).random((2000, CROP_DRAWS)).tolist()
    crops = [Framing((8, 8), (8, 8)).random_crop((1000, 1000), (0.08, 0.7), each) for each in draws]
    heights, widths = np.array([[span.stop - span.start for span in crop] for crop in crops]).T
    np.testing.assert_allclose(np.quantile(heights * widths / 1e6, [0, 0.5, 1]), [0.08, 0.39, 0.7], atol=0.02)
    np.testing.assert_allclose(np.quantile(heights / widths, [0, 0.5, 1]), [3 / 4, 1, 4 / 3], atol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"interpolation": "bilinear", "size": [6, 10]}, {"fit": "pad"}])
def test_the_gpu_crops_what_the_cpu_does(tmp_path, settings):
    noise(fill(tmp_path) / "a/large.jpg", (90, 60))
    for path in tmp_path.rglob("*.jpg"):  # Pillow rounds between its two passes, and would clip there too
        Image.open(path).point(lambda level: 64 + level // 2).save(path, "PNG")
    dataset = photos(tmp_path, augment={"resized_crop": [0.1, 1], "cutmix": 1}, **RAW | settings)
    (inputs, targets), (wanted, wanted_targets) = (
        training(dataset, 16, [0, 1, 2, 7], each) for each in ("cuda", "cpu")
    )
    np.testing.assert_allclose(inputs, wanted, atol=1.01)
    np.testing.assert_allclose(targets, wanted_targets, atol=1e-6)


def jpegs_of_every_kind(root):
    """Returns how many of them are plain."""
    exif = Image.Exif()
    exif[0x0112] = 6
    plain = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"optimize": True}, {"restart_marker_rows": 1}]
    others = [{"progressive": True}, {"exif": exif}, {"keep_rgb": True}, {"format": "PNG"}]
    kinds = [*(("RGB", each) for each in plain), ("L", {}), ("CMYK", {}), *(("RGB", each) for each in others)]
    for number, (mode, options) in enumerate(kinds):
        path = noise(root / "train" / "ab"[number % 2] / f"{number}.jpg", (12, 9))
        muted = Image.open(path).point(lambda level: 96 + level // 4)  # Pillow would clip between its two passes
        muted.resize((61 + 2 * number, 70 - number)).convert(mode).save(path, **options)
    noise(root / "val/a/0.jpg")
    return len(plain) + 1


def test_only_plain_jpegs_are_left_for_a_gpu(tmp_path):
    plain = jpegs_of_every_kind(tmp_path)
    files = {int(path.stem): path.read_bytes() for path in tmp_path.glob("train/*/*")}
    assert sorted(number for number, data in files.items() if plain_jpeg(data)) == list(range(plain))
    assert plain_jpeg(files[1]).size == (69, 63) and not plain_jpeg(files[1][:-100])
    assert not plain_jpeg(files[1][:-100] + b"\xff\xc4" + files[1][-98:])


@pytest.mark.gpu
def test_jpegs_that_the_gpu_decodes_give_the_crops_of_the_cpu(tmp_path, large, request):
    plain = jpegs_of_every_kind(tmp_path)
    dataset = photos(tmp_path, size=32, augment={"resized_crop": [0.1, 1]}, cache=False, workers=0, **RAW)
    wanted, decoded = training(dataset, 11, range(4)), request.getfixturevalue("decoded")
    inputs, targets = training(dataset, 11, range(4), "cuda")
    np.testing.assert_allclose(inputs, wanted[0], atol=2.01)  # a level for the decoder, and one for the resize
    np.testing.assert_array_equal(targets, wanted[1])
    has_engine = get_backend("cuda").runtime.uplink(True).decoder is not None
    assert len(decoded) == 4 * (11 - plain * has_engine)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [0, 1, 99])
def test_jpegs_stay_on_the_gpu_while_it_has_room_and_that_changes_no_batch(tmp_path, large, monkeypatch, blocks):
    backend, settings = get_backend("cuda"), {"size": 32, "augment": {"resized_crop": [0.1, 1]}}
    if (decoder := backend.runtime.uplink(True).decoder) is None:
        pytest.skip("this GPU has no JPEG engine")
    for number in range(21):
        noise(tmp_path / ("train" if number else "val") / "ab"[number % 2] / f"{number}.jpg", (41, 33 + number % 3))
    wanted = training(photos(tmp_path, stream=True, **settings), 2, range(30), "cuda")

    counts, decode, free = [], type(decoder).decode, iter([1 << 40] * blocks)
    monkeypatch.setattr(type(decoder), "decode", lambda *given: counts.append(len(given[1])) or decode(*given))
    monkeypatch.setattr(backend, "memory_info", lambda: MemoryInfo(next(free, 0), 1 << 40, 0, 0))
    assert_same(training(photos(tmp_path, **settings), 2, range(30), "cuda"), wanted)
    assert sum(counts) in {0: [60], 1: range(21, 60), 99: [20]}[blocks]


@pytest.mark.gpu
def test_a_jpeg_that_the_gpu_refuses_goes_to_pillow_which_names_it(tmp_path, large, caplog):
    jpegs_of_every_kind(tmp_path)
    data = (path := tmp_path / "train/a/0.jpg").read_bytes()
    path.write_bytes(data.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"))  # a Huffman table
    assert plain_jpeg(path.read_bytes())
    dataset = photos(tmp_path, size=32, augment={"resized_crop": [0.1, 1]}, **RAW)
    inputs = training(dataset, 11, range(3), "cuda")[0]
    assert f"nvJPEG refused {path}" in caplog.text and f"Leaving out {path}" in caplog.text
    np.testing.assert_allclose(inputs, training(dataset, 11, range(3))[0], atol=2.01)


@pytest.mark.parametrize(
    ("data", "queues"),
    [
        ({"augment": {"resized_crop": [0.1, 1]}}, "32"),
        ({"augment": {"resized_crop": [0.1, 1]}, "nvjpeg": False}, None),
        ({}, None),
    ],
)
def test_only_a_run_that_may_use_nvjpeg_asks_for_more_queues(data, queues, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    config = {"model": "resnet18", "data": {"type": "image_folder", "path": str(tmp_path), **data}}
    monkeypatch.setattr(fastnn.cuda, "probe", lambda: (0, "none"))
    choose_device(configs.load(config, RunConfig).settings)
    assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == queues


def test_only_changed_files_and_damaged_entries_are_decoded_again(tmp_path, cache_folder, request):
    before = photos(fill(tmp_path))
    decoded = request.getfixturevalue("decoded")
    wanted = training(photos(tmp_path), 15, [0])
    assert photos(tmp_path).fingerprint == before.fingerprint and not decoded
    short, zeroed, *_ = (path for path in (cache_folder / "data/frames").rglob("*") if path.is_file())
    short.write_bytes(short.read_bytes()[:99])
    zeroed.write_bytes(zeroed.read_bytes()[:-64] + bytes(64))
    assert_same(training(photos(tmp_path), 15, [0]), wanted)
    assert len(decoded) == 2
    noise(tmp_path / "a/0.jpg", (30, 30))
    assert photos(tmp_path).fingerprint != before.fingerprint and len(decoded) == 3


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, cache_folder):
    wanted = training(photos(fill(tmp_path), cache=False), 15, [0])
    assert not (cache_folder / "data").exists()
    cache_folder.mkdir(exist_ok=True)
    (cache_folder / "data").touch()
    assert_same(training(photos(tmp_path), 15, [0]), wanted)


def test_a_large_set_is_not_read_before_training_and_a_copy_is_the_same_data(tmp_path, large, decoded):
    dataset = photos(fill(tmp_path / "one", each=20), **RAW)
    assert len(decoded) <= 8
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert photos(copy, **RAW).fingerprint == dataset.fingerprint
    noise(copy / "b/7.jpg", (30, 30))
    assert photos(copy, **RAW).fingerprint != dataset.fingerprint


@pytest.mark.parametrize("settings", [{"stream": False}, {"stream": True}, {"augment": {"resized_crop": [0.5, 1]}}])
def test_a_damaged_file_in_a_large_set_is_named_and_the_run_goes_on(tmp_path, large, caplog, device, settings):
    for split in ("train", "val"):
        (fill(tmp_path / split, each=4) / "b/1.jpg").write_bytes(noise(tmp_path / "whole.jpg").read_bytes()[:700])
    dataset = photos(tmp_path, **settings)
    batches = training(dataset, 4, range(6), device)
    assert caplog.text.count(f"Leaving out {tmp_path / 'train/b/1.jpg'}, which cannot be read") == 1
    assert np.bincount(batches[1].ravel()).tolist() == [8, 8, 8]
    assert_same(training(dataset, 4, [3, 4, 5], device), [part[3:] for part in batches])

    evaluation = dataset.eval_batches("val", get_backend(device), 4, Shard())
    assert draw(evaluation, range(3), device)[1][1].tolist() == [1, 1, 1, -100]
    assert evaluation.sample_ids(1).tolist() == [4, 6, 7]
    with pytest.raises(UserError, match=r"2 images cannot be read:\n.*train.b.1\.jpg: .*\n.*val.b.1\.jpg"):
        dataset.verify()


def test_a_large_set_of_which_much_is_damaged_stops(tmp_path, large):
    for path in (fill(tmp_path, each=30) / "b").iterdir():
        path.write_bytes(b"<html>")
    with pytest.raises(UserError, match=r"not an image in a known format\. That makes 20 of 81 photos"):
        training(photos(tmp_path), 27, range(3))


def test_a_file_that_vanishes_is_named(tmp_path):
    dataset = photos(fill(tmp_path), workers=2)
    shutil.rmtree(tmp_path / "b")
    with pytest.raises(UserError, match=r"cannot read .*b.\d\.jpg: No such file.*skip_unreadable"):
        training(dataset, 15, [0])
