"""FP8 on the GPU: the conversion bit for bit, the GEMM, and whole training steps."""

import logging

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.compiler.quantization import QuantizeStep
from fastnn.core import fp8
from fastnn.core.arrays import Destination
from fastnn.core.backend import get_backend
from fastnn.core.tensor import apply
from fastnn.cuda import generations
from fastnn.errors import UserError
from fastnn.ops.cross_entropy import CrossEntropy
from fastnn.step import fp8 as rule
from fastnn.step.options import Compute, choose_precision
from fastnn.step.train import TrainStep
from tests.cuda.steps import FixedBatches

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    backend = get_backend("cuda")
    if not backend.has_fp8:
        pytest.skip("needs a card with FP8")
    monkeypatch.setattr(rule, "LEAST_INTENSITY", 8)
    return backend


def drawn(shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(fastnn.bfloat16)


def distance(ours, theirs):
    ours, theirs = (np.asarray(each, np.float64) for each in (ours, theirs))
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("kind", [fp8.VALUES, fp8.GRADIENTS], ids=["e4m3", "e5m2"])
def test_conversion_equals_numpy(gpu, kind):
    values = drawn((601, 144))
    at_the_edge = [np.clip(values * 1e5, -top, top).astype(values.dtype) for top in (kind.largest, kind.largest * 1.01)]
    for x in (values, drawn(values.shape, 1, 1e-9), drawn(values.shape, 2, 1e-36), 0 * values, *at_the_edge):
        ours, expected = fp8.quantized(gpu.upload(x), kind, True), fp8.quantized(x, kind, True)
        for array, wanted in zip(ours, expected, strict=True):
            np.testing.assert_array_equal(gpu.download(array.reshape(-1)).view("u1"), wanted.reshape(-1).view("u1"))
    for fault in (np.nan, -np.inf):
        values[600, 143] = fault
        assert np.isnan(gpu.download(fp8.quantized(gpu.upload(values), kind, False).scale))


@pytest.mark.parametrize(
    ("kind", "dtype", "add", "biased"),
    [(fp8.VALUES, fastnn.bfloat16, False, True), *((fp8.GRADIENTS, fastnn.float32, add, False) for add in (0, 1))],
)
def test_gemm_equals_numpy(gpu, kind, dtype, add, biased):
    a, b = fp8.quantized(drawn((37, 96), 0, 3), kind, False), fp8.quantized(drawn((48, 96), 1, 0.02), fp8.VALUES, False)
    given, out = [a.plain, a.scale, b.plain, b.scale, drawn(48) if biased else None], drawn((37, 48), 2).astype(dtype)
    on_gpu = gpu.upload(out)
    fp8.scaled_gemm(*(None if each is None else gpu.upload(each) for each in given), Destination(on_gpu, bool(add)))
    fp8.scaled_gemm(*given, Destination(out, bool(add)))
    assert distance(gpu.download(on_gpu), out) < (3e-3 if dtype == fastnn.bfloat16 else 1e-3)  # see `fast_sums`


class Gated(nn.Module):
    def __init__(self):
        self.first, self.norm = nn.Linear(24, 32), nn.RMSNorm(32)
        self.gate, self.up = nn.Linear(32, 144, bias=False), nn.Linear(32, 144, bias=False)
        self.down, self.narrow = nn.Linear(144, 32), nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 32))
        self.mlp, self.head = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)), nn.Linear(32, 16)

    def forward(self, x):
        x = self.first(x)
        normed = self.norm(x)
        x = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return self.head(self.mlp(x) + self.narrow(x))


def make_step(precision, accumulate=1, frozen=(), **compute):
    fastnn.manual_seed(0)
    model, inputs = Gated().to("cuda"), drawn((2, 150, 24)).astype(np.float32)
    inputs[1] *= 0.01  # so that scales change from step to step
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    return model, TrainStep(
        lambda x, y: apply(CrossEntropy(), model(x), y),
        fastnn.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01),
        FixedBatches("cuda", inputs, inputs[..., :16].argmax(-1)),
        Compute(precision, **compute),
        accumulate=accumulate,
    )


def gradients(*arguments, **options):
    model, step = make_step(*arguments, **options)
    step.run()
    return {name: each.grad.numpy() for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize(
    "options", [{}, {"fusion": False}, {"accumulate": 2}, {"frozen": ["first", "norm", "down"]}], ids=str
)
def test_gradients_are_those_of_bf16_but_for_rounding(options):
    ours, expected = gradients("fp8", **options), gradients("bf16", **options)
    assert max(distance(ours[name], expected[name]) for name in expected) < 0.12
    assert distance(ours["gate.weight"], expected["gate.weight"]) > 0.03  # E5M2 has two bits of fraction


def test_a_line_says_which_layers_stay_in_bf16(caplog):
    with caplog.at_level(logging.INFO, "fastnn"):
        make_step("fp8", accumulate=4)
    assert caplog.messages == [
        "precision: 5 of 9 linear layers train in FP8. The rest stay in bf16: 1 with a width that is not a multiple "
        "of 16, 2 too small to gain at this batch size, 1 in the head."
    ]


def test_a_card_without_fp8_refuses_it(gpu, monkeypatch):
    monkeypatch.setattr(generations, "_chosen", "ampere")
    with pytest.raises(UserError, match="cuda:0 has no fp8, which needs a GPU from Ada or Hopper on"):
        choose_precision("fp8", gpu)


def test_a_model_that_cannot_be_recorded_is_refused(monkeypatch):
    monkeypatch.setattr(Gated, "forward", lambda self, x: self.first(x) * x.max().item())
    with pytest.raises(UserError, match="fp8 needs a model that can be recorded"):
        make_step("fp8")


def test_results_depend_neither_on_the_guesses_nor_on_replay_or_recomputation(gpu):
    def trained(guess=None, **compute):
        model, step = make_step("fp8", **compute)
        for _ in range(5):
            step.run()
            ((schedule, _),) = step.schedules.values()
            conversions = [each for each in schedule.steps if isinstance(each, QuantizeStep)]
            for each in conversions if guess else ():
                gpu.write(each.guess, np.array([guess], np.float32))
        fused = {each.origin.op for each in conversions}
        assert fused >= {"silu+mul", "mul+silu+fp8_linear backward", "gelu", "gelu+fp8_linear backward"}
        losses = [record.loss for record in step.collect()()]
        assert losses[4] < losses[2] < losses[0]
        return np.concatenate([each.numpy().ravel() for each in model.parameters()])

    expected = trained()
    for options in ({"guess": np.nan}, {"guess": 2.0**-40}, {"replay": False}, {"recompute": True}):
        np.testing.assert_array_equal(trained(**options), expected, str(options))
