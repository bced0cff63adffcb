"""Published sets of small images."""

import gzip
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np

from fastnn.data import cache, labels, order, stored
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.download import Download, fetch
from fastnn.data.images.dataset import ImageDataset
from fastnn.data.images.preprocessor import ImagePreprocessor, chosen_size, inherited_from, measured_ids, statistics
from fastnn.data.images.settings import DigitsSettings, ImageSettings, PublishedImagesSettings
from fastnn.data.labels import Targets
from fastnn.data.resident import Samples
from fastnn.errors import UserError

_PATH = ("data", "path")
_DIGITS = tuple("0123456789")
_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
_IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def _idx_downloads(mirrors: Sequence[str], checksums: Sequence[str]) -> list[Download]:
    return [
        Download(f"{name}.gz", tuple(f"{mirror}/{name}.gz" for mirror in mirrors), checksum)
        for name, checksum in zip(_IDX_NAMES, checksums, strict=True)
    ]


def _archive(name: str, checksum: str) -> list[Download]:
    return [Download(name, (f"https://www.cs.toronto.edu/~kriz/{name}",), checksum)]


# The checksums are those that TensorFlow Datasets records.
DOWNLOADS = {
    "mnist": _idx_downloads(
        ["https://storage.googleapis.com/cvdf-datasets/mnist", "https://ossci-datasets.s3.amazonaws.com/mnist"],
        [
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ],
    ),
    "fashion_mnist": _idx_downloads(
        [
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        ],
        [
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ],
    ),
    "cifar10": _archive("cifar-10-binary.tar.gz", "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    "cifar100": _archive("cifar-100-binary.tar.gz", "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
}


def open_digits(settings: DigitsSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None) -> Dataset:
    packed = resources.files("fastnn.data").joinpath("shipped", "digits.csv.gz").read_bytes()
    rows = np.loadtxt(gzip.decompress(packed).splitlines(), np.int64, delimiter=",")
    samples = Samples(np.rint(rows[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1), rows[:, 64])
    train, val = map(samples.take, order.split(samples.targets, 0.2, seed=0))  # fixed, so that runs compare
    return small_images(
        {"train": train, "val": val}, Targets("classification", (), _DIGITS), settings, needs, fitted, None
    )


def open_published(
    settings: PublishedImagesSettings, needs: ModelNeeds, seed: int, fitted: Preprocessor | None
) -> Dataset:
    folder = settings.path or fetch(settings.type, DOWNLOADS[settings.type])
    if not folder.exists():
        raise UserError(f"{folder} does not exist. Without data.path, the files are downloaded", _PATH)
    class_names: Sequence[str]
    if settings.type.startswith("cifar"):
        from fastnn.data.images.cifar import read_cifar

        train, val, class_names = read_cifar(folder, settings.type)
    else:
        train, val = _read_idx_set(folder, "MNIST" if settings.type == "mnist" else "FashionMNIST")
        class_names = _DIGITS if settings.type == "mnist" else _CLOTHES
    targets = Targets("classification", (), class_names)
    return small_images({"train": train, "val": val}, targets, settings, needs, fitted, folder)


def small_images(
    splits: Mapping[Split, Samples],
    targets: Targets,
    settings: ImageSettings,
    needs: ModelNeeds,
    fitted: Preprocessor | None,
    source: Path | None,
) -> Dataset:
    """Images of one size, kept as they are. Any resizing happens on the device."""
    train, val = splits["train"], splits["val"]
    fingerprint = cache.fingerprint(train.inputs, train.targets, val.inputs, val.targets)
    kept, full_scale = (train.inputs.shape[1], train.inputs.shape[2]), 255.0 if train.inputs.dtype == np.uint8 else 1.0
    images, inherited = stored.expected(fitted, ImagePreprocessor), inherited_from(needs, full_scale)
    channels = images.channels if images else len(inherited.get("mean") or ())
    if channels == 3 and train.inputs.shape[3] == 1:
        splits = {split: Samples(part.inputs.repeat(3, axis=3), part.targets) for split, part in splits.items()}
    pixels = splits["train"].inputs
    if images is None:
        mean, std = statistics(settings, inherited, pixels[measured_ids(len(pixels), kept)], full_scale)
        images = ImagePreprocessor(kept, kept, chosen_size(settings, inherited, kept), mean, std, full_scale=full_scale)
        images = replace(images, fit="stretch" if targets.task == "segmentation" else "crop").with_targets(targets)
    elif images.channels != pixels.shape[3] or images.targets.outputs != targets.outputs:
        raise UserError("the model was trained on images with other channels or classes than these", ("data",))
    elif (images.kept, images.full_scale) != (kept, full_scale):
        images = replace(images, kept=kept, seen=kept, full_scale=full_scale)
    return ImageDataset(splits, images.overridden(settings), settings.augment, fingerprint, source)


def _read_idx_set(folder: Path, torchvision_name: str) -> list[Samples]:
    places = [folder, folder / "raw", folder / torchvision_name / "raw"]
    paths = []
    for name in _IDX_NAMES:
        spellings = [stem + ending for ending in ("", ".gz") for stem in (name, name.replace("-idx", ".idx"))]
        path = next((place / each for place in places for each in spellings if (place / each).is_file()), None)
        if path is None:
            raise UserError(f"{folder} has no {name}. It must hold {', '.join(_IDX_NAMES)}, gzipped or not", _PATH)
        paths.append(path)
    with ThreadPoolExecutor() as pool:
        parts = list(pool.map(_read_idx, paths, (3, 1, 3, 1)))
    for at in (0, 2):
        if len(parts[at]) != len(parts[at + 1]) or parts[at].shape[1:] != parts[0].shape[1:]:
            raise UserError(f"{paths[at]}, of shape {parts[at].shape}, does not go with the files beside it", _PATH)
    return [Samples(parts[at][..., None], labels.checked(parts[at + 1], 10, str(paths[at + 1]))) for at in (0, 2)]


def _read_idx(path: Path, axes: int) -> np.ndarray:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):  # the last four bytes give the size, so the buffer is allocated once
            data = zlib.decompress(data, wbits=31, bufsize=min(int.from_bytes(data[-4:], "little"), 8 * len(data)) + 1)
        magic, *shape = struct.unpack_from(f">{axes + 1}I", data)
    except (zlib.error, struct.error) as error:
        raise UserError(f"{path} is damaged or cut short ({error}): fetch it again", _PATH) from error
    if magic != 0x800 + axes or len(data) != 4 * (axes + 1) + math.prod(shape) or 0 in shape:
        raise UserError(f"{path} is not a whole IDX file of bytes with {axes} axes: fetch it again", _PATH)
    return np.frombuffer(data, np.uint8, offset=4 * (axes + 1)).reshape(shape)
