"""Each of attention's GPU forms, against float64 on the CPU."""

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.core import dtypes
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.modes import using
from fastnn.cuda.ops import flash_attention
from fastnn.ops.attention import Attention
from fastnn.ops.dropout import Dropout
from tests.compiler.programs import assert_close
from tests.compiler.test_fused_gemms import is_hopper
from tests.cuda.test_parity import assert_parity, evaluate

pytestmark = pytest.mark.gpu

DROPOUT = Dropout(0.2, 1)


def case(op, shape, mask=None, documents=None, *, keys=None, key_heads=None, value_width=None):
    samples, heads, queries, width = shape
    k = (samples, key_heads or heads, keys or queries, width)
    inputs = [Floats(each, order=(0, 2, 1, 3)) for each in (shape, k, (*k[:3], value_width or width))]
    return Case(op, *inputs, mask, documents)


def padding(keys, *spans):
    return np.array([[[[start <= key < end for key in range(keys)]]] for start, end in spans])


def packed(*rows):
    return np.array([np.repeat(np.arange(len(lengths)) + 2**40, lengths) for lengths in rows])


CASES = {
    "short": case(Attention(), (3, 3, 65, 64)),
    "short_causal": case(Attention(causal=True, dropout=DROPOUT), (2, 1, 90, 32)),
    "long": case(Attention(causal=True), (1, 4, 330, 64), key_heads=2),
    "long_open": case(Attention(scale=0.2), (2, 1, 330, 64)),
    "wide": case(Attention(causal=True), (1, 2, 100, 128)),
    "cross": case(Attention(scale=0.1), (1, 4, 20, 32), keys=33, key_heads=2),
    "padding": case(Attention(dropout=DROPOUT), (3, 1, 200, 64), padding(200, (0, 131), (70, 200), (0, 0))),
    "any_mask": case(Attention(causal=True), (2, 2, 70, 40), Integers((2, 1, 70, 135), 2, bool), keys=135, key_heads=1),
    "window": case(Attention(causal=True, window=70), (1, 4, 270, 64), key_heads=2),
    "open_window": case(Attention(window=5, dropout=DROPOUT), (1, 1, 200, 96), keys=130, value_width=64),
    "documents": case(Attention(causal=True), (2, 1, 260, 128), None, packed([150, 3, 107], [64, 196])),
    "mixed_documents": case(Attention(), (2, 1, 70, 16), padding(70, (0, 50)), Integers((1, 70), 3, np.int32)),
    "learned_bias": case(Attention(dropout=DROPOUT), (3, 2, 130, 64), (2, 130, 130)),
    "window_bias": case(Attention(), (5, 3, 49, 32), (1, 3, 49, 49)),
    "even_windows": case(Attention(), (5, 2, 64, 32), (2, 64, 64)),
    "whole_bias": case(Attention(), (2, 2, 49, 32), (2, 2, 49, 49)),
    "long_whole_bias": case(Attention(), (2, 1, 90, 32), (2, 1, 90, 90)),
    "fullest_block": case(Attention(causal=True, dropout=DROPOUT), (2, 1, 250, 64)),  # short, off Hopper
    "short_padding": case(Attention(dropout=DROPOUT), (3, 2, 91, 64), padding(91, (0, 31), (70, 91), (0, 0))),
    "short_mask": case(Attention(causal=True), (2, 2, 20, 16), Integers((2, 1, 20, 20), 2, bool)),
    "short_bias_of_keys": case(Attention(causal=True, dropout=DROPOUT), (9, 2, 70, 48), (70,)),
    "bias_of_keys": case(Attention(causal=True), (2, 2, 130, 64), (2, 1, 1, 130), key_heads=1),
    "widest": case(Attention(causal=True), (1, 2, 130, 256), (2, 1, 130), key_heads=1),
}
CROWDED = {
    "causal": case(Attention(causal=True), (4, 6, 700, 64)),
    "wide": case(Attention(causal=True), (3, 8, 450, 128), key_heads=2),
    "bias": case(Attention(dropout=DROPOUT), (8, 6, 260, 64), (6, 260, 260)),
    "many_tiles": case(Attention(window=2100), (1, 1, 2400, 32), None, packed([2250, 150])),
    "windows": case(Attention(), (600, 3, 49, 32), (3, 49, 49)),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_fused_forms(name, dtype):
    assert_parity(CASES[name], dtype)


ONE_PASS = {
    "ragged": case(Attention(), (3, 3, 197, 64)),
    "causal": case(Attention(causal=True, dropout=DROPOUT), (2, 2, 256, 64)),
    "padding": case(Attention(dropout=DROPOUT), (3, 2, 150, 40), padding(150, (0, 31), (70, 150), (0, 0))),
    "cross": case(Attention(scale=0.1), (5, 1, 50, 32), keys=333, value_width=64),
    "documents": case(Attention(window=90), (2, 2, 250, 16), None, packed([150, 3, 97], [64, 186])),
    "bias": case(Attention(), (2, 2, 100, 64), Floats((2, 100, 100), grad=False)),
    "crowded": case(Attention(causal=True), (70, 10, 200, 64)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.real_gpu] * (name == "crowded")) for name in ONE_PASS]
)
def test_the_backward_in_one_pass(name, monkeypatch):
    calls, real = [], flash_attention._one_pass
    monkeypatch.setattr(flash_attention, "_ONE_PASS_FILL", 0)
    monkeypatch.setattr(flash_attention, "_one_pass", lambda *arguments: calls.append(real(*arguments)))
    assert_parity(ONE_PASS[name], "float16")
    assert len(calls) == is_hopper()
    first, second = (evaluate(ONE_PASS[name], "cuda", dtypes.bfloat16, dtypes.bfloat16) for _ in range(2))
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second]


def test_weights_that_overflow_past_the_last_key_reach_no_gradient(monkeypatch):
    monkeypatch.setattr(flash_attention, "_ONE_PASS_FILL", 0)
    q, k, v = np.random.default_rng(0).normal(0, 0.5, (3, 2, 1, 100, 64))
    grads = []
    for device, dtype in (("cuda", fastnn.float16), ("cpu", fastnn.float64)):
        inputs = [fastnn.tensor(x.astype(np.float16), dtype, device, requires_grad=True) for x in (q + 2, k - 2, v)]
        F.scaled_dot_product_attention(*inputs).square().sum().backward()
        grads.append([each.grad.numpy().astype(float) for each in inputs])
    assert_close(*grads, 1e-2)


@pytest.mark.parametrize("name", ["cross", "padding", "open_window", "documents", "bias_of_keys"])
def test_the_explicit_form(name):
    assert_parity(CASES[name], "float32")
    with using(explicit_attention=True):
        assert_parity(CASES[name], "bfloat16")


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", CROWDED)
def test_results_are_right_and_repeat_on_a_full_gpu(name):
    assert_parity(CROWDED[name], "float16")
    first, second = (evaluate(CROWDED[name], "cuda", dtypes.bfloat16, dtypes.bfloat16) for _ in range(2))
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second]


@pytest.mark.parametrize("hidden", [-(2.0**127), -(2.0**80)])
@pytest.mark.parametrize("length", [75, 130])
def test_a_huge_bias_hides_keys_and_leaves_a_blind_query_its_gradient(hidden, length):
    bias = np.where(padding(length, (70, length), (0, 0)), 0, hidden)
    assert_parity(case(Attention(), (2, 1, length, 64), bias), "bfloat16")


def test_a_bias_of_minus_infinity_is_a_mask():
    seen = padding(130, (70, 130), (0, 0))
    cases = [case(Attention(), (2, 1, 130, 64), mask) for mask in (seen, np.where(seen, 0, -np.inf))]
    masked, biased = (evaluate(each, "cuda", dtypes.bfloat16, dtypes.bfloat16) for each in cases)
    for position in (0, -3, -2, -1):  # the result and the gradients
        np.testing.assert_allclose(biased[position].astype(float), masked[position].astype(float), atol=0.02)
        assert not biased[position][1].any()


@pytest.mark.real_gpu
@pytest.mark.parametrize("kind", ["padding", "bias", "window", "documents"])
def test_memory_grows_with_the_length_and_not_its_square(kind):
    length = 8192
    x = fastnn.randn(1, 2, length, 64, device="cuda").to(fastnn.bfloat16).requires_grad_()
    positions = fastnn.arange(length, device="cuda")[None]
    options = {
        "padding": {"attn_mask": positions < 5000},
        "bias": {"attn_mask": positions.to(fastnn.bfloat16).requires_grad_()},
        "window": {"window": 512},
        "documents": {"documents": positions // 1000},
    }[kind]
    fastnn.cuda.reset_peak_memory_stats()
    before = fastnn.cuda.memory_allocated()
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, **options).sum().backward()
    assert fastnn.cuda.max_memory_allocated() - before < length * length // 2
