"""What no published model can check: packed rows, stochastic depth and the U-Net."""

import numpy as np
import pytest

import fastnn
from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.step.options import Compute
from tests.zoo.helpers import batch, build, images, text

SMALL = {"depth": 2, "heads": 2, "width": 8}
ENCODERS = {
    "resnet18": {"width": 2},
    "convnet": {"channels": [2, 4]},
    "mobilenet-v2": {"width_multiplier": 0.1},
    "convnext-tiny": {"depths": [1, 1, 1], "widths": [4, 4, 8]},
    "efficientnet-b0": {"width_multiplier": 0.1, "depth_multiplier": 0.1},
}


@pytest.mark.parametrize("keys", [{"name": "gpt"}, {"name": "llama", "kv_heads": 1}, {"name": "llama", "window": 2}])
def test_packed_texts_give_the_logits_that_each_gives_alone(keys):
    model, ids = build(text(), context=8, **SMALL, **keys), batch(text(), 2)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    positions = fastnn.tensor([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 1]])
    documents = fastnn.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1, 1]])
    packed = model(ids, positions=positions, documents=documents).numpy()
    for row, part in [(0, slice(3)), (0, slice(3, 8)), (1, slice(6)), (1, slice(6, 8))]:
        np.testing.assert_allclose(packed[row, part], model(ids[row : row + 1, part]).numpy()[0], atol=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "resnet", "depths": [2, 1], "width": 4},
        {"name": "vit", "patch": 4, **SMALL, "depth": 3},
        {"name": "convnext", "depths": [2, 1], "widths": [4, 4], "layer_scale": 1.0},
        {"name": "efficientnet", "stages": [[1, 3, 1, 32, 3]], "width_multiplier": 0.1, "dropout": 0.0},
    ],
    ids=lambda keys: keys["name"],
)
def test_stochastic_depth_rises_with_depth_and_drops_single_samples(keys):
    model = build(images(), drop_path=0.5, **keys)
    assert [each.p for each in model.modules() if isinstance(each, nn.StochasticDepth)] == [0, 0.25, 0.5]
    alike = batch(images(), 1).expand(32, -1, -1, -1)
    assert np.ptp(model(alike).numpy(), axis=0).max() > 1e-4
    assert np.ptp(model.eval()(alike).numpy(), axis=0).max() < 1e-6


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_unet_gives_a_logit_for_each_pixel_and_trains_all_that_it_holds(encoder):
    info = DataInfo("segmentation", "image", (1, 37, 20), 3)
    model = build(info, name="unet", width=1, encoder={"name": encoder, **ENCODERS[encoder]})
    logits = model(batch(info, 2))
    assert logits.shape == (2, 3, 37, 20)
    logits.square().mean().backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("vit-tiny", "needs a convolutional encoder"),
        ("gpt", "needs a convolutional encoder"),
        ("unet", "needs a convolutional encoder"),
        ("resnet81", "Did you mean `resnet18`"),
        ({"width": 4}, "name a card"),
        ({"name": "resnet18", "widht": 4}, "width"),
    ],
)
def test_a_unet_refuses_other_encoders(encoder, message):
    with pytest.raises(UserError, match=message):
        build(DataInfo("segmentation", "image", (3, 32, 32), 2), name="unet", encoder=encoder)


_PAIRS = DataInfo("classification", "tokens", (32,), 3, vocabulary=11, pad_id=5, separator_id=2)
_WIDE = {"depth": 1, "heads": 2, "width": 64}
ON_THE_GPU = {
    "convnext": (images(3, 32), {"name": "convnext", "depths": [1, 1], "widths": [16, 40], "layer_scale": 1.0}),
    "efficientnet": (images(3, 32), {"name": "efficientnet", "stages": [[1, 3, 1, 16, 1], [6, 5, 2, 24, 2]]}),
    "tf_efficientnet": (images(3, 30), {"name": "efficientnet", "stages": [[6, 5, 2, 24, 1]], "padding": "same"}),
    "dinov2": (images(3, 56), {"name": "dinov2", "drop_path": 0.3, **_WIDE, "depth": 2}),
    "unet": (
        DataInfo("segmentation", "image", (3, 36, 32), 3),
        {"name": "unet", "encoder": {"name": "resnet", "depths": [1, 1], "width": 16}},
    ),
    "bert": (_PAIRS, {"name": "bert", "context": 32, "attention_dropout": 0.0, **_WIDE}),
    "qwen3": (_PAIRS, {"name": "llama", "context": 32, "qk_norm": True, "window": 8, "kv_heads": 1, **_WIDE}),
}


@pytest.mark.gpu
@pytest.mark.real_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("bf16", 0.15)])
@pytest.mark.parametrize("name", ON_THE_GPU)
def test_gradients_on_the_gpu_are_those_on_the_cpu(name, precision, tolerance):
    info, keys = ON_THE_GPU[name]

    def gradients(device, compute, rounded_to=np.float32):
        fastnn.manual_seed(0)
        model = build(info, **keys)
        state = {name: each.numpy().astype(rounded_to).astype(np.float32) for name, each in model.state_dict().items()}
        model.load_state_dict(state)
        model.to(device)
        with compute.active():
            logits = model(batch(info, 8, device))
            directions = np.random.default_rng(1).normal(size=logits.shape).astype(np.float32)
            (logits.float() * fastnn.tensor(directions, device=device)).sum().backward()
        return np.concatenate([parameter.grad.numpy().ravel() for parameter in model.parameters()])

    found, expected = gradients("cuda", Compute(precision)), gradients("cpu", Compute())
    # Rounding flips ReLUs. In the U-Net, rounding only the weights already moves the gradient by about a fifth.
    unavoidable = gradients("cpu", Compute(), fastnn.bfloat16) - expected if precision == "bf16" else 0
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected) + np.linalg.norm(unavoidable)
