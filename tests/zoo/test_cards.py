import numpy as np
import pytest

from fastnn import shipped
from fastnn.config import to_mapping, validate
from fastnn.core.modes import using
from fastnn.errors import UserError
from fastnn.zoo import ModelSettings, build_model, describe_layers, model_needs, resolve_model
from fastnn.zoo.cards import read_card
from tests.zoo.helpers import batch, build, count, images, text

# Where timm or transformers has the model, the count is theirs.
PARAMETERS = {
    "mlp": 269_322,
    "convnet": 421_738,
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "vit-tiny": 5_717_416,
    "vit-small": 22_050_664,
    "vit-base": 86_567_656,
    "mobilenet-v2": 3_504_872,
    "text-classifier": 826_370,
    "lstm": 1_086_017,
    "llama": 10_646_784,
    "gpt": 10_770_816,
    "gpt2": 124_439_808,
    "gpt2-medium": 354_823_168,
    "gpt2-large": 774_030_080,
    "gpt2-xl": 1_557_611_200,
    "convnext-atto": 3_695_520,
    "convnext-tiny": 28_589_128,
    "convnext-small": 50_223_688,
    "convnext-base": 88_591_464,
    "efficientnet-b0": 5_288_548,
    "efficientnet-b3": 12_233_232,
    "dinov2-small": 22_397_800,
    "dinov2-base": 87_261_928,
    "bert-base": 109_483_778,
    "distilbert": 66_955_010,
    "roberta-base": 124_647_170,
    "qwen2-0.5b": 494_032_768,
    "qwen3-0.6b": 596_049_920,
    "mistral-7b": 7_241_732_096,
    "unet": 14_331_189,
}


@pytest.mark.parametrize("name", sorted(shipped.files("models")))
def test_each_card_has_its_originals_parameters(name):
    info = read_card(name).typical_data()
    with using(shapes_only=True):
        model = build(info, name=name)
    assert sum(row.parameters for row in describe_layers(model, info)) == count(model) == PARAMETERS[name]


def test_a_resolved_block_needs_no_card(monkeypatch):
    resolved = resolve_model(ModelSettings(name="resnet34", width=4, stem="small", freeze=["conv1"]), images())
    stored = validate(ModelSettings, to_mapping(resolved))
    assert (stored.name, stored.options["depths"]) == ("resnet", [3, 4, 6, 3])
    expected = count(build(images(), name="resnet34", width=4, stem="small"))
    monkeypatch.setattr("fastnn.zoo.build.read_card", None)
    monkeypatch.setattr("fastnn.zoo.settings.read_card", None)
    assert resolve_model(stored, images()) == resolved
    assert count(build_model(stored, images())) == expected


@pytest.mark.parametrize("keys", [{}, {"depth": 1, "width": 2, "context": 3, "dropout": 0}])
def test_an_unknown_key_is_named_before_any_data_is_read(keys):
    with pytest.raises(UserError, match="heads"):
        validate(ModelSettings, {"name": "lstm", "heads": 2, **keys})


def test_gpt_is_tied_causal_and_starts_near_a_uniform_guess():
    model = build(text(), name="gpt", depth=2, heads=2, width=64, context=8, bias=False)
    assert model.lm_head.weight is model.wte.weight
    assert not [name for name, _ in model.named_parameters() if name.endswith("bias")]
    assert model.h[0].mlp.c_fc.weight.numpy().std() == pytest.approx(0.02, rel=0.05)
    assert model.h[0].mlp.c_proj.weight.numpy().std() == pytest.approx(0.01, rel=0.05)
    ids = batch(text())
    np.testing.assert_allclose(model(ids).numpy()[:, :5], model(ids[:, :5]).numpy(), atol=1e-6)
    assert model_needs(ModelSettings(name="gpt2")).context == 1024


def test_freeze_takes_layers_parameters_and_patterns():
    model = build(images(), name="resnet18", width=4, freeze=["conv1", "layer1.*", "fc.bias"])
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    assert frozen == {"conv1.weight", "fc.bias", *(f"layer1.{name}" for name, _ in model.layer1.named_parameters())}


def test_describe_gives_shapes_in_order_and_leaves_the_model_alone():
    model = build(images(), name="resnet18", width=4, stem="small")
    rows = describe_layers(model, images())
    assert rows[0] == ("conv1 (Conv2d)", (4, 8, 8), 36)
    assert rows[-1] == ("fc (Linear)", (10,), 330)
    assert model.training and model.bn1.training and "forward" not in vars(model.conv1)


@pytest.mark.parametrize(
    ("info", "model", "message"),
    [
        (images(), {"name": "resnet81"}, "Did you mean `resnet18`"),
        (images(), {"name": "resnet18", "widht": 3}, "width"),
        (images(), {"name": "gpt"}, "gpt is for language modelling on text"),
        (images(), {"name": "vit-tiny"}, "patches of 16 do not tile a 8×8"),
        (images(), {"name": "convnet", "channels": [1, 1, 1, 1]}, "to nothing"),
        (images(), {"name": "mlp", "freeze": ["conv1"]}, "conv1. matches no parameter"),
        (images(), {"name": "mlp", "freeze": ["*"]}, "every parameter is frozen"),
        (images(), {}, "a model needs `name`"),
        (images(), {"name": "mlp", "layers": ["relu"]}, "name and layers"),
        (text(), {"name": "gpt", "heads": 5}, r"width \(384\) must be a multiple of heads \(5\)"),
        (text(), {"name": "gpt", "vocabulary": 5}, "knows 5 tokens and the data has 11"),
    ],
)
def test_a_model_that_cannot_be_is_refused(info, model, message):
    with pytest.raises(UserError, match=message):
        build(info, **model)
