"""Every layer that YAML can name, built as a `layers` list builds it; and the user's own layers and ops."""

import numpy as np
import pytest

import fastnn
from fastnn import nn
from fastnn.config.arguments import typed_arguments
from fastnn.core.op import OPS
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.nn.registry import INFERRED, LAYERS, inferred_arguments
from fastnn.step.compile import Compiled
from tests.ops.reference import assert_like_torch
from tests.zoo.helpers import build as build_model

FILTERS, BLOCK = {"out_channels": 2, "kernel_size": 3}, {"nhead": 2, "dim_feedforward": 8}
ARGUMENTS = {
    "linear": {"out_features": 3},
    "swiglu": {"hidden_features": 5},
    "conv1d": {**FILTERS, "padding": "causal"},
    "conv2d": {**FILTERS, "padding": "same"},
    "conv_transpose1d": FILTERS,
    "conv_transpose2d": {**FILTERS, "stride": [2, 1]},
    "patch_embedding": {"embed_dim": 5, "patch_size": 2},
    "group_norm": {"num_groups": 2},
    "lstm": {"hidden_size": 3, "bidirectional": True},
    "rnn": {"hidden_size": 3, "nonlinearity": "relu"},
    "gru": {"hidden_size": 3, "num_layers": 2, "dropout": 0.1},
    "multihead_attention": {"num_heads": 2, "num_kv_heads": 1, "rotary": True, "causal": True},
    "cross_attention": {"num_heads": 2, "queries": 3},
    "transformer_encoder_layer": {**BLOCK, "activation": "gelu"},
    "transformer_decoder_layer": BLOCK,
    "transformer": {**BLOCK, "num_encoder_layers": 1, "num_decoder_layers": 1},
    "embedding": {"num_embeddings": 5, "embedding_dim": 3},
    "unflatten": {"dim": 1, "unflattened_size": [2, 2]},
    "unfold": {"kernel_size": 2},
    "fold": {"output_size": [3, 5], "kernel_size": 2},
    "permute": {"dims": [0, 2, 1]},
    "upsample": {"scale_factor": 2, "mode": "bilinear"},
    "stochastic_depth": {"p": 0.1},
    **{name: {"dim": -1} for name in ("softmax", "log_softmax")},
    **{f"{kind}_pool{n}d": {"kernel_size": 2} for kind in ("max", "avg") for n in (1, 2)},
    **{f"adaptive_{kind}_pool{n}d": {"output_size": 1} for kind in ("max", "avg") for n in (1, 2)},
    "pixel_shuffle": {"upscale_factor": 2},
    "pixel_unshuffle": {"downscale_factor": 2},
}


def build(name, shape, **arguments):
    return LAYERS[name](**typed_arguments(LAYERS[name], name, inferred_arguments(name, shape) | arguments, ()))


@pytest.mark.parametrize("name", LAYERS)
def test_it_builds_records_and_trains_every_parameter(name):
    on_images = name.endswith(("2d", "shuffle")) or name in ("patch_embedding", "unfold", "upsample")
    x = fastnn.randn(3, 4, 6, 8) if on_images else fastnn.randn(3, 4, 8)
    x = fastnn.randint(5, (3, 4)) if name == "embedding" else x.requires_grad_()
    layer = build(name, x.shape, **ARGUMENTS.get(name, {})).eval()
    compiled = Compiled(layer)
    (y,) = compiled(x)
    assert compiled.recordable and len(y) == 3 and fastnn.allclose(y, layer(x), atol=1e-5)
    assert fastnn.allclose(y[1:], layer(x[1:]), atol=1e-5), "samples must not mix"
    y.square().sum().backward()
    assert all(each.grad is not None and each.grad.isfinite().all() for each in layer.parameters())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("multihead_attention", ARGUMENTS["multihead_attention"]),
        ("transformer_encoder_layer", {**BLOCK, "causal": True}),
        ("lstm", {"hidden_size": 3}),
    ],
)
def test_causal_layers_do_not_see_the_future(name, arguments):
    x = fastnn.randn(2, 6, 8)
    layer = build(name, x.shape, **arguments).eval()
    assert fastnn.allclose(layer(x)[:, :4], layer(x[:, :4]), atol=1e-5)


def test_a_users_own_layer(monkeypatch):
    for table in (LAYERS, INFERRED):
        monkeypatch.setitem(table, "scale", type("Gone", (), {}))  # so that it goes again

    @fastnn.register_layer("scale", infer={"width": -1})
    class Scale(nn.Module):
        def __init__(self, width: int, start: float = 1.0):
            self.gain = nn.Parameter(fastnn.full((width,), start))

    assert build("scale", (2, 3), start=0.5).gain.tolist() == [0.5] * 3
    with pytest.raises(ValueError, match="own layers"):
        fastnn.register_layer("relu")(Scale)


def test_a_users_own_op(device):
    value = (lambda x, a: x + np.sin(a * x) ** 2 / a, "x + sin(a * x) * sin(a * x) / a")
    slope = (lambda g, x, a: g * (1 + np.sin(2 * a * x)), "g * (1 + sin(2 * a * x))")
    snake = fastnn.register_op("snake", value, slope, None)
    try:
        options = {"device": device, "dtypes": [np.float32], "theirs": lambda F, x: x + (2 * x).sin() ** 2 / 2}
        assert_like_torch(lambda F, x: snake(x, 2.0), (3, 8), **options)
        with pytest.raises(ValueError, match="for each of x, a"):
            fastnn.register_op("snake", value, slope)
        with pytest.raises(ValueError, match="own ops"):
            fastnn.register_op("relu", value, slope, None)
    finally:
        del OPS["snake"]


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ({"max_pool2d": {"kernel_size": 2}}, "needs more dimensions"),
        ({"max_pool1d": {"kernel_size": 2, "return_indices": True}}, "one tensor"),
    ],
)
def test_a_list_neither_takes_its_batch_for_channels_nor_passes_indices_on(layer, words):
    with pytest.raises(UserError, match=words):
        build_model(DataInfo("classification", "features", (4, 6), 3), layers=[layer, "flatten", "linear"])
