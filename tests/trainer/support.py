"""Tiny runs, in this process and in others."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import fastnn
from fastnn.trainer.loggers import Logger

# Dropout, random crops, BatchNorm, warm-up, cosine, clipping and an average: all that a resume could get wrong.
CNN = {
    "device": "cpu",
    "model": {
        "layers": [
            {"conv2d": {"out_channels": 8, "kernel_size": 3, "stride": 2, "padding": 1, "bias": False}},
            "batch_norm2d",
            "relu",
            "flatten",
            {"dropout": {"p": 0.2}},
            {"linear": {"out_features": 10}},
        ]
    },
    "data": {"type": "digits", "augment": {"crop_padding": 1}},
    "optimizer": {"type": "adamw", "lr": 0.01},
    "schedule": {"type": "cosine", "warmup_steps": 2},
    "train": {
        "batch_size": 16,
        "steps": 8,
        "clip_norm": 1.0,
        "ema_decay": 0.7,
        "log_every": 1,
        "eval_every": 4,
        "eval_batch_size": 128,
        "checkpoint_every": 2,
        "report": False,
    },
}
ENDLESS = {"train.steps": 1_000_000, "train.eval_every": 1_000_000, "train.checkpoint_every": 10}


def train(out, overrides=None, config=CNN, **options):
    return fastnn.train(config, overrides, out, **options)


def resume(folder, overrides=None, **options):
    return fastnn.train(None, overrides, resume=folder, **options)


def table_config(folder, x=None, y=None, x_val=None, y_val=None, outputs=2, **train):
    """A linear model on rows of numbers: by default 10 samples, in batches of 2."""
    x = np.random.default_rng(0).normal(size=(10, 3)) if x is None else x
    y = np.arange(len(x)) % 2 if y is None else y
    x_val, y_val = (x, y) if x_val is None else (x_val, y_val)
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_val=x_val, y_val=y_val)
    return {
        "device": "cpu",
        "model": {"layers": [{"linear": {"out_features": outputs}}]},
        "data": {"type": "npz", "path": str(folder / "data.npz")},
        "optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9},
        "train": {"batch_size": 2, "steps": 12, "log_every": 1, "report": False, **train},
    }


def text_config(folder, **train):
    (folder / "text.txt").write_text("".join(f"{n} and {n + 1} make {2 * n + 1}\n" for n in range(60)))
    return {
        "device": "cpu",
        "model": {"name": "gpt", "depth": 1, "heads": 2, "width": 16, "context": 8, "dropout": 0.1},
        "data": {"type": "text", "path": str(folder / "text.txt"), "tokenizer": "char"},
        "train": {"batch_size": 4, "steps": 6, "log_every": 1, "eval_every": 2, "report": False, **train},
    }


def own_model(folder, source):
    """`source` defines Net."""
    (folder / "net.py").write_text("import os, signal\nimport fastnn\nfrom fastnn import nn\n" + source)
    return {"file": str(folder / "net.py"), "class": "Net"}


def saved_as_yaml(folder, config=CNN):
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config))
    return folder / "tiny.yaml"


def rows(folder, split=None, name="metrics.jsonl"):
    lines = (folder / name).read_text().split("\n")[:-1] if (folder / name).exists() else []
    return [row for row in map(json.loads, lines) if split is None or row["split"] == split]


def losses(folder):
    return [row["loss"] for row in rows(folder, "train")]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


def tensors(folder, file="model"):
    """Of the newest checkpoint."""
    return load_file(folder / "checkpoints" / f"step-{saved_steps(folder)[-1]:08d}" / f"{file}.safetensors")


def same_training(one, other):
    """The same losses, and the same bytes in the newest weights and optimizer state."""

    def contents(folder):
        return [
            {name: each.tobytes() for name, each in tensors(folder, file).items()} for file in ("model", "optimizer")
        ]

    return contents(one) == contents(other) and rows(one, "train") == rows(other, "train")


def assert_rows_close(found, expected, rel):
    assert [row.pop("split") for row in found] == [row.pop("split") for row in expected]
    found = [{key: row[key] for key in wanted} for row, wanted in zip(found, expected, strict=True)]
    assert found == [pytest.approx(row, rel=rel) for row in expected]


def every_file(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


class At(Logger):
    """Calls `action` when a step's row is logged."""

    def __init__(self, step, action, split="train"):
        self.moment, self.action = (step, split), action

    def log_metrics(self, step, split, metrics):
        if (step, split) == self.moment:
            self.action()


def command(*arguments):
    words = [
        [f"{key}={value}" for key, value in each.items()] if isinstance(each, dict) else [each] for each in arguments
    ]
    return [sys.executable, "-m", "fastnn", "train", *(str(word) for group in words for word in group)]


def start(line, **options):
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    """The exit status, standard output and standard error."""
    try:
        out, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    return process.returncode, out, errors


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)
