"""Small data sets in .npz files, and runs of a few steps on them."""

import json

import numpy as np

import fastnn

LINEAR = {"layers": ["linear"]}


def saved(folder, x, y, counts=(40, 23, 17), **data):
    """The `data` block of these samples, cut in order into the three splits."""
    arrays = {}
    for split, x_part, y_part in zip(
        ("train", "val", "test"), *(np.split(each, np.cumsum(counts)) for each in (x, y)), strict=False
    ):
        arrays |= {f"x_{split}": x_part, f"y_{split}": y_part}
    np.savez(folder / "data.npz", **arrays)
    return {"type": "npz", "path": str(folder / "data.npz"), **data}


def blobs(classes, samples=80, features=6, seed=0):
    generator = np.random.default_rng(seed)
    labels = np.arange(samples) % classes
    return generator.normal(size=(classes, features))[labels] + generator.normal(size=(samples, features)), labels


def config_of(data, model=LINEAR, **blocks):
    train = {"batch_size": 8, "steps": 6, "log_every": 1, "report": False, **blocks.pop("train", {})}
    defaults = {"device": "cpu", "precision": "fp32", "optimizer": {"lr": 0.05}}
    return {**defaults, "model": model, "data": data, "train": train, **blocks}


def train(out, data, model=LINEAR, **blocks):
    return fastnn.train(config_of(data, model, **blocks), out=out)


def described(folder):
    return json.loads((folder / "evaluation.json").read_text())
