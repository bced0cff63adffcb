import csv
import io
import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import fastnn
from fastnn import infer, shipped
from fastnn.cli import cli
from fastnn.infer.prediction import as_csv
from tests.zoo.originals import save_original

QUIET = {"report": False, "batch_size": 8}
VERSE = "to be, or not to be. that is the question.\n" * 30


def run(*arguments, status=0):
    result = CliRunner().invoke(cli, [str(each) for each in arguments])
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def rows(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").splitlines()]


def train(out, model, data, steps=30, lr=1e-2):
    config = {
        "device": "cpu",
        "model": model,
        "data": data,
        "optimizer": {"lr": lr},
        "train": {**QUIET, "steps": steps},
    }
    fastnn.train(config, out=out)
    return out


def write_images(folder, colours, count=8):
    generator = np.random.default_rng(0)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.integers(60, size=(10, 12, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_images(folder / "data", {"blue": (0, 0, 190), "green": (0, 190, 0), "red": (190, 0, 0)})
    data = {"type": "image_folder", "path": str(folder / "data"), "size": 8, "val_fraction": 0.25}
    train(folder / "run", {"name": "convnet", "channels": [4], "hidden": 16}, data)
    return folder


def language_run(folder, model, tokenizer, steps=10):
    (folder / "verse.txt").write_text(VERSE)
    data = {"type": "text", "path": str(folder / "verse.txt"), "tokenizer": tokenizer}
    return train(folder / "run", {"depth": 1, "heads": 2, "width": 32, "context": 16, **model}, data, steps)


def test_eval_repeats_the_runs_own_figures(photos):
    summary, (metrics,) = (
        json.loads((photos / "run/summary.json").read_text()),
        rows("eval", photos / "run", "device=cpu"),
    )
    assert (metrics["loss"], metrics["accuracy"]) == pytest.approx((summary["best_val_loss"], 1.0))


def test_eval_on_other_data_keeps_the_models_classes_and_scaling(photos, tmp_path):
    other = write_images(tmp_path, {"green": (0, 190, 0), "red": (190, 0, 0)})
    assert rows("eval", photos / "run", f"data.path={other}", "device=cpu")[0]["accuracy"] == 1
    assert "cannot be changed" in run("eval", photos / "run", "model.hidden=3", status=2)


def test_predict_labels_files_and_folders(photos, tmp_path):
    found = rows(
        "predict", photos / "run", photos / "data/red", photos / "data/blue/3.png", "--top", 9, "--batch-size", 5
    )
    assert [row["label"] for row in found] == ["red"] * 8 + ["blue"]
    assert found[-1]["input"].endswith("3.png") and found[-1]["probability"] > 0.8
    assert sum(each["probability"] for each in found[0]["top"]) == pytest.approx(1)
    assert run("predict", photos / "run", photos / "data/red/0.png").split("\t")[1] == "red"
    assert run("predict", photos / "run", photos / "data/green", "--top", 2, "--out", tmp_path / "new/a.csv") == ""
    table = list(csv.DictReader((tmp_path / "new/a.csv").read_text().splitlines()))
    assert list(table[0]) == ["input", "label", "probability", "label_2", "probability_2"]
    assert [row["label"] for row in table] == ["green"] * 8


@pytest.mark.gpu
def test_the_gpu_predicts_as_the_cpu_does(photos):
    cpu, gpu = (rows("predict", photos / "run", photos / "data/red", "--device", each) for each in ("cpu", "cuda"))
    assert [row["label"] for row in gpu] == ["red"] * 8
    assert [row["probability"] for row in gpu] == pytest.approx([row["probability"] for row in cpu], abs=0.02)


def test_a_failed_predict_leaves_the_old_table(photos, tmp_path):
    (out := tmp_path / "a.csv").write_text("old")
    assert "absent.png" in run("predict", photos / "run", photos / "data/red", "absent.png", "--out", out, status=2)
    assert "one of the inputs" in run("predict", photos / "run", out, "--out", out, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_damaged_photo_stops_predict_unless_it_is_to_be_skipped(photos, tmp_path):
    (tmp_path / "a.png").write_bytes((photos / "data/red/0.png").read_bytes()[:100])
    assert "none of the images" in run("predict", photos / "run", tmp_path, "--skip-unreadable", status=2)
    shutil.copy(photos / "data/blue/0.png", tmp_path / "b.png")
    assert "--skip-unreadable" in run("predict", photos / "run", tmp_path, status=2)
    found = rows("predict", photos / "run", tmp_path, "--skip-unreadable")
    assert [(row["input"], row["label"]) for row in found] == [(str(tmp_path / "b.png"), "blue")]


@pytest.mark.parametrize(("loss", "last"), [("bce", ["sigmoid"]), ("bce_with_logits", []), ("mse", [])])
def test_probabilities_are_read_as_the_loss_means_them(tmp_path, loss, last):
    rows = "".join(f"{x},{'yes' if x == 'a' and n % 4 else 'no'}\n" for n in range(16) for x in "ab")
    (table := tmp_path / "a.csv").write_text("x,y\n" + rows)
    config = {"device": "cpu", "model": {"layers": ["linear", *last]}, "loss": {"type": loss}}
    config |= {"data": {"type": "csv", "path": str(table), "val_path": str(table), "target": "y"}}
    config |= {"optimizer": {"lr": 0.1}, "train": {"report": False, "batch_size": 32, "steps": 150}}
    fastnn.train(config, out=tmp_path / "run")
    first = next(infer.predict(infer.load(tmp_path / "run", "cpu"), table))
    assert (first["label"], first["probability"]) == ("yes", pytest.approx(0.75, abs=0.02))


def test_labels_stay_text_in_a_spreadsheet():
    plain = ["cat", "-1", "+2.5", "a-b", "one\rtwo", 'a,"b"\nc']
    formulas = ["=1+1", "+ve", "-1+2", "@home", "\t=A1"]
    table = as_csv({"input": label, "label": label, "value": -0.5} for label in plain + formulas)
    expected = [[cell, cell, "-0.5"] for cell in plain + [f"'{label}" for label in formulas]]
    assert list(csv.reader(io.StringIO(table, newline="")))[1:] == expected


def test_eval_says_which_part_it_takes_and_can_take_all_in_place_of_a_second_table(tmp_path, caplog):
    for name, offset in ("train", 0), ("val", 0), ("test", 100):
        (tmp_path / f"{name}.csv").write_text("x,y\n" + "".join(f"{x},{x + offset}.5\n" for x in range(30)))
    data = {"type": "csv", "path": str(tmp_path / "train.csv"), "val_path": str(tmp_path / "val.csv"), "target": "y"}
    arguments = "eval", train(tmp_path / "run", {"name": "mlp", "hidden": []}, data, 100, 0.1), "device=cpu"
    assert rows(*arguments, f"data.path={tmp_path / 'test.csv'}")[0]["mae"] < 1
    assert f"Scored 30 samples of {tmp_path / 'val.csv'}" in caplog.text
    whole = rows(*arguments, f"data.path={tmp_path / 'test.csv'}", "data.val_fraction=1")
    assert whole[0]["mae"] == pytest.approx(100, abs=1)


def test_an_exported_classifier_gives_the_same_probabilities(photos, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    run("export", photos / "run", "--format", "onnx", "--out", tmp_path / "model.onnx")
    session, trained = onnxruntime.InferenceSession(tmp_path / "model.onnx"), infer.load(photos / "run", "cpu")
    ((_, batch),) = trained.preprocessor.read([str(photos / "data/red")], 64)
    weights = np.exp(session.run(["logits"], {"input": batch})[0])
    expected = [row["probability"] for row in infer.predict(trained, [str(photos / "data/red")])]
    np.testing.assert_allclose(weights[:, 2] / weights.sum(1), expected, rtol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ["blue", "green", "red"]


def test_the_wrong_command_or_source_is_explained(photos, tmp_path):
    assert "use `fastnn predict`" in run("generate", photos / "run", "--prompt", "a", status=2)
    assert "--format onnx" in run("export", photos / "run", "--format", "hf", "--out", tmp_path, status=2)
    assert ".onnx file" in run("export", photos / "run", "--format", "onnx", "--out", tmp_path, status=2)
    assert "hf:someone/model" in run("eval", "someone/model", status=2)
    assert "neither a run folder" in run("eval", tmp_path, status=2)


def test_regression_answers_in_the_targets_units(tmp_path):
    (tmp_path / "a.csv").write_text("x,price\n" + "".join(f"{x},{1000.5 + 20 * x}\n" for x in range(80)))
    data = {"type": "csv", "path": str(tmp_path / "a.csv"), "target": "price"}
    train(tmp_path / "run", {"name": "mlp", "hidden": []}, data, steps=150, lr=0.05)
    (tmp_path / "b.csv").write_text("x\n10\n50\n")
    assert [row["value"] for row in rows("predict", tmp_path / "run", tmp_path / "b.csv")] == pytest.approx(
        [1200, 2000], abs=10
    )


def test_a_text_classifier_labels_texts(tmp_path):
    lines = [f"{'x' * (n % 5)} {word},{label}\n" for n in range(20) for word, label in [("good", "yes"), ("bad", "no")]]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(lines))
    data = {"type": "csv", "path": str(tmp_path / "a.csv"), "target": "label", "text": "text", "tokenizer": "byte"}
    train(tmp_path / "run", {"name": "text-classifier", "depth": 1, "width": 16, "context": 12}, data)
    assert [row["label"] for row in rows("predict", tmp_path / "run", "xx bad", "x good")] == ["no", "yes"]
    (folder := tmp_path / "texts").mkdir()
    (folder / "1.txt").write_text("x good\n")
    (folder / "2.txt").write_text("xx bad\n")
    assert [row["label"] for row in rows("predict", tmp_path / "run", folder)] == ["yes", "no"]
    assert "absent.txt" in run("predict", tmp_path / "run", "absent.txt", status=2)


def test_a_checkpoint_moved_away_generates_without_its_data(tmp_path):
    checkpoint = next((language_run(tmp_path, {"name": "gpt"}, "char", 200) / "checkpoints").iterdir())
    moved = checkpoint.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "verse.txt").unlink()
    assert run("generate", moved, "--prompt", "that is", "--temperature", 0, "--max-tokens", 36) == f"{VERSE[21:64]}\n"
    assert rows("predict", moved, "the questio")[0]["label"] == "n"
    (tmp_path / "prompt.txt").write_text("the questio")
    assert rows("predict", moved, tmp_path / "prompt.txt")[0]["label"] == "n"
    assert "'é'" in run("generate", moved, "--prompt", "é", status=2)
    assert "empty" in run("generate", moved, "--prompt", "", status=2)


@pytest.mark.parametrize(
    ("model", "tokenizer"),
    [
        ({"name": "gpt", "bias": False}, "char"),
        ({"name": "gpt", "tied": False, "activation": "gelu"}, "bpe"),
        (
            {"name": "llama", "kv_heads": 1, "rope_base": 50, "rope_scaling": {"rope_type": "linear", "factor": 2}},
            "byte",
        ),
    ],
)
def test_an_exported_folder_loads_in_transformers(model, tokenizer, tmp_path):
    transformers = pytest.importorskip("transformers")
    source, out, text = language_run(tmp_path, model, tokenizer), tmp_path / "hf", "to be, or.\nthe"
    text += "é" * (tokenizer != "char")
    run("export", source, "--format", "hf", "--out", out)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    their_tokenizer, ours = transformers.AutoTokenizer.from_pretrained(out), infer.load(source, "cpu")
    ids = their_tokenizer(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == ours.preprocessor.tokenizer.encode(text) and their_tokenizer.decode(ids[0]) == text
    for each in (ours, infer.load(out, "cpu")):
        np.testing.assert_allclose(
            each.model(fastnn.tensor(ids.numpy())).numpy(), theirs(ids).logits.detach(), atol=1e-4
        )
    assert "not an empty folder" in run("export", source, "--format", "hf", "--out", out, status=2)


def test_a_published_folder_is_fine_tuned_and_improves(tmp_path):
    save_original("llama", tmp_path / "start")
    (tmp_path / "verse.txt").write_text(VERSE.replace("\n", " "))
    data = {"type": "text", "path": str(tmp_path / "verse.txt")}
    assert "comes with no data" in run("eval", tmp_path / "start", status=2)
    (before,) = rows("eval", tmp_path / "start", "data.type=text", f"data.path={data['path']}")
    train(tmp_path / "run", {"pretrained": str(tmp_path / "start"), "context": 16, "freeze": ["layers.0"]}, data)
    frozen = infer.load(tmp_path / "start", "cpu").model.layers[0].mlp.up_proj.weight.numpy()
    shutil.rmtree(tmp_path / "start")
    assert rows("eval", tmp_path / "run")[0]["loss"] < before["loss"] / 2
    np.testing.assert_array_equal(
        infer.load(tmp_path / "run", "cpu").model.layers[0].mlp.up_proj.weight.numpy(), frozen
    )


def test_a_published_vit_predicts_as_transformers_does(photos, tmp_path):
    torch, original = pytest.importorskip("torch"), save_original("vit", tmp_path)
    path = photos / "data/red/0.png"
    pixels = np.asarray(Image.open(path).resize((8, 8), Image.Resampling.BILINEAR)) / 255
    x = torch.tensor((pixels - [0.4, 0.5, 0.6]) / 0.5, dtype=torch.float32).permute(2, 0, 1)[None]
    probability, index = original(x).logits[0].softmax(0).max(0)
    (found,) = rows("predict", tmp_path, path, "--device", "cpu")
    assert (found["label"], found["probability"]) == (
        ["cat", "dog", "eel"][index],
        pytest.approx(float(probability), abs=1e-4),
    )


def test_models_lists_every_card_and_recipe():
    listed = rows("models")
    assert {row.get("model") or row["recipe"] for row in listed} == {
        *shipped.files("models"),
        *shipped.files("configs"),
    }
    assert all(row["description"] for row in listed)
    assert "11,689,512" in run("models")
