import tracemalloc

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.errors import ShapeError
from fastnn.ops import attention
from tests.ops.reference import assert_like_torch, normal

PADDING = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], bool).reshape(2, 1, 1, 5)


@pytest.mark.parametrize("queries", [1, 5, 7])
@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize(("mask", "options"), [(None, {}), (None, {"is_causal": True}), (PADDING, {"scale": 0.7})])
def test_attention(queries, key_heads, mask, options):
    inputs = (2, 4, queries, 8), (2, key_heads, 5, 8), (2, key_heads, 5, 3), mask
    assert_like_torch(lambda F, *each: F.scaled_dot_product_attention(*each, enable_gqa=True, **options), *inputs)


@pytest.mark.parametrize("mask", [(3, 5), (2, 1, 3, 5), np.where(PADDING, 0, -np.inf)])
def test_a_mask_that_is_added_has_a_gradient(mask):
    inputs = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), mask
    assert_like_torch(lambda F, *each: F.scaled_dot_product_attention(*each), *inputs)


def test_causal_and_padding_masks_together():
    both = PADDING & np.tri(5, dtype=bool)
    assert_like_torch(
        lambda F, x, padding, both: F.scaled_dot_product_attention(x, x, x, padding, is_causal=True),
        *((2, 2, 5, 4), PADDING, both),
        theirs=lambda F, x, padding, both: F.scaled_dot_product_attention(x, x, x, both),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_scores_far_apart(causal):
    x = normal(9, 3, 70, 4) * np.geomspace(0.01, 30, 70)[:, None]
    assert_like_torch(lambda F, x: F.scaled_dot_product_attention(x, -x, x, is_causal=causal), x, dtypes=[np.float64])


def test_a_row_with_every_key_masked_gives_zeros_and_finite_gradients(device):
    q, k, v = (fastnn.tensor(normal(1, 1, 2, 8, seed=seed), np.float32, device, True) for seed in range(3))
    result = F.scaled_dot_product_attention(q, k, v, fastnn.tensor([[False, False], [True, True]], device=device))
    result.sum().backward()
    assert not result.numpy()[0, 0, 0].any() and result.numpy()[0, 0, 1].all()
    assert all(np.isfinite(each.grad.numpy()).all() for each in (q, k, v))
    assert not q.grad.numpy()[0, 0, 0].any()


def test_dropout_zeroes_some_weights_and_scales_the_rest():
    nothing, identity = fastnn.tensor(np.zeros((8, 4, 32, 4))), fastnn.tensor(np.tile(np.eye(32), (8, 4, 1, 1)))
    weights = F.scaled_dot_product_attention(nothing, nothing, identity, dropout_p=0.25).numpy()
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 32 / 0.75])
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 3, 50])
def test_a_window_and_documents_hide_what_their_mask_would(causal, window):
    ids = np.array([[0, 0, 0, 0, 1, 1, 2], [5, 5, 2**40, 2**40 + 1, 5, 5, 5]])
    apart = np.subtract.outer(np.arange(7), np.arange(7))
    seen = (
        (ids[:, None, :, None] == ids[:, None, None, :]) & (abs(apart) < (window or 7)) & (apart >= -7 * (not causal))
    )
    options = {"is_causal": causal, "window": window}
    assert_like_torch(
        lambda F, q, k, v, ids, seen: F.scaled_dot_product_attention(q, k, v, documents=ids, **options),
        *[(2, 2, 7, 4)] * 3,
        *(ids, seen),
        theirs=lambda F, q, k, v, ids, seen: F.scaled_dot_product_attention(q, k, v, seen),
    )


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((5, 4), (6, 4), (5, 6)),
        ((3, 5, 4), (1, 6, 4), (3, 1, 6)),
        ((3, 2, 5, 4), (1, 1, 6, 4), (6,)),
        ((2, 5, 4), (3, 2, 6, 4), (3, 1, 1, 6)),
        ((3, 1, 5, 4), (3, 2, 6, 4), (5, 6)),
        ((3, 2, 5, 4), (2, 6, 4), (2, 5, 6)),
        ((2, 3, 2, 5, 4), (2, 3, 2, 6, 4), (3, 1, 5, 6)),
        ((2, 3, 2, 5, 4), (2, 1, 2, 6, 4), (1, 1, 2, 5, 6)),
    ],
)
def test_leading_axes_broadcast(query, key, mask):
    assert_like_torch(lambda F, *each: F.scaled_dot_product_attention(*each), query, key, key, mask)


@pytest.mark.parametrize("most_scores", [12, 36, 70, 300])
@pytest.mark.parametrize(
    ("mask", "options"),
    [
        ((3, 1, 1, 5), {"dropout_p": 0.3, "is_causal": True}),
        ((4, 7, 5), {"window": 2}),
        ((7, 1), {"window": 2, "is_causal": True}),
        ((5,), {"is_causal": True, "documents": fastnn.tensor([[0, 0, 0, 1, 1], [0, 1, 1, 1, 2], [0, 0, 0, 0, 0]])}),
    ],
)
def test_taking_a_block_of_scores_at_a_time_changes_nothing(mask, options, most_scores, monkeypatch):
    def results():
        fastnn.manual_seed(0)
        shapes = (3, 4, 5 if "documents" in options else 7, 4), (3, 2, 5, 4), (3, 2, 5, 3), mask
        inputs = [fastnn.tensor(normal(*shape), requires_grad=True) for shape in shapes]
        result = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
        result.square().sum().backward()
        return [each.numpy() for each in (result, *(each.grad for each in inputs))]

    whole = results()
    monkeypatch.setattr(attention, "_SCORES_IN_CACHE", most_scores)
    for found, expected in zip(results(), whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"window": 0}, "window must be a whole number"),
        ({"window": 2.5}, "window must be a whole number"),
        ({"documents": fastnn.zeros(2, 5)}, r"documents must be \(2, 5\) integers"),
        ({"documents": fastnn.zeros(2, 4, dtype=fastnn.int64)}, r"documents must be \(2, 5\) integers"),
    ],
)
def test_a_bad_window_or_documents_are_refused(options, complaint):
    x = fastnn.zeros(2, 1, 5, 4)
    with pytest.raises((ValueError, ShapeError), match=complaint):
        F.scaled_dot_product_attention(x, x, x, **options)


def test_the_cpu_never_holds_all_of_a_long_sequences_scores():
    length = 3000
    x, documents = fastnn.randn(1, 1, length, 8).requires_grad_(), fastnn.arange(length)[None] // 700
    tracemalloc.start()
    F.scaled_dot_product_attention(x, x, x, is_causal=True, documents=documents).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < length * length
