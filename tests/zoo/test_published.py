import json
import logging

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fastnn
from fastnn import infer
from fastnn.config import to_mapping, validate
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings, build_model, model_needs, resolve_model
from fastnn.zoo.published.weights import weights_folder
from tests.zoo.helpers import batch, build, images, text
from tests.zoo.originals import END, KINDS, save_original, timm_resnet

torch = pytest.importorskip("torch")
TEXT, IMAGES = text(24, END + 1), images(3, 8, 3)


def assert_same_logits(model, original, x, atol=1e-4):
    with fastnn.no_grad(), torch.no_grad():
        expected = original(torch.from_numpy(x.numpy()))
        np.testing.assert_allclose(model.eval()(x).numpy(), getattr(expected, "logits", expected), atol=atol, rtol=0)


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_the_originals(kind, tmp_path):
    original, info = save_original(kind, tmp_path), IMAGES if kind == "vit" else TEXT
    assert_same_logits(build(info, pretrained=str(tmp_path)), original, batch(info))


def test_shards_in_bfloat16(tmp_path):
    original = save_original("llama", tmp_path / "whole")
    original.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="10kB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    widened = type(original).from_pretrained(tmp_path / "shards", dtype=torch.float32)
    assert_same_logits(build(TEXT, pretrained=str(tmp_path / "shards")), widened, batch(TEXT))


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_are_timms(name):
    model = build(images(3, 32), name=name, width=4)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            fastnn.nn.init.uniform_(tensor, *((0.5, 1) if name.endswith(("var", "weight")) else (-0.2, 0.2)))
    weights = {name: torch.from_numpy(tensor.numpy()) for name, tensor in model.state_dict().items()}
    assert_same_logits(model, lambda x: timm_resnet(weights, x), batch(images(3, 32)))


def test_a_timm_folder_gives_its_preprocessing_and_its_head_is_replaced(tmp_path, caplog):
    caplog.set_level(logging.INFO, "fastnn")
    original = build(images(3, 8, 5), name="resnet18", width=4)
    weights = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in original.state_dict().items()}
    save_file(weights | {"extra.weight": np.ones(1)}, tmp_path / "model.safetensors")
    image = {"input_size": [3, 8, 8], "crop_pct": 0.9, "interpolation": "bicubic", "mean": [0.1] * 3, "std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": image}))
    needs = model_needs(ModelSettings(pretrained=str(tmp_path)))
    assert (needs.image["size"], needs.image["crop_fraction"], needs.image["std"]) == (8, 0.9, [0.2] * 3)

    model = build(images(1, 8, 2), name="resnet18", pretrained=str(tmp_path), width=4)
    assert "has a head of 5 classes: `fc` is replaced by a new one of 2" in caplog.text
    assert "not used: extra.weight" in caplog.text
    np.testing.assert_array_equal(model.layer4[1].conv2.weight.numpy(), weights["layer4.1.conv2.weight"])
    grey = batch(images())
    np.testing.assert_allclose(model.conv1(grey).numpy(), original.conv1(grey.expand(-1, 3, -1, -1)).numpy(), atol=1e-5)


def test_a_resolved_block_needs_no_published_files(tmp_path, caplog):
    save_original("gpt2", tmp_path / "gpt")
    resolved = resolve_model(ModelSettings(name="gpt2", pretrained=str(tmp_path / "gpt"), context=8), TEXT)
    assert "Its own sizes are used: depth 2, heads 2, width 16." in caplog.text
    (tmp_path / "gpt").rename(tmp_path / "gone")
    model = build_model(validate(ModelSettings, to_mapping(resolved)), text(8, END + 1), load_pretrained=False)
    assert model.wpe.weight.shape == (24, 16)


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "`model_type: bert`"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClassification"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"n_layer": 3}, "has no weights for h.2.ln_1.weight"),
        ("gpt2", {"n_positions": 32}, r"wpe.weight has shape \(24, 16\)"),
        ("gpt2", {"model_type": None, "architecture": "resnet50d"}, "resnet50d"),
        ("gpt2-untied", {"tie_word_embeddings": True}, "this model ties them"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(kind, values, message, tmp_path):
    save_original(kind, tmp_path)
    edit_config(tmp_path, **values)
    with pytest.raises(UserError, match=message):
        build(TEXT, pretrained=str(tmp_path))


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    save_original("gpt2", tmp_path)
    with pytest.raises(UserError, match="is a gpt, and llama is not"):
        build(TEXT, name="llama", pretrained=str(tmp_path))
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"cannot read .*model\.safetensors"):
        build(TEXT, pretrained=str(tmp_path))
    path.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        build(TEXT, pretrained=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_language_models(name):
    transformers = pytest.importorskip("transformers")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(name), "The capital of France, a city où l'on"
    trained, ids = infer.load(f"hf:{name}", "cpu"), tokenizer(prompt, return_tensors="pt").input_ids
    assert_same_logits(trained.model, original, fastnn.tensor(ids.numpy()), atol=1e-3)
    expected = tokenizer.decode(original.generate(ids, max_new_tokens=24, do_sample=False)[0], skip_special_tokens=True)
    assert prompt + "".join(infer.generate(trained, prompt, 24, temperature=0)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "google/vit-base-patch16-224"])
def test_real_image_models(name):
    trained = infer.load(f"hf:{name}", "cpu")
    if name.startswith("timm"):
        stored = load_file(weights_folder(f"hf:{name}") / "model.safetensors")
        weights = {key: torch.from_numpy(values) for key, values in stored.items()}

        def original(x):
            return timm_resnet(weights, x)
    else:
        original = pytest.importorskip("transformers").ViTForImageClassification.from_pretrained(name)
    assert_same_logits(trained.model, original, batch(trained.info, 1), atol=1e-3)
