import numpy as np
import pytest

import fastnn
from fastnn.errors import ShapeError
from tests.ops.reference import assert_like_torch, normal


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 5), (5, 4)),
        ((5,), (5,)),
        ((5,), (2, 5, 4)),
        ((2, 3, 5), (5,)),
        ((2, 3, 5), (5, 4)),
        ((3, 5), (2, 5, 4)),
        ((2, 1, 3, 5), (4, 5, 2)),
        ((3, 0), (0, 4)),
        (normal(3, 5, order=(1, 0)), normal(5, 4, order=(1, 0))),
    ],
)
def test_matmul(a, b):
    assert_like_torch(lambda F, a, b: a @ b, a, b)


def test_transposed_and_sliced_operands():
    assert_like_torch(lambda F, a, b: a.mT[:, ::2] @ b.mT[..., 1:], (2, 5, 6), (2, 4, 5))
    assert_like_torch(lambda F, a: a @ a.T, (3, 5))


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.5, -2), (0, 3)])
def test_scaled_accumulation(beta, alpha):
    assert_like_torch(lambda F, c, a, b: c.addmm(a, b, beta=beta, alpha=alpha), (4,), (3, 5), (5, 4))
    assert_like_torch(lambda F, c, a, b: c.baddbmm(a, b, beta=beta, alpha=alpha), (2, 3, 4), (2, 3, 5), (2, 5, 4))


def test_a_beta_of_zero_ignores_even_a_nan():
    assert_like_torch(lambda F, c, a, b: c.addmm(a, b, beta=0), np.full((3, 4), np.nan), (3, 5), (5, 4))


@pytest.mark.parametrize("x", [(5,), (3, 5), (2, 3, 5), normal(2, 3, 5, order=(2, 0, 1)), (0, 5)])
@pytest.mark.parametrize("bias", [(4,), None])
def test_linear(x, bias):
    assert_like_torch(lambda F, *inputs: F.linear(*inputs), x, (4, 5), bias)


@pytest.mark.parametrize(
    ("b", "message"), [(np.ones((4, 2)), "cannot be multiplied"), (np.ones((3, 2), np.float32), "float32 and float64")]
)
def test_operands_that_do_not_fit_are_named(b, message):
    with pytest.raises(ShapeError, match=message):
        fastnn.tensor(np.ones((2, 3))) @ fastnn.tensor(b)
