"""A tiny run of each data type, and what `eval`, `predict`, `generate` and `--resume` make of it.

To record a release's, put its checkout first on the path:

    PYTHONPATH=CHECKOUT python tests/compat/stored_runs.py tests/compat/runs-VERSION.tar.xz
"""

import contextlib
import json
import shutil
import struct
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from fastnn.cli import cli

STOPPED_AT, STEPS = 3, 6
_MLP = {"name": "mlp", "hidden": [4], "dropout": 0.1}
_CNN = {
    "layers": [
        {"conv2d": {"out_channels": 2, "kernel_size": 3, "bias": False}},
        *["batch_norm2d", "relu", {"adaptive_avg_pool2d": {"output_size": 2}}, "flatten", "linear"],
    ]
}
_TRANSFORMER = {"depth": 1, "heads": 2, "width": 8, "context": 8}
_AUGMENT = {"resized_crop": [0.5, 1], "flip": True, "color_jitter": 0.2, "hue": 0.1, "erase": 0.5, "mixup": 0.4}
_PHOTO, _TEXT = "photos/dark/0.png", "the red fox"

# For each run, its config and what `predict` is given.
RUNS = {
    "digits": ({"model": _CNN, "data": {"type": "digits", "augment": {"crop_padding": 1, "cutmix": 1}}}, _PHOTO),
    "mnist": ({"model": _MLP, "data": {"type": "mnist", "path": "idx"}, "optimizer": "sgd"}, _PHOTO),
    "fashion_mnist": ({"model": _MLP, "data": {"type": "fashion_mnist", "path": "idx"}, "optimizer": "muon"}, _PHOTO),
    "cifar10": ({"model": _CNN, "data": {"type": "cifar10", "path": "cifar"}, "train": {"ema_decay": 0.5}}, _PHOTO),
    "cifar100": ({"model": _CNN, "data": {"type": "cifar100", "path": "cifar"}}, _PHOTO),
    "photos": (
        {
            "model": {"name": "resnet18", "width": 2, "depths": [1, 1, 1, 1], "stem": "small"},
            "data": {"type": "image_folder", "path": "photos", "size": 16, "crop_fraction": 0.8, "augment": _AUGMENT},
            "train": {"best_metric": "accuracy"},
        },
        "photos/light",
    ),
    "photos_vit": (
        {
            "model": {"name": "vit-tiny", "patch": 4, "depth": 1, "heads": 2, "width": 8, "mlp_width": 8},
            "data": {"type": "image_folder", "path": "photos", "size": 8, "stream": True, "workers": 0},
            "loss": {"label_smoothing": 0.1},
        },
        _PHOTO,
    ),
    "table_classes": ({"model": _MLP, "data": {"type": "csv", "path": "table.csv", "target": "sold"}}, "table.csv"),
    "table_values": ({"model": _MLP, "data": {"type": "csv", "path": "table.csv", "target": "price"}}, "table.csv"),
    "table_text": (
        {
            "model": {"name": "text-classifier", "mlp_width": 8, **_TRANSFORMER},
            "data": {"type": "csv", "path": "posts.csv", "text": "text", "target": "label", "tokenizer": "bpe"},
        },
        _TEXT,
    ),
    "npz": ({"model": _MLP, "data": {"type": "npz", "path": "arrays.npz"}, "train": {"accumulate": 2}}, "rows.npy"),
    "npz_values": ({"model": _MLP, "data": {"type": "npz", "path": "values.npz"}}, "rows.npy"),
    "own_model": (
        {"model": {"file": "net.py", "class": "Net"}, "data": {"type": "npz", "path": "arrays.npz"}},
        "rows.npy",
    ),
    "text": ({"model": {"name": "gpt", **_TRANSFORMER}, "data": {"type": "text", "path": "book.txt"}}, _TEXT),
    "text_bpe": (
        {
            "model": {"name": "llama", "kv_heads": 1, "mlp_width": 8, **_TRANSFORMER},
            "data": {"type": "text", "path": "book.txt", "tokenizer": "bpe", "vocab_size": 270},
        },
        _TEXT,
    ),
    "tokens": (
        {"model": {"name": "lstm", "depth": 1, "width": 4, "context": 8}, "data": {"type": "tokens", "path": "shards"}},
        _TEXT,
    ),
    "pretrained": (
        {"model": {"pretrained": "exported", "freeze": ["wpe"]}, "data": {"type": "text", "path": "book.txt"}},
        _TEXT,
    ),
}

_NET = """from fastnn import nn


class Net(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.head = nn.Linear(input_shape[0], outputs)

    def forward(self, x):
        return self.head(x.tanh())
"""


def fastnn(*arguments):
    result = CliRunner().invoke(cli, [str(each) for each in arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def observe(name):
    """Run in the folder that holds the data and `runs/`. The run is left finished."""
    config, sample = RUNS[name]
    run = f"runs/{name}"
    moved = ["device=cpu"] + ([f"data.path={config['data']['path']}"] if "path" in config["data"] else [])
    seen = {
        "eval": json.loads(fastnn("eval", run, *moved, "--json", "--trust-code")),
        "predict": list(
            map(json.loads, fastnn("predict", run, sample, "--json", "--trust-code", "--device", "cpu").splitlines())
        ),
    }
    if config["data"]["type"] in ("text", "tokens"):
        seen["generate"] = fastnn("generate", run, "--prompt", sample, "--max-tokens", 6, "--device", "cpu")
    moved += [f"model.{key}={value}" for key, value in config["model"].items() if key in ("file", "pretrained")]
    fastnn("train", "--resume", run, *moved)
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return seen | {"metrics": [row for row in rows if "loss" in row]}


def write_images(random):
    for label, name in enumerate(["dark", "light"]):
        Path("photos", name).mkdir(parents=True)
        for number in range(8):
            pixels = random.integers(0, 128, (12, 14 + number, 3), np.uint8) + np.uint8(100 * label)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.{'jpg' if number == 7 else 'png'}")
    Path("idx").mkdir()
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 10, 6, 6) + random.bytes(360)
        Path(f"idx/{part}-images-idx3-ubyte").write_bytes(images)
        Path(f"idx/{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 10) + bytes(range(10)))
    Path("cifar").mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        Path(f"cifar/{name}.bin").write_bytes(b"".join(bytes([label]) + random.bytes(24) * 128 for label in range(3)))
    for name in ("train", "test"):
        Path(f"cifar/{name}.bin").write_bytes(b"".join(bytes([0, at % 3]) + random.bytes(24) * 128 for at in range(9)))
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        Path("cifar", name).write_text("ship\ncat\nfrog\n")


def write_tables_and_text(random):
    rows = ["size;town;built;rooms;garden;price;sold"]
    for at in range(30):
        size = "" if at == 4 else f"{random.uniform(30, 90):.1f}".replace(".", ",")
        town, garden = ["Köln", "Bonn", " bonn", "Ulm"][at % 4], ["TRUE", "FALSE", "NA"][at % 3]
        price, sold = random.integers(900, 9000), ["Yes", "No"][at % 2]
        rows.append(f"{size};{town};{at % 28 + 1}.3.{1990 + at};{at % 5};{garden};{price};{sold}")
    Path("table.csv").write_bytes("\r\n".join(rows).encode("cp1252"))
    lines = [" ".join(random.choice(["the", "red", "fox", "café", "ran", "off"], 5)) for _ in range(100)]
    Path("book.txt").write_text("\n".join(lines), "utf-8")
    posts = [f"{line},{'fox' if 'fox' in line else 'other'}" for line in lines[:30]]
    Path("posts.csv").write_text("\n".join(["text,label", *posts]), "utf-8")
    x = random.normal(size=(24, 3)).astype(np.float32)
    for name, y in [("arrays.npz", np.arange(24) % 3), ("values.npz", x[:, :2] * 5 + 1)]:
        np.savez(name, x_train=x[:16], y_train=y[:16], x_test=x[16:], y_test=y[16:])
    np.save("rows.npy", x[:2])
    Path("net.py").write_text(_NET)


def record(archive):
    random = np.random.default_rng(0)
    write_images(random)
    write_tables_and_text(random)
    fastnn("prepare", "book.txt", "--tokenizer", "char", "--shard-tokens", 1500, "--out", "shards")
    for name, (config, _) in RUNS.items():
        if name == "pretrained":
            fastnn("export", "runs/text", "--format", "hf", "--out", "exported")
        train = {"batch_size": 8, "steps": STEPS, "log_every": 1, "eval_every": STOPPED_AT, "report": False}
        config = config | {"device": "cpu", "schedule": "cosine", "train": train | config.get("train", {})}
        Path("config.yaml").write_text(json.dumps(config))
        fastnn("train", "--config", "config.yaml", "--out", f"runs/{name}", "--stop-after", STOPPED_AT)
    Path("config.yaml").unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(shutil.copytree(".", f"{copy}/all")):
        expected = {name: observe(name) for name in RUNS}
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    with tarfile.open(archive, "w:xz") as packed:
        for path in sorted(Path().iterdir()):
            packed.add(path)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    sys.argv = ["fastnn"]  # env.json keeps the command
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record(target)
