import numpy as np
import pytest
import torch

import fastnn
from fastnn import nn
from tests.nn.twins import assert_twins_agree
from tests.ops.reference import normal

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched")

PADDING = np.array([[False] * 5, [False, False, False, True, True]])
FUTURE = np.triu(np.ones((5, 5), bool), 1)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("mask", [FUTURE, normal(5, 5), normal(4, 5, 5)], ids=["bool", "float", "per_head"])
def test_self_attention_with_both_masks(mask, need_weights):
    def call(layer, x, padding, mask):
        return layer(x, x, x, padding, need_weights, mask.detach(), average_attn_weights=mask.ndim == 2)

    assert_twins_agree(lambda nn: nn.MultiheadAttention(8, 2, batch_first=True), (2, 5, 8), PADDING, mask, call=call)


@pytest.mark.parametrize("need_weights", [False, True])
def test_causal_attention_needs_no_mask(need_weights):
    def call(layer, x):
        mask = torch.tensor(FUTURE) if isinstance(x, torch.Tensor) else None
        return layer(x, x, x, attn_mask=mask, is_causal=True, need_weights=need_weights)

    assert_twins_agree(lambda nn: nn.MultiheadAttention(8, 2, bias=False), (5, 2, 8), call=call)


def test_cross_attention_other_widths_and_no_batch():
    assert_twins_agree(lambda nn: nn.MultiheadAttention(8, 4), (3, 2, 8), (5, 2, 8), (5, 2, 8), PADDING)
    assert_twins_agree(lambda nn: nn.MultiheadAttention(8, 2, kdim=3, vdim=6), (3, 8), (5, 3), (5, 6), PADDING[1])


@pytest.mark.parametrize("need_weights", [False, True])
def test_grouped_queries_equal_repeated_key_heads(need_weights):
    grouped, plain = nn.MultiheadAttention(8, 4, num_kv_heads=2), nn.MultiheadAttention(8, 4)
    q, kv = grouped.in_proj_weight.split(8)
    repeated = fastnn.cat([q, kv.reshape(4, 2, 8).repeat_interleave(2, 0).reshape(16, 8)])
    plain.load_state_dict({**grouped.state_dict(), "in_proj_weight": repeated, "in_proj_bias": fastnn.zeros(24)})
    x = fastnn.randn(5, 2, 8)
    assert fastnn.allclose(*(layer(x, x, x, need_weights=need_weights)[0] for layer in (grouped, plain)), atol=1e-6)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("hidden", [True, -np.inf])
def test_a_row_with_every_key_masked_gives_zeros_and_finite_gradients(device, hidden, need_weights):
    if device == "cuda" and (need_weights or hidden is not True):
        pytest.skip("made of the same ops")
    layer = nn.MultiheadAttention(8, 2, batch_first=True).to(device)
    x = fastnn.randn(2, 3, 8, device=device, requires_grad=True)
    padding = fastnn.tensor([[type(hidden)(0)] * 3, [hidden] * 3], device=device)
    out = layer(x, x, x, padding, need_weights)[0]
    out.sum().backward()
    assert not out[1].numpy().any() and out[0].numpy().all()
    assert all(np.isfinite(each.grad.numpy()).all() for each in (x, *layer.parameters()))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu", "bias": False}])
def test_the_whole_transformer(options):
    def call(model, source, target, padding):
        mask = model.generate_square_subsequent_mask(4, dtype=source.dtype)
        return model(source, target, tgt_mask=mask, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    sizes = (5, 2, 8), (4, 2, 8)
    assert_twins_agree(lambda nn: nn.Transformer(8, 2, 2, 2, 12, 0.0, **options), *sizes, PADDING, call=call)


def test_the_weights_returned_under_dropout_are_those_that_were_used():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5, bias=False, batch_first=True), fastnn.randn(2, 6, 4)
    result, weights = layer(x, x, x)
    assert 0.2 < (weights.numpy() == 0).mean() < 0.8
    expected = layer.out_proj(weights @ (x @ layer.in_proj_weight[8:].T))
    np.testing.assert_allclose(result.numpy(), expected.numpy(), atol=1e-5)
