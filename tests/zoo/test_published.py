import json
import logging

import numpy as np
import pytest
from safetensors.numpy import save_file

from fastnn.config import to_mapping, validate
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings, build_model, model_needs, resolve_model
from fastnn.zoo.published import load_weights, open_published
from tests.zoo.helpers import batch, build, images, text
from tests.zoo.originals import END, save_original
from tests.zoo.test_families import assert_same_logits

torch = pytest.importorskip("torch")
TEXT, IMAGES = text(24, END + 1), images(3, 8, 3)


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_shards_in_bfloat16(tmp_path):
    original = save_original("llama", tmp_path / "whole")
    original.bfloat16().save_pretrained(tmp_path / "shards", max_shard_size="10kB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    widened = type(original).from_pretrained(tmp_path / "shards", dtype=torch.float32)
    assert_same_logits(build(TEXT, pretrained=str(tmp_path / "shards")), widened, batch(TEXT))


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
        ("gpt2", {"model_type": "t5"}, "`model_type: t5`"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "quick_gelu"}, "quick_gelu"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"n_layer": 3}, "has no weights for h.2.ln_1.weight"),
        ("gpt2", {"n_positions": 32}, r"wpe.weight has shape \(24, 16\)"),
        ("gpt2", {"model_type": None, "architecture": "resnet50d"}, "resnet50d"),
        ("gpt2-untied", {"tie_word_embeddings": True}, "this model ties them"),
        ("gpt2", {"model_type": "bert", "architectures": None, "id2label": {"first": "a"}}, "wrong form.*'first'"),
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


@pytest.mark.parametrize(
    ("labels", "classes", "rows"),
    [
        (["cat", "dog", "eel"], ["eel", "cat", "dog"], [2, 0, 1]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["0", "1", "2"], [0, 1, 2]),
        (["cat", "dog", "eel"], ["ant", "cat", "dog"], None),
        (["LABEL_0", "LABEL_1", "LABEL_2"], ["cat", "dog", "eel"], None),
    ],
)
def test_a_head_is_kept_only_for_its_own_classes(labels, classes, rows, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fastnn")
    original = save_original("vit", tmp_path).classifier
    edit_config(tmp_path, id2label=dict(enumerate(labels)))
    model = build(IMAGES, pretrained=str(tmp_path))
    fresh = load_weights(model, open_published(str(tmp_path)), classes=classes)
    if rows is None:
        assert fresh == ["head.weight", "head.bias"] and "has a head for other classes" in caplog.text
    else:
        assert fresh == []
        np.testing.assert_array_equal(model.head.weight.numpy(), original.weight.numpy()[rows])
        np.testing.assert_array_equal(model.head.bias.numpy(), original.bias.numpy()[rows])


def test_a_language_model_takes_a_new_head_for_classes(tmp_path, caplog):
    original = save_original("qwen3", tmp_path)
    model = build(DataInfo("classification", "tokens", (8,), 2, END + 1, END), pretrained=str(tmp_path))
    assert "not used" not in caplog.text and model.score.weight.shape == (2, 32)
    np.testing.assert_array_equal(model.norm.weight.numpy(), original.model.norm.weight.numpy())


@pytest.mark.parametrize("kind", ["resnet", "convnext", "efficientnet"])
def test_a_unet_takes_a_published_encoder(kind, tmp_path, caplog):
    save_original(kind, tmp_path / kind)
    info, keys = DataInfo("segmentation", "image", (3, 40, 40), 2), {"name": "unet", "pretrained": str(tmp_path / kind)}
    model, classifier = build(info, width=2, **keys), build(images(3, 40, 3), pretrained=keys["pretrained"])
    assert "not used" not in caplog.text
    x = batch(info)
    np.testing.assert_array_equal(model.eval().encoder.last_map(x).numpy(), classifier.eval().last_map(x).numpy())
    with pytest.raises(UserError, match="and mobilenet-v2 is not"):
        build(info, encoder="mobilenet-v2", **keys)
    stored = to_mapping(resolve_model(ModelSettings(width=2, **keys), info))
    (tmp_path / kind).rename(tmp_path / "gone")
    build_model(validate(ModelSettings, stored), info, load_pretrained=False).load_state_dict(model.state_dict())
