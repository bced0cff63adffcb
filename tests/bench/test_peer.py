"""The comparison is fair only if both sides do the same work."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastnn.bench.matching import describe_for_peer, describe_model
from fastnn.bench.measure import assemble_source, step_flops
from fastnn.bench.peer import models
from fastnn.bench.peer.follow import paired_losses
from fastnn.bench.workloads import WORKLOADS
from fastnn.config import load
from fastnn.core.modes import using
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig
from fastnn.zoo import build_model, resolve_model

# The published counts of ResNet-50 and GPT-2, and CIFAR's usual ResNet-18.
KNOWN_COUNTS = {"resnet18-32": 11_173_962, "resnet50-224": 25_557_032, "gpt2-124m": 124_439_808}
# No ResNet is narrower than 8: on AVX2, PyTorch 2.13 corrupts memory in a strided 1×1 convolution of 4 channels.
SHRUNK = {
    "cnn-small": ["model.channels=[4, 8]"],
    "resnet18-32": ["model.width=8", "optimizer.lr=1e-3"],
    "resnet50-224": ["model.width=8", "model.depths=[1, 2]"],
    "vit-tiny-32": ["model.width=12", "model.depth=2"],
    "gpt-char": ["model.width=12", "model.depth=2", "model.context=8"],
    "gpt-mini": ["model.width=16", "model.depth=2", "model.context=8", "loss.label_smoothing=0.1"],
    "llama-135m": [
        "model.width=18",
        "model.depth=2",
        "model.mlp_width=16",
        "model.context=8",
        "model.vocabulary=50304",
    ],
    "lstm-512": ["model.width=12", "model.context=8"],
}


def shrunk(name, *overrides):
    return assemble_source(name, True, [*SHRUNK[name], "train.batch_size=4", "model.dropout=0", *overrides])


@pytest.mark.parametrize("name", WORKLOADS)
def test_both_sides_have_the_same_parameters(name):
    config, info = load(WORKLOADS[name].config, RunConfig).settings, WORKLOADS[name].info
    settings = resolve_model(config.model, info)
    with using(shapes_only=True):
        model = build_model(settings, info)
    ours = {name: each.shape for name, each in model.named_parameters()}
    with torch.device("meta"):
        peer = models.build_model(describe_model(settings, model, info.task), asdict(info))
    count = sum(int(np.prod(shape)) for shape in ours.values())
    assert models.parameter_count(peer) == count == KNOWN_COUNTS.get(name, count)
    padded = {name: (50304, shape[1]) for name, shape in ours.items() if shape[0] == 50257}
    assert {name: tuple(each.shape) for name, each in peer.named_parameters()} == ours | padded


@pytest.mark.parametrize("name", SHRUNK)
def test_both_sides_have_the_same_losses_from_the_same_weights(name):
    setup = shrunk(name, "device=cpu", "train.clip_norm=0.5", "optimizer.weight_decay=2")
    ours, theirs = paired_losses(setup, 4)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize("name", ["cnn-small", "resnet18-32", "vit-tiny-32"])
def test_the_flops_are_those_that_pytorch_counts(name):
    setup = shrunk(name, "device=cpu")
    spec = describe_for_peer(setup)
    model = models.build_model(spec["model"], spec["info"])
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.zeros(4, *spec["info"]["input_shape"])).sum().backward()
    assert step_flops(setup.step) == counter.get_total_flops()


def test_the_flops_of_a_gpt_follow_the_usual_formula_in_any_number_of_micro_batches():
    tokens, width, context = 4 * 8, 16, 8
    expected = tokens * (6 * (2 * 12 * width**2 + 65 * width) + 2 * 6 * context * width)
    assert step_flops(shrunk("gpt-mini", "device=cpu", "train.accumulate=3").step) == expected


def test_a_list_of_layers_is_mirrored_or_refused():
    block = "{residual: [{conv2d: {out_channels: 4, kernel_size: 3, padding: 1}}, {batch_norm2d: {affine: false}}]}"
    stem = "{conv2d: {out_channels: 4, kernel_size: 3, stride: 2, bias: false}}, {group_norm: {num_groups: 2}}"
    layers = f"{stem}, {block}, {{leaky_relu: {{negative_slope: 0.3}}}}, {{max_pool2d: {{kernel_size: 2}}}}, flatten"

    def setup(last):
        return assemble_source("digits-cnn", False, ["device=cpu", f"model.layers=[{layers}, {last}, linear]"])

    np.testing.assert_allclose(*paired_losses(setup("layer_norm"), 4), rtol=1e-4)
    with pytest.raises(UserError, match="the layer Mish"):
        describe_for_peer(setup("mish"))


@pytest.mark.parametrize(
    "override",
    [
        "train.accumulate=2",
        "train.ema_decay=0.9",
        "model.freeze=[wte]",
        "optimizer.clip_value=1",
        "optimizer.type=lion",
    ],
)
def test_work_that_the_peer_would_not_do_is_refused(override):
    with pytest.raises(UserError, match=override.split("=")[0]):
        describe_for_peer(shrunk("gpt-mini", "device=cpu", override))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHRUNK)
def test_the_peer_compiles_with_no_graph_break(name):
    spec = describe_for_peer(shrunk(name, "device=cpu", "model.dropout=0.1"))
    model = models.build_model(spec["model"], spec["info"])
    inputs = torch.zeros(2, *spec["info"]["input_shape"], dtype=torch.long if "gpt" in name else torch.float)
    torch.compiler.reset()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(model, backend="aot_eager", fullgraph=True)(inputs).isfinite().all()


def test_a_users_model_compiles_as_the_peer():
    small = ["model.depth=1", "model.dim=16", "model.heads=2", "model.context=8", "device=cpu"]
    spec = describe_for_peer(assemble_source("own-masked", True, small))
    with torch.device("meta"):
        model, ids = models.build_model(spec["model"], spec["info"]), torch.zeros(2, 8, dtype=torch.long)
    assert torch.compile(model, backend="eager", fullgraph=True)(ids).shape == (2, 8, 50304)
