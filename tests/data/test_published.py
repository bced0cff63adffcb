import gzip
import pickle
import struct
import tarfile

import numpy as np
import pytest
from PIL import Image

from fastnn.data.base import ModelNeeds
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded, training, validation

RANDOM = np.random.default_rng(0)
PLANES = RANDOM.integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
RAW = {"mean": [0], "std": [1 / 255]}


def write_idx(folder, labels=(0, 1, 9), ending=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for name, array in (("images-idx3", PLANES[:3, 0, :28, :28]), ("labels-idx1", np.uint8(labels))):
            data = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            (folder / f"{part}-{name}-ubyte{ending}").write_bytes(gzip.compress(data) if ending else data)
    return folder


def test_digits_have_a_fixed_stratified_split_and_are_standardised(device):
    digits = opened(type="digits")
    assert (digits.train_samples, digits.val_samples, digits.info.input_shape) == (1438, 359, (1, 8, 8))
    assert digits.fingerprint == opened(type="digits", seed=5).fingerprint
    assert set(np.bincount(validation(digits, 100, device)[1])) <= {35, 36, 37}
    inputs = training(digits, 719, range(2), device)[0]
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-4)


def test_a_picture_is_predicted_from_exactly_as_it_is_validated(tmp_path):
    digits = opened(type="digits", size=12)
    Image.fromarray(digits.picture("val", 3)[..., 0]).convert("RGB").save(tmp_path / "3.png")
    inputs = read_all(stored_and_loaded(digits, tmp_path / "checkpoint"), tmp_path / "3.png")[1]
    np.testing.assert_array_equal(inputs[0], validation(digits)[0][3])


def test_a_published_model_gets_its_size_channels_and_scaling():
    image = {"size": 16, "crop_fraction": 0.9, "interpolation": "bicubic", "mean": [0, 0.5, 1], "std": [1, 1, 1]}
    inputs = validation(opened(ModelNeeds(image=image), type="digits"), 400)[0]
    assert inputs.shape[1:] == (3, 16, 16)
    np.testing.assert_allclose(inputs.min((0, 2, 3)), [0, -0.5, -1])


def test_fashion_mnist(fashion_mnist):
    clothes = opened(type="fashion_mnist", path=fashion_mnist)
    assert np.bincount(clothes.splits["train"].targets).tolist() == [6000] * 10
    assert (clothes.val_samples, clothes.preprocessor.class_names[clothes.splits["val"].targets[0]]) == (
        10000,
        "Ankle boot",
    )
    assert clothes.preprocessor.mean[0] == pytest.approx(clothes.splits["train"].inputs.mean() / 255, abs=0.005)


def test_idx_files_are_the_same_data_gzipped_or_in_torchvisions_folders(tmp_path):
    write_idx(tmp_path / "b/MNIST/raw", ending="")
    packed, plain = (opened(type="mnist", path=path, **RAW) for path in (write_idx(tmp_path / "a"), tmp_path / "b"))
    assert packed.fingerprint == plain.fingerprint
    assert packed.fingerprint != opened(type="mnist", path=write_idx(tmp_path / "c", (0, 1, 8))).fingerprint
    np.testing.assert_allclose(validation(plain)[0], PLANES[:3, :1, :28, :28], atol=1e-4)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_damaged_and_absent_idx_files_are_named(tmp_path, ending):
    with pytest.raises(UserError, match="sample 2 has the label 10"):
        opened(type="mnist", path=write_idx(tmp_path, (0, 1, 10), ending))
    file = write_idx(tmp_path, ending=ending) / f"t10k-images-idx3-ubyte{ending}"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"t10k-images-idx3-ubyte.* fetch it again"):
        opened(type="mnist", path=tmp_path)
    file.unlink()
    with pytest.raises(UserError, match="has no t10k-images-idx3-ubyte"):
        opened(type="mnist", path=tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def write_cifar(root, name, python):
    prefix = "fine_" * (name == "cifar100")
    folder = root / {"cifar10": "cifar-10-batches-", "cifar100": "cifar-100-"}[name]
    folder = folder.with_name(folder.name + [["bin", "py"], ["binary", "python"]][bool(prefix)][python])
    folder.mkdir()
    files = ["train", "test"] if prefix else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for file, ids in zip(files, np.split(np.arange(12), [10] if prefix else 6), strict=True):
        pixels, labels = PLANES[ids].reshape(len(ids), -1), ids % 3
        if python:
            batch = {b"coarse_labels": [7] * len(ids), f"{prefix}labels".encode(): labels.tolist(), b"data": pixels}
            (folder / file).write_bytes(pickle.dumps({**batch, b"note": Touches(root / "executed")}, 2))
        else:
            columns = [labels * 0 + 7] * bool(prefix) + [labels, pixels]
            (folder / f"{file}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
    if python:
        meta = {"count": 2, f"{prefix}label_names": ["ant", "bee", "cow"], "other_names": ["insect"]}
        (folder / ("meta" if prefix else "batches.meta")).write_bytes(pickle.dumps(meta, 2))
    else:
        (folder / ("fine_label_names.txt" if prefix else "batches.meta.txt")).write_text("ant\nbee\ncow\n\n")
    return folder


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("python", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_cifar_in_each_published_form_without_executing_a_pickle(tmp_path, name, python, packed):
    folder, path = write_cifar(tmp_path, name, python), tmp_path
    if packed:
        (path := tmp_path / "packed").mkdir()
        with tarfile.open(path / f"cifar-{name[5:]}-{'python' if python else 'binary'}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
    cifar = opened(type=name, path=path, **RAW)
    inputs, targets = validation(cifar)
    np.testing.assert_allclose(inputs, PLANES[10:], atol=1e-4)
    assert (targets.tolist(), cifar.splits["train"].targets.tolist()) == ([1, 2], [0, 1, 2] * 3 + [0])
    assert cifar.preprocessor.class_names == ["ant", "bee", "cow"]
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("python", [False, True])
def test_a_cifar_batch_cut_short_is_named(tmp_path, python):
    file = next(write_cifar(tmp_path, "cifar10", python).glob("data_batch_3*"))
    file.write_bytes(file.read_bytes()[:4000])
    with pytest.raises(UserError, match=r"data_batch_3.* cut short"):
        opened(type="cifar10", path=tmp_path)
