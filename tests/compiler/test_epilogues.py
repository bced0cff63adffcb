"""GEMMs that run a fused loop as their epilogue."""

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.compiler.epilogues import GemmStep
from fastnn.core.cpu import CpuBackend
from fastnn.cuda import tensor_map
from fastnn.cuda.ops import gemm_epilogue
from fastnn.step.compile import Compiled
from tests.compiler.programs import assert_close, schedules_of

ACTIVATIONS = {
    "gelu": F.gelu,
    "squared_relu": lambda x: F.relu(x).square(),
    "dropout": lambda x: F.dropout(x.tanh(), 0.3),
}


def run_mlp(device, dtype, activation="gelu", rows=250, width=72, hidden=248, compiled=True):
    """The output and the gradients, and the number of GEMMs with an epilogue."""
    fastnn.manual_seed(0)
    up, down = (
        nn.Linear(*sizes).to(device, fastnn.float64 if device == "cpu" else None)
        for sizes in ((width, hidden), (hidden, width))
    )
    values = np.random.default_rng(0).normal(size=(2, rows, width)).astype(fastnn.bfloat16)
    x, seed = fastnn.tensor(values[0], dtype, device, requires_grad=True), fastnn.tensor(values[1], dtype, device)
    block = Compiled(lambda x: x + down(ACTIVATIONS[activation](up(x))), fusion=compiled)
    with fastnn.autocast(dtype=dtype, enabled=device == "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm_epilogue, "_LEAST_FILL", 0)
        (y,) = block(x)
    y.backward(seed)
    results = [each.numpy().astype(float) for each in (y, x.grad, up.weight.grad, up.bias.grad, down.weight.grad)]
    return results, sum(isinstance(step, GemmStep) for each in schedules_of(block) for step in each.steps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_pass_changes_no_result(activation, interpreted, monkeypatch):
    monkeypatch.setattr(CpuBackend, "takes_epilogue", lambda *arguments: True)
    ours, fused = run_mlp("cpu", fastnn.float64, activation)
    assert fused >= 3
    assert_close(ours, run_mlp("cpu", fastnn.float64, activation, compiled=False)[0], 1e-12)


FULL = pytest.param((9000, 328, 1288), marks=pytest.mark.real_gpu)  # several tiles for each warpgroup


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(250, 72, 248), (640, 136, 136), FULL], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_kernel(activation, sizes):
    ours, _ = run_mlp("cuda", fastnn.float16, activation, *sizes)
    assert_close(ours, run_mlp("cpu", fastnn.float64, activation, *sizes, compiled=False)[0], 3e-3)
    again, _ = run_mlp("cuda", fastnn.float16, activation, *sizes)
    assert [each.tobytes() for each in ours] == [each.tobytes() for each in again]


# The images' shape, and the arguments of a convolution between two others that keep the size.
CONVOLUTIONS = {
    "oblong": ((3, 72, 9, 7), {"kernel_size": (3, 2), "padding": (2, 0), "dilation": (2, 1)}),
    "strided": ((2, 72, 11, 14), {"kernel_size": (2, 3), "padding": (0, 1), "stride": (1, 2)}),
}


def run_convolutions(device, dtype, name, repeats=1, compiled=True):
    """The same, with a bias, BatchNorm's sums and a residual sum to fuse, forward and backward."""
    fastnn.manual_seed(0)
    (count, channels, *size), options = CONVOLUTIONS[name]
    layers = nn.Sequential(
        nn.Conv2d(channels, 136, **options),
        nn.Tanh(),
        nn.Conv2d(136, channels, (1, 3), padding=(0, 1), bias=False),
        nn.BatchNorm2d(channels),
    ).to(device, fastnn.float64 if device == "cpu" else None)
    values = np.random.default_rng(0).normal(size=(count * repeats, channels, *size)).astype(fastnn.bfloat16)
    x = fastnn.tensor(values, dtype, device, requires_grad=True)
    block = Compiled(lambda x: layers(x.sin()).sin(), fusion=compiled)
    with fastnn.autocast(dtype=dtype, enabled=device == "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm_epilogue, "_LEAST_FILL", 0)
        patch.setattr(tensor_map, "_LEAST_IM2COL_BYTES", 0 if repeats == 1 else tensor_map._LEAST_IM2COL_BYTES)
        (y,) = block(x)
        y.backward(fastnn.ones_like(y))
    results = [each.numpy().astype(float) for each in (y, x.grad, *(each.grad for each in layers.parameters()))]
    steps = [step for each in schedules_of(block) for step in each.steps if isinstance(step, GemmStep)]
    return results, {step.call.function.name for step in steps}


@pytest.mark.gpu
@pytest.mark.parametrize("repeats", [1, pytest.param(301, marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_kernel_as_an_implicit_gemm(name, repeats, request):
    if repeats == 1 and not request.config.getoption("--emulate"):
        repeats = 13  # a real driver needs larger images
    ours, kernels = run_convolutions("cuda", fastnn.float16, name, repeats)
    assert kernels == {"convolve", "convolve_to_images"}
    assert_close(ours, run_convolutions("cpu", fastnn.float64, name, repeats, compiled=False)[0], 3e-3)
