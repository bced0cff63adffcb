"""Each published family against its own library's class."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import fastnn
from fastnn import infer
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings
from fastnn.zoo.build import architecture_of
from fastnn.zoo.published import open_published
from fastnn.zoo.published.export import their_names, to_transformers
from tests.zoo.helpers import batch, build, images, text
from tests.zoo.originals import END, KINDS, LANGUAGE_MODELS, TEXT_CLASSIFIERS, import_timm, save_original, save_timm

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


def assert_same_logits(model, original, x, atol=1e-4, **inputs):
    with fastnn.no_grad(), torch.no_grad():
        expected = original(torch.from_numpy(x.numpy()), **inputs)
        expected = getattr(expected, "logits", expected).numpy()
        assert np.ptp(expected, axis=0).max() > 10 * atol, "the logits hardly depend on the input"
        np.testing.assert_allclose(model.eval()(x).numpy(), expected, atol=atol, rtol=0)


def sample(kind, folder):
    """What the data is like, some of it, and what else transformers needs to be told of it."""
    info = open_published(str(folder)).info
    if kind in LANGUAGE_MODELS:
        return info, batch(info), {}
    if kind not in TEXT_CLASSIFIERS:
        info = info if "vit" in kind or "dino" in kind else images(3, 40, 3)
        return info, batch(info), {}
    ids = np.random.default_rng(0).integers(3, END, (3, 24))
    ids[0, 9:], ids[1, 20:], ids[:, 8], ids[2, 4] = info.pad_id, info.pad_id, 2, 2
    inputs = {"attention_mask": torch.from_numpy(ids != info.pad_id)}
    if kind == "bert":
        inputs["token_type_ids"] = (torch.arange(24) > torch.tensor([[8], [8], [4]])).long()
    return replace(info, separator_id=2), fastnn.tensor(ids), inputs


def exported(folder, model, info, **keys):
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    config, weights = to_transformers(architecture_of(ModelSettings(**keys))[1], weights, info)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.asarray(each, order="C") for name, each in weights.items()}, folder / "model.safetensors")
    loaded, report = getattr(transformers, config["architectures"][0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return loaded


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_transformers_comes_in_and_goes_out(kind, tmp_path, caplog):
    original = save_original(kind, tmp_path)
    info, x, inputs = sample(kind, tmp_path)
    model = build(info, pretrained=str(tmp_path))
    assert "not used" not in caplog.text
    assert_same_logits(model, original, x, **inputs)
    again = exported(tmp_path / "out", model, info, pretrained=str(tmp_path))
    assert type(again) is type(original)
    assert_same_logits(model, again, x, **inputs)


_TINY_VIT = {"embed_dim": 12, "depth": 2, "num_heads": 3, "img_size": 32}
_TINY_DINO = {**_TINY_VIT, "img_size": 28}
TIMM = {
    "resnet18": {"layers": [1, 1, 1, 1]},
    "resnet50": {"layers": [2, 1, 1, 1]},
    "convnext_atto": {"depths": [1, 2, 1, 1], "dims": [4, 8, 8, 12]},
    "convnext_tiny": {"depths": [1, 1, 1, 1], "dims": [4, 8, 8, 12]},
    "efficientnet_b0": {},
    "tf_efficientnet_b2": {},
    "vit_tiny_patch16_224": _TINY_VIT,
    "vit_small_patch8_224": {**_TINY_VIT, "global_pool": "avg", "mlp_ratio": 2},
    "vit_base_patch16_clip_224": _TINY_VIT,
    "deit3_small_patch16_224": _TINY_VIT,
    "vit_small_patch14_dinov2": _TINY_DINO,
    "vit_giant_patch14_reg4_dinov2": _TINY_DINO,
}


@pytest.mark.parametrize("name", TIMM)
def test_a_model_of_timm_comes_in(name, tmp_path, caplog):
    original = save_timm(name, tmp_path, **TIMM[name])
    assert open_published(str(tmp_path)).class_names == ["cat", "dog", "eel"]
    info = images(3, TIMM[name].get("img_size", 36), 3)
    model = build(info, pretrained=str(tmp_path))
    assert "not used" not in caplog.text
    assert_same_logits(model, original, batch(info))


@pytest.mark.parametrize("size", [(4, 4), (12, 20)])
@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_transformers_positions_are_interpolated(kind, size, tmp_path):
    original, info = save_original(kind, tmp_path), DataInfo("classification", "image", (3, *size), 3)
    asked = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    assert_same_logits(build(info, pretrained=str(tmp_path)), original, batch(info), **asked)


@pytest.mark.parametrize("size", [(16, 24), (48, 40)])
def test_timms_positions_are_interpolated(size, tmp_path):
    original = save_timm("vit_small_patch8_224", tmp_path, **_TINY_VIT)
    original.set_input_size(size)
    info = DataInfo("classification", "image", (3, *size), 3)
    assert_same_logits(build(info, pretrained=str(tmp_path)), original, batch(info))


def test_a_window_of_null_is_no_window(tmp_path):
    save_original("mistral", tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sliding_window": None}))
    assert open_published(str(tmp_path)).values["window"] is None


def test_missing_biases_are_exported_as_zeros(tmp_path):
    keys = {"name": "gpt", "depth": 1, "heads": 2, "width": 8, "context": 8, "bias": False}
    model = build(text(), **keys)
    assert_same_logits(model, exported(tmp_path / "out", model, text(), **keys), batch(text()))


@pytest.mark.parametrize(
    ("info", "keys", "message"),
    [
        (text(), {"name": "llama", "qk_norm": True, "qkv_bias": True}, "no model with `qk"),
        (images(3, 32), {"name": "resnet18", "stem": "small"}, "no model with `stem: small`"),
        (DataInfo("classification", "image", (3, 14, 28), 2), {"name": "dinov2"}, "only a square"),
        (images(), {"name": "mlp"}, "no model of this architecture"),
    ],
)
def test_what_transformers_cannot_hold_is_not_exported(info, keys, message):
    with pytest.raises(UserError, match=message):
        to_transformers(architecture_of(ModelSettings(**keys))[1], {}, info)


def test_their_names():
    info = DataInfo("classification", "tokens", (8,), 2, 11, 0)
    settings = architecture_of(ModelSettings(name="distilbert"))[1]
    assert their_names(settings, info, "layers.3.query") == ("distilbert.transformer.layer.3.attention.q_lin",)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_language_models(name):
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), "The capital of France, a city où l'on"
    trained, ids = infer.load(f"hf:{name}", "cpu"), tokenizer(prompt, return_tensors="pt").input_ids
    assert_same_logits(trained.model, original, fastnn.tensor(np.vstack([ids, ids.flip(1)])), atol=1e-3)
    expected = tokenizer.decode(original.generate(ids, max_new_tokens=24, do_sample=False)[0], skip_special_tokens=True)
    assert prompt + "".join(infer.generate(trained, prompt, 24, temperature=0)) == expected


def with_our_head(original, model, published):
    """For a model that is published with no head: the original gets our fresh one."""
    settings = architecture_of(ModelSettings(pretrained=published.source))[1]
    for name, tensor in model.state_dict().items():
        (theirs, *_) = published.family.their_names(settings, name)
        if name.startswith(published.head):
            original.state_dict()[theirs].copy_(torch.from_numpy(fastnn.nn.init.normal_(tensor, std=0.1).numpy()))
    return original


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "FacebookAI/roberta-base",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_real_text_encoders(name):
    published, tokenizer = open_published(f"hf:{name}"), transformers.AutoTokenizer.from_pretrained(name)
    model = build(replace(published.info, separator_id=tokenizer.sep_token_id), pretrained=published.source)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    if "Classification" not in published.config.get("architectures")[0]:
        with_our_head(original, model, published)
    pairs = tokenizer(["Who wrote it?", "A fine film"], ["Nobody knows who wrote it.", "Yes"], padding=True)
    inputs = {key: torch.tensor(values) for key, values in pairs.items() if key != "input_ids"}
    assert_same_logits(model, original, fastnn.tensor(pairs["input_ids"]), atol=1e-3, **inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "microsoft/resnet-50",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
    ],
)
def test_real_image_models(name):
    published = open_published(f"hf:{name}")
    model = build(published.info, pretrained=published.source)
    if name.startswith("timm"):
        original = import_timm().create_model(f"hf-hub:{name}", pretrained=True).eval()
    else:
        original = transformers.AutoModelForImageClassification.from_pretrained(name)
    if "dinov2" in name:
        with_our_head(original, model, published)
    assert_same_logits(model, original, batch(published.info, 2), atol=1e-3)
