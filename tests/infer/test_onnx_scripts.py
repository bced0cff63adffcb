"""The scripts in the docs give `predict`'s answers from an exported model."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastnn
from fastnn import infer
from tests.zoo.originals import save_original, save_timm

pytest.importorskip("onnxruntime")
_BLOCKS = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/inference.md").read_text("utf-8"), re.S)
PHOTO_SCRIPT, TEXT_SCRIPT = (block for block in _BLOCKS if "onnxruntime" in block)


@pytest.fixture
def answer(tmp_path, monkeypatch, capsys):
    """Trains a step and exports. Returns a function that runs the script, and the model."""
    monkeypatch.chdir(tmp_path)

    def prepared(script, model, data):
        train = {"steps": 1, "batch_size": 2, "report": False}
        fastnn.train({"model": model, "data": data, "train": train, "device": "cpu"}, out="run")
        trained = infer.load("run", "cpu")
        infer.export_onnx(trained, "model.onnx")

        def run(*arguments):
            monkeypatch.setattr("sys.argv", ["script.py", *arguments])
            capsys.readouterr()
            exec(script, variables := {})
            label, probability = capsys.readouterr().out.split()
            return label, float(probability), variables

        return run, trained

    return prepared


@pytest.mark.parametrize(
    "keys",
    [{"size": 16, "crop_fraction": 0.85}, {"size": [16, 24], "fit": "pad"}, {"size": [24, 16], "fit": "stretch"}],
    ids=["crop", "pad", "stretch"],
)
@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_the_script_for_photos(keys, library, answer, tmp_path):
    if library == "timm":
        save_timm("vit_small_patch8_224", tmp_path / library, embed_dim=12, depth=1, num_heads=3, img_size=16)
    else:
        save_original("convnext", tmp_path / library)
    generator, photos = np.random.default_rng(0), []
    for number, size in enumerate([(61, 40), (33, 50), (48, 48), (90, 31), (20, 27), (41, 43)]):
        photos.append(Path("photos", ["cat", "dog", "eel"][number % 3], f"{number}.jpg"))
        photos[-1].parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[0x112] = 1 + number  # the orientation
        Image.fromarray(generator.integers(0, 256, (3, 3, 3), np.uint8)).resize(size).save(photos[-1], exif=exif)
    data = {"type": "image_folder", "path": "photos", "val_fraction": 0.5, **keys}
    run, trained = answer(PHOTO_SCRIPT, {"pretrained": library}, data)
    for photo, expected in zip(photos, infer.predict(trained, list(map(str, photos))), strict=True):
        label, probability, variables = run(str(photo))
        ((_, ours),) = trained.preprocessor.read([str(photo)], 1)
        levels = np.abs(variables["x"] - ours).max((0, 2, 3)) * trained.preprocessor.std * 255
        assert levels.max() < 2.01  # Pillow rounds between its two passes, whose order depends on the sizes
        assert (label, probability) == (
            expected["label"],
            pytest.approx(expected["probability"], abs=1e-4 + levels.max() / 200),
        )


def test_the_script_for_texts(answer, tmp_path):
    save_original("bert", tmp_path / "bert")
    Path("posts.csv").write_text("text,label\n" + "the box,cat\nno more of it,dog\nwell,eel\n" * 4)
    data = {"type": "csv", "path": "posts.csv", "text": "text", "target": "label"}
    run, trained = answer(TEXT_SCRIPT, {"pretrained": "bert"}, data)
    for text in ("the box", "much longer lines go too"):
        (expected,) = infer.predict(trained, [text])
        assert run(text)[:2] == (expected["label"], pytest.approx(expected["probability"], abs=1e-4))
