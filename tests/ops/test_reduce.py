import numpy as np
import pytest

import fastnn
from fastnn.errors import ShapeError
from tests.ops.reference import assert_like_torch, image

TIES = np.array([[1.0, 3, 3, 1], [2, 2, 2, 2], [3, 0, 0, 1]])


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("dim", [0, -1, (0, 2), (0, 1, 2, 3)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_along_axes(name, dim, keepdim):
    assert_like_torch(lambda F, x: getattr(x, name)(dim, keepdim), image(2, 3, 4, 5))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
@pytest.mark.parametrize("x", [(), (3, 4), TIES])
def test_over_everything_ties_share_the_gradient(name, x):
    assert_like_torch(lambda F, x: getattr(x, name)(), x)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("x", [(3, 4), TIES, np.array([[1, np.nan, 5], [2, 0, 3]])])
def test_along_one_axis_the_first_winner_takes_the_gradient(name, dim, x):
    assert_like_torch(lambda F, x: tuple(getattr(x, name)(dim)), x)


def test_integers_are_summed_without_wrapping():
    assert_like_torch(lambda F, x, y: (x.sum(), y.sum(0)), np.full(1000, 255, np.uint8), np.ones((300, 2), bool))


@pytest.mark.parametrize(
    ("shape", "dim"), [((4_000_000,), 0), ((2_000_000, 2), 0), ((2000, 1000, 2), (0, 1)), ((2, 1_000_000, 2), 1)]
)
def test_a_long_float32_sum_keeps_its_digits(shape, dim, device):
    mean = fastnn.tensor(np.full(shape, 0.1, np.float32), device=device).mean(dim)
    np.testing.assert_allclose(mean.numpy(), 0.1, rtol=2e-5)


def test_nothing_sums_to_zero_and_has_no_extreme():
    assert_like_torch(lambda F, x: (x.sum(0), x.mean(0), x.sum(1)), (0, 3))
    with pytest.raises(ShapeError, match="no elements"):
        fastnn.tensor(np.ones((0, 3))).amax(0)
