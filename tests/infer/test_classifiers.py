"""Published classifiers give transformers' answers: as they are, and fine-tuned and exported."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import fastnn
from fastnn import infer
from fastnn.cli import cli
from fastnn.errors import UserError
from tests.zoo.originals import END, save_original

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "box", "cafe", "##s", "no", "more", "well"]
TEXTS = ["The Cafés", "no boxs well", "the box" + " no more" * 20]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_word_pieces(kind):
    save_original(kind, Path(kind))
    Path(kind, "tokenizer.json").unlink()
    Path(kind, "vocab.txt").write_text("\n".join(PIECES + [f"w{each}" for each in range(len(PIECES), END + 1)]))
    Path(kind, "tokenizer_config.json").write_text(json.dumps({"model_max_length": 24, "do_lower_case": True}))
    return kind


def fine_tuned_and_exported(model, data):
    train = {"steps": 2, "batch_size": 2, "report": False}
    fastnn.train({"model": {"pretrained": model}, "data": data, "train": train, "device": "cpu"}, out="run")
    infer.export_hf(infer.load("run", "cpu"), "out")


def assert_same_answers(source, inputs, model, logits, tolerance=1e-4):
    probabilities, best = logits.detach().softmax(1).max(1)
    answers = list(infer.predict(infer.load(source, "cpu"), inputs))
    assert [each["label"] for each in answers] == [model.config.id2label[each] for each in best.tolist()]
    assert [each["probability"] for each in answers] == pytest.approx(probabilities.tolist(), abs=tolerance)


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_text_classifier(kind):
    Path("posts.csv").write_text("text,label\n" + "the box,eel\nno more,dog\nwell,cat\n" * 4)
    fine_tuned_and_exported(
        with_word_pieces(kind), {"type": "csv", "path": "posts.csv", "text": "text", "target": "label"}
    )
    for source, folder in [(kind, kind), ("run", "out"), ("out", "out")]:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, truncation=True, padding=True)
        logits = model(*(torch.tensor(tokens[key]) for key in ("input_ids", "attention_mask"))).logits
        assert_same_answers(source, TEXTS, model, logits)
    table = ["data.type=csv", "data.path=posts.csv", "data.text=text", "data.target=label", "data.val_fraction=1"]
    ours, exported = (CliRunner().invoke(cli, ["eval", each, *table, "--json"]).stdout for each in ("run", "out"))
    assert json.loads(exported)["loss"] == pytest.approx(json.loads(ours)["loss"], abs=1e-5)


def test_a_scorer_of_pairs():
    firsts, seconds = ["the box", "well", "no more boxs"] * 4, ["no", "the cafe", "well well"] * 4
    rows = "".join(
        f"{first},{second},{1.5 * n}\n" for n, (first, second) in enumerate(zip(firsts, seconds, strict=True))
    )
    Path("pairs.csv").write_text("a,b,score\n" + rows)
    data = {"type": "csv", "path": "pairs.csv", "text": ["a", "b"], "target": "score"}
    fine_tuned_and_exported(with_word_pieces("bert"), data)
    tokens = transformers.AutoTokenizer.from_pretrained("out")(firsts, seconds, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained("out")(**tokens).logits[:, 0].tolist()
    for source, keys in [("run", None), ("out", {"text": "[a,b]"})]:
        values = [each["value"] for each in infer.predict(infer.load(source, "cpu"), ["pairs.csv"], data=keys)]
        assert values == pytest.approx(expected, abs=1e-3)
    with pytest.raises(UserError, match="text"):
        list(infer.predict(infer.load("out", "cpu"), ["pairs.csv"]))
    table = ["data.type=csv", "data.path=pairs.csv", "data.text=[a,b]", "data.target=score", "data.val_fraction=1"]
    scored = json.loads(CliRunner().invoke(cli, ["eval", "out", *table, "--json"]).stdout)
    assert scored["mae"] == pytest.approx(np.abs(np.array(expected) - 1.5 * np.arange(12)).mean(), abs=1e-3)


@pytest.mark.parametrize(("kind", "size"), [("dinov2", 16), ("resnet", 28)])
def test_an_image_classifier(kind, size):
    save_original(kind, Path(kind))
    generator, photos = np.random.default_rng(0), [f"photos/{'ab'[number % 2]}/{number}.png" for number in range(6)]
    for photo in map(Path, photos):
        photo.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (3, 3, 3), np.uint8)).resize((44, 30)).save(photo)
    fine_tuned_and_exported(kind, {"type": "image_folder", "path": "photos", "size": size, "val_fraction": 0.4})
    model = transformers.AutoModelForImageClassification.from_pretrained("out")
    pixels = transformers.BitImageProcessorPil.from_pretrained("out")(
        list(map(Image.open, photos)), return_tensors="pt"
    )
    for source in ("run", "out"):
        assert_same_answers(source, photos, model, model(**pixels).logits, tolerance=2e-3)
    larger = {"type": "image_folder", "path": "photos", "size": size + 8, "val_fraction": 0.4}
    train = {"steps": 1, "batch_size": 2, "report": False}
    fastnn.train({"model": {"pretrained": "run"}, "data": larger, "train": train, "device": "cpu"}, out="larger")
    assert infer.load("larger", "cpu").info.input_shape == (3, size + 8, size + 8)


def test_a_backbone_with_no_head_gives_embeddings_and_no_labels():
    backbone = save_original("dinov2", Path("bare")).dinov2
    backbone.save_pretrained("bare")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    photo.save("photo.png")
    refused = CliRunner().invoke(cli, ["predict", "bare", "photo.png"])
    assert refused.exit_code and "it has no head" in refused.output
    result = CliRunner().invoke(cli, ["predict", "bare", "photo.png", "--json", "--embeddings", "out.npy"])
    assert json.loads(result.stdout) == {"input": "photo.png"}
    states = backbone(**transformers.BitImageProcessorPil.from_pretrained("bare")(photo, return_tensors="pt"))[0]
    np.testing.assert_allclose(np.load("out.npy"), torch.cat([states[:, 0], states[:, 1:].mean(1)], 1), atol=1e-4)


@pytest.mark.parametrize(("kind", "first_token"), [("distilbert", False), ("bert", True)])
def test_a_text_encoder_with_no_head_pools_as_it_was_published_to(kind, first_token):
    encoder = transformers.AutoModel.from_pretrained(with_word_pieces(kind))
    encoder.save_pretrained(kind)
    if first_token:
        modules = [{"type": f"sentence_transformers.models.{each}"} for each in ("Transformer", "Pooling", "Normalize")]
        Path(kind, "modules.json").write_text(json.dumps(modules))
        Path(kind, "sentence_bert_config.json").write_text('{"max_seq_length": 10}')
        Path(kind, "1_Pooling").mkdir()
        Path(kind, "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_max_tokens": 0}')
    assert "predict --embeddings" in CliRunner().invoke(cli, ["predict", kind, *TEXTS]).output
    assert CliRunner().invoke(cli, ["predict", kind, *TEXTS, "--embeddings", "out.npy"]).exit_code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(kind)
    for text, found in zip(TEXTS, np.load("out.npy"), strict=True):
        ids = tokenizer(text, truncation=True, max_length=10 if first_token else 24, return_tensors="pt").input_ids
        states = encoder(ids)[0][0].detach()
        np.testing.assert_allclose(found, states[0] / states[0].norm() if first_token else states.mean(0), atol=1e-4)
