import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.core.tensor import apply
from fastnn.errors import ShapeError
from fastnn.ops import batch_norm
from fastnn.ops.pooled_norm import PooledNorm
from fastnn.ops.window import Window
from tests.ops.reference import assert_like_torch, image, normal

WIDTHS = [1, 33, 1000, 50257]


@pytest.mark.parametrize("x", [(5, 3), (4, 3, 6), (2, 3, 4, 5), image(37, 3, 41, 43) + 3])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("affine", [(3,), None])
def test_batch_norm_and_its_running_statistics(x, training, affine):
    inputs = x, normal(3), np.array([0.5, 1, 2]), affine, affine
    assert_like_torch(lambda F, *inputs: F.batch_norm(*inputs, training, 0.3, 1e-3), *inputs, constant=(1, 2))


@pytest.mark.parametrize("window", [Window((2, 2), (2, 2)), Window((3, 3), (2, 2), (1, 1))])
def test_pooled_norm(window):
    def theirs(F, x, weight, bias):
        result = F.batch_norm(x, None, None, weight, bias, training=True).relu()
        return F.max_pool2d(result, window.size, window.stride, window.padding)

    op = PooledNorm(batch_norm.BatchNorm(), True, window)
    inputs = image(5, 3, 6, 5), np.array([0.5, -1, 2]), (3,)
    assert_like_torch(lambda F, *inputs: apply(op, *inputs, None, None), *inputs, theirs=theirs)


def test_batch_norm_refuses_a_single_value_a_channel():
    with pytest.raises(ShapeError, match="more than one value"):
        F.batch_norm(fastnn.tensor(np.ones((1, 3, 1, 1))), None, None, training=True)


@pytest.mark.parametrize(("x", "last"), [((6,), (6,)), ((2, 3, 6), (6,)), ((2, 3, 6), (3, 6)), ((700, 130), (130,))])
@pytest.mark.parametrize(("weighted", "biased"), [(True, True), (True, False), (False, False)])
def test_layer_norm_and_rms_norm(x, last, weighted, biased):
    weight, bias = last if weighted else None, last if biased else None
    assert_like_torch(lambda F, x, *affine: F.layer_norm(x, last, *affine, 1e-3), x, weight, bias)
    assert_like_torch(lambda F, x, weight: F.rms_norm(x, last, weight, 1e-3), x, weight)


@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm_at_awkward_widths(width, device):
    inputs = (3, width), (width,), (width,)
    assert_like_torch(
        lambda F, x, *affine: F.layer_norm(x, (width,), *affine), *inputs, dtypes=[np.float32], device=device
    )


@pytest.mark.parametrize("count", [2, 4096])
def test_a_large_mean_does_not_swallow_the_variance(count, device):
    values = np.tile(np.float32([9999, 10001]), count // 2)
    x, variance = fastnn.tensor(values, device=device), fastnn.tensor([0.0], device=device)
    by_layer = F.layer_norm(x[None], (count,), eps=0)
    by_batch = F.batch_norm(x[:, None], variance.clone(), variance, training=True, momentum=1, eps=0)
    for result in (by_layer, by_batch):
        np.testing.assert_allclose(result.numpy().ravel(), values - 10000, atol=2e-3)
    assert variance.item() == pytest.approx(count / (count - 1), rel=1e-4)
