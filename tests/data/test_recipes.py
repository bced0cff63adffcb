import math

import numpy as np
import pytest

import fastnn
from fastnn.config import load
from fastnn.data import load_preprocessor, open_dataset
from fastnn.trainer.checkpoint import find_checkpoint, read_checkpoint
from fastnn.trainer.settings import RunConfig
from fastnn.zoo import model_needs
from tests.data.test_csv import SAVED
from tests.data.test_image_folder import fill
from tests.data.test_published import write_cifar


def cifar(folder):
    return {"data.path": str(write_cifar(folder, "cifar10", python=False))}


def shards(folder):
    (np.arange(3000, dtype="<u2") % 256).tofile(folder / "train.bin")
    return {"data.path": str(folder / "train.bin"), "data.tokenizer": "byte", "train.accumulate": 2}


def table(folder):
    (folder / "a.csv").write_bytes(SAVED["European"])
    return {"data.path": str(folder / "a.csv"), "data.target": "area"}


def photos(folder):
    return {"data.path": str(fill(folder / "photos")), "data.size": 32, "data.stream": True}


@pytest.mark.parametrize(
    ("recipe", "data", "smaller"),
    [
        ("cifar10-resnet", cifar, {"width": 4}),
        ("cifar10-vit", cifar, {"width": 12, "depth": 1}),
        ("gpt2-pretrain", shards, {"width": 12, "depth": 1, "context": 16}),
        ("table-mlp", table, {}),
        ("photos-resnet", photos, {"width": 4}),
        ("imagenet-resnet50", photos, {"width": 4}),
    ],
)
def test_a_recipe_trains_and_its_checkpoint_recognises_the_data(tmp_path, recipe, data, smaller):
    overrides = {"train.steps": 3, "train.batch_size": 4, "train.report": False, "device": "cpu", **data(tmp_path)}
    overrides |= {f"model.{name}": value for name, value in smaller.items()}
    result = fastnn.train(recipe, overrides, out=tmp_path / "run")
    assert result.step == 3 and math.isfinite(result.val_loss)
    config, folder = load(recipe, RunConfig, overrides).settings, find_checkpoint(tmp_path / "run")
    again = open_dataset(config.data, model_needs(config.model), config.seed, load_preprocessor(folder))
    assert again.fingerprint == read_checkpoint(folder).fingerprint
