"""GEMMs that run fused loops as their prologue and epilogue."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.compiler.gemm_step import GemmStep
from fastnn.core import backend as backends
from fastnn.core.backend import get_backend
from fastnn.core.cases import Case, image
from fastnn.core.cpu import CpuBackend
from fastnn.core.tensor import apply
from fastnn.cuda import tensor_map
from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.ops import gemm_costs
from fastnn.ops.conv import Conv2d
from fastnn.ops.rotary import Rotary
from fastnn.ops.window import Window
from fastnn.step import compile as compiling
from fastnn.step.compile import Compiled
from tests.compiler.programs import assert_close, schedules_of
from tests.cuda.test_parity import assert_parity
from tests.emulator import IdleRuntime

ACTIVATIONS = {
    "gelu": F.gelu,
    "squared_relu": lambda x: F.relu(x).square(),
    "dropout": lambda x: F.dropout(x.tanh(), 0.3),
    "gate": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def is_hopper():
    return get_backend("cuda").runtime.generation.capability == 90


def always(gemm, prologue, epilogues):
    return True


def epilogues_alone(gemm, prologue, epilogues):
    return prologue is None


@pytest.fixture
def wide_tiles(monkeypatch):
    monkeypatch.setattr(gemm_costs, "with_best_tiles", lambda gemm, has_prologue: gemm._replace(is_wide=True))


def gemms_of(block):
    return [step for each in schedules_of(block) for step in each.steps if isinstance(step, GemmStep)]


def run_mlp(device, dtype, activation="gelu", rows=250, width=72, hidden=248, compiled=True):
    """The output and the gradients, and the GEMMs that have loops."""
    fastnn.manual_seed(0)
    up, down = (
        nn.Linear(*sizes).to(device, fastnn.float64 if device == "cpu" else None)
        for sizes in ((width, hidden * (1 + (activation == "gate"))), (hidden, width))
    )
    values = np.random.default_rng(0).normal(size=(2, rows, width)).astype(fastnn.bfloat16)
    x, seed = fastnn.tensor(values[0], dtype, device, requires_grad=True), fastnn.tensor(values[1], dtype, device)
    block = Compiled(lambda x: x + down(ACTIVATIONS[activation](up(x))), fusion=compiled)
    with fastnn.autocast(dtype=dtype, enabled=device == "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm_costs, "fusing_pays", epilogues_alone)
        (y,) = block(x)
    y.backward(seed)
    results = [each.numpy().astype(float) for each in (y, x.grad, up.weight.grad, up.bias.grad, down.weight.grad)]
    return results, gemms_of(block)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_pass_changes_no_result(activation, interpreted, monkeypatch):
    monkeypatch.setattr(CpuBackend, "fuses_gemm", lambda *arguments: True)
    ours, fused = run_mlp("cpu", fastnn.float64, activation)
    assert len(fused) >= 3 and max(len(step.places) for step in fused) == 1 + (activation == "gate")
    assert_close(ours, run_mlp("cpu", fastnn.float64, activation, compiled=False)[0], 1e-12)


FULL = pytest.param((9000, 328, 1288), marks=pytest.mark.real_gpu)  # several tiles for each warpgroup


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(250, 72, 248), (640, 136, 136), (900, 40, 136), (1900, 40, 200), FULL], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_kernel(activation, sizes):
    ours, fused = run_mlp("cuda", fastnn.float16, activation, *sizes)
    assert len(fused) >= 3 if is_hopper() else not fused
    assert_close(ours, run_mlp("cpu", fastnn.float64, activation, *sizes, compiled=False)[0], 3e-3)
    again, _ = run_mlp("cuda", fastnn.float16, activation, *sizes)
    assert [each.tobytes() for each in ours] == [each.tobytes() for each in again]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(700, 264, 328), FULL], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_kernel_with_wide_tiles(activation, sizes, wide_tiles):
    ours, fused = run_mlp("cuda", fastnn.float16, activation, *sizes)
    assert len(fused) >= 3 if is_hopper() else not fused
    assert_close(ours, run_mlp("cpu", fastnn.float64, activation, *sizes, compiled=False)[0], 3e-3)


@pytest.mark.gpu
def test_the_kernel_in_panels(monkeypatch):
    """b has over 8 MiB, so its 31 tiles across make a panel of 16 and a narrower one."""
    monkeypatch.setattr(gemm_costs, "fusing_pays", epilogues_alone)
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(0, 0.2, (rows, 1088)).astype(np.float16) for rows in (260, 31 * 128))
    block = Compiled(lambda x, weight: F.linear(x, weight).tanh())
    with fastnn.no_grad():
        (y,) = block(*(fastnn.tensor(each, device="cuda") for each in (x, weight)))
    assert len(gemms_of(block)) == is_hopper()
    assert_close([y.numpy().astype(float)], [np.tanh(x.astype(float) @ weight.T.astype(float))], 3e-3)


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return fastnn.cat([first * cos - second * sin, second * cos + first * sin], -1)


def by_rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * fastnn.cat([cos, cos], -1) + fastnn.cat([-second, first], -1) * fastnn.cat([sin, sin], -1)


def built_in(x, cos, sin):
    return apply(Rotary(), x, cos, sin)


def run_rotary(device, dtype, turn, width, samples=7, compiled=True):
    """Three heads of q and one each of k and v, from one GEMM. Returns the GEMMs that have loops on slices."""
    fastnn.manual_seed(0)
    qkv = nn.Linear(72, 5 * width).to(device, fastnn.float64 if device == "cpu" else None)
    rng = np.random.default_rng(0)
    x = fastnn.tensor(rng.normal(size=(samples, 50, 72)).astype(fastnn.bfloat16), dtype, device, requires_grad=True)
    angles = fastnn.tensor(rng.normal(size=(50, width // 2)), qkv.weight.dtype, device)

    def attend(x, cos, sin):
        q, k, v = (
            each.unflatten(-1, (-1, width)).transpose(1, 2) for each in qkv(x).split([3 * width, width, width], -1)
        )
        q, k = (turn(each, cos, sin).to(v.dtype) for each in (q, k))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    block = Compiled(attend, fusion=compiled)
    with fastnn.autocast(dtype=dtype, enabled=device == "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm_costs, "fusing_pays", epilogues_alone)
        (y,) = block(x, angles.cos(), angles.sin())
        y.square().sum().backward()
    results = [each.numpy().astype(float) for each in (y, x.grad, qkv.weight.grad)]
    return results, [step for step in gemms_of(block) if step.slice]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("turn", [built_in, by_halves, by_rotate_half])
def test_loops_on_slices_change_no_result(turn, recompute, interpreted, monkeypatch):
    monkeypatch.setattr(CpuBackend, "fuses_gemm", lambda *arguments: True)
    monkeypatch.setattr(compiling, "CompiledProgram", functools.partial(compiling.CompiledProgram, recompute=recompute))
    ours, fused = run_rotary("cpu", fastnn.float64, turn, 16)
    assert fused
    assert_close(ours, run_rotary("cpu", fastnn.float64, turn, 16, compiled=False)[0], 1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("samples", [7, pytest.param(401, marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize(
    ("turn", "width"), [(built_in, 64), (built_in, 128), (built_in, 48), (by_halves, 32), (by_rotate_half, 64)]
)
def test_the_kernel_with_loops_on_slices(turn, width, samples):
    ours, fused = run_rotary("cuda", fastnn.float16, turn, width, samples)
    # A head of 48 can lie across two tiles. Of the others, only v is stored as it is.
    assert [step.epilogues[-1].slice.width for step in fused] == [width] * (is_hopper() and width != 48)
    assert_close(ours, run_rotary("cpu", fastnn.float64, turn, width, samples, compiled=False)[0], 3e-3)


@pytest.mark.gpu
def test_slices_of_wide_tiles(wide_tiles):
    ours, fused = run_rotary("cuda", fastnn.float16, built_in, 64)
    assert len(fused) == is_hopper()
    assert_close(ours, run_rotary("cpu", fastnn.float64, built_in, 64, compiled=False)[0], 3e-3)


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
        patch.setattr(gemm_costs, "fusing_pays", epilogues_alone)
        patch.setattr(tensor_map, "_LEAST_IM2COL_BYTES", 0 if repeats == 1 else tensor_map._LEAST_IM2COL_BYTES)
        (y,) = block(x)
        y.backward(fastnn.ones_like(y))
    results = [each.numpy().astype(float) for each in (y, x.grad, *(each.grad for each in layers.parameters()))]
    return results, {step.call.function.name for step in gemms_of(block)}


@pytest.mark.gpu
@pytest.mark.parametrize("repeats", [1, pytest.param(301, marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("is_wide", [False, True])
def test_the_kernel_as_an_implicit_gemm(name, is_wide, repeats, request):
    if is_wide:
        request.getfixturevalue("wide_tiles")
    if repeats == 1 and not request.config.getoption("--emulate"):
        repeats = 13  # a real driver needs larger images
    ours, kernels = run_convolutions("cuda", fastnn.float16, name, repeats)
    assert kernels == ({"convolve", "convolve_to_images"} if is_hopper() else set())
    assert_close(ours, run_convolutions("cpu", fastnn.float64, name, repeats, compiled=False)[0], 3e-3)


@pytest.mark.gpu
def test_the_images_gradient_with_no_loop(monkeypatch):
    asked = []
    monkeypatch.setattr(gemm_costs, "beats_cudnn_gradient", lambda gemm: asked.append(gemm) or True)
    convolution = Conv2d(Window((3, 2), padding=(2, 0)))
    assert_parity(Case(convolution, image(9, 136, 11, 10), image(72, 136, 3, 2, scale=0.1), None), "float16")
    assert len(asked) == is_hopper()


def run_narrow_convolutions(device, dtype, count, compiled=True):
    """On frames, which hang over both edges: to 40 channels from two steps of them, and from 64 to 64."""
    fastnn.manual_seed(0)
    layers = nn.Sequential(
        *(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.Tanh()),
        *(nn.Conv2d(64, 128, 1), nn.Tanh(), nn.Conv2d(128, 40, (2, 3), padding=(0, 1)), nn.Tanh()),
    ).to(device, fastnn.float64 if device == "cpu" else None)
    values = np.random.default_rng(0).normal(size=(count, 30, 15, 64)).astype(fastnn.bfloat16)
    x = fastnn.tensor(values, dtype, device, requires_grad=True)
    block = Compiled(lambda x: layers(x.permute(0, 3, 1, 2).sin()), fusion=compiled)
    with fastnn.autocast(dtype=dtype, enabled=device == "cuda"):
        (y,) = block(x)
        y.backward(fastnn.ones_like(y))
    results = [each.numpy().astype(float) for each in (y, x.grad, *(each.grad for each in layers.parameters()))]
    return results, [step for step in gemms_of(block) if step.call.function.name == "convolve"]


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, pytest.param(301, marks=pytest.mark.real_gpu)])
def test_the_kernel_on_frames(count):
    ours, fused = run_narrow_convolutions("cuda", fastnn.float16, count)
    assert len(fused) >= 2 if is_hopper() else not fused
    assert_close(ours, run_narrow_convolutions("cpu", fastnn.float64, count, compiled=False)[0], 3e-3)


def run_bottlenecks(device, dtype, rows=290, wide=136, narrow=24, compiled=True):
    """Residual blocks of linear layers, whose norms and activations become prologues, forward and backward."""
    fastnn.manual_seed(0)
    sizes = [(wide, narrow), (narrow, wide)] * 2
    layers = nn.ModuleList(nn.Sequential(nn.Linear(*each, bias=False), nn.BatchNorm1d(each[1])) for each in sizes)
    layers.to(device, fastnn.float64 if device == "cpu" else None)

    def blocks(x):
        for down, up in (layers[:2], layers[2:]):
            x = F.softplus(x + up(down(x).tanh()))
        return x

    values = np.random.default_rng(0).normal(size=(2, rows, wide)).astype(fastnn.bfloat16)
    x, seed = fastnn.tensor(values[0], dtype, device, requires_grad=True), fastnn.tensor(values[1], dtype, device)
    block = Compiled(blocks, fusion=compiled)
    with fastnn.autocast(dtype=dtype, enabled=device == "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gemm_costs, "fusing_pays", always)
        (y,) = block(x)
        y.backward(seed)
    results = [each.numpy().astype(float) for each in (y, x.grad, *(each.grad for each in layers.parameters()))]
    return results, [step for step in gemms_of(block) if step.prologue]


@pytest.mark.parametrize("recompute", [False, True])
def test_prologues_change_no_result(recompute, interpreted, monkeypatch):
    monkeypatch.setattr(CpuBackend, "fuses_gemm", lambda *arguments: True)
    monkeypatch.setattr(compiling, "CompiledProgram", functools.partial(compiling.CompiledProgram, recompute=recompute))
    ours, fused = run_bottlenecks("cpu", fastnn.float64)
    assert {step.is_backward for step in fused} == {False, True}
    assert_close(ours, run_bottlenecks("cpu", fastnn.float64, compiled=False)[0], 1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(430, 136, 24), pytest.param((57_000, 328, 136), marks=pytest.mark.real_gpu)], ids=str
)
def test_the_kernel_with_a_prologue(sizes):
    ours, fused = run_bottlenecks("cuda", fastnn.float16, *sizes)
    assert len(fused) >= 6 if is_hopper() else not fused
    assert_close(ours, run_bottlenecks("cpu", fastnn.float64, *sizes, compiled=False)[0], 3e-3)
    again, _ = run_bottlenecks("cuda", fastnn.float16, *sizes)
    assert [each.tobytes() for each in ours] == [each.tobytes() for each in again]


@pytest.mark.gpu
def test_a_prologue_stores_nothing_that_only_its_gemm_reads(monkeypatch):
    monkeypatch.setattr(gemm_costs, "fusing_pays", always)
    x, weight = (np.random.default_rng(0).normal(size=(rows, 200)).astype(np.float16) for rows in (300, 40))
    block = Compiled(lambda x, weight: F.linear(x.tanh(), weight))
    with fastnn.no_grad():
        (y,) = block(*(fastnn.tensor(each, device="cuda") for each in (x, weight)))
    assert [step.prologue.stores for step in gemms_of(block)] == [False] * is_hopper()
    assert_close([y.numpy().astype(float)], [np.tanh(x.astype(float)) @ weight.T.astype(float)], 3e-3)


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [
        ((802_816, 256, 64), ["prologue"]),
        ((50_176, 1024, 256), ["epilogue"]),  # a prologue would run twice
        ((3_211_264, 32, 32), []),  # most of a tile would be zeros
    ],
)
def test_the_rule_gives_the_choices_that_were_measured(sizes, wanted, monkeypatch):
    runtime = IdleRuntime()
    runtime.multiprocessors, runtime.allocate = 132, lambda size: SimpleNamespace(ptr=1 << 20)
    backend, (rows, inner, columns) = CudaBackend(runtime), sizes
    monkeypatch.setitem(backends._backends, "cuda:0", backend)
    x, skip, weight = (fastnn.Tensor(backend.empty((count, inner), fastnn.bfloat16)) for count in (rows, rows, columns))

    def layer(x, skip, weight):
        y = F.linear(summed := F.relu(x + skip), weight)
        return summed, y, y.float().sum(0)

    (block := Compiled(layer))(x, skip, weight)
    assert ["prologue" if step.prologue else "epilogue" for step in gemms_of(block)] == wanted
