import operator

import numpy as np
import pytest
import torch

import fastnn
from fastnn.errors import ShapeError
from tests.ops.reference import assert_like_torch, image, normal

POSITIVE = np.abs(normal(4, 5)) + 0.2
EXTREMES = np.array([-1e4, -100, -20, -5, -1e-3, 0, 1e-3, 5, 20, 100, 1e4])
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
ACTIVATIONS = {
    "relu": lambda F, x: F.relu(x),
    "leaky_relu": lambda F, x: F.leaky_relu(x, 0.2),
    "sigmoid": lambda F, x: F.sigmoid(x),
    "tanh": lambda F, x: F.tanh(x),
    "silu": lambda F, x: F.silu(x),
    "gelu": lambda F, x: F.gelu(x),
    "gelu_tanh": lambda F, x: F.gelu(x, approximate="tanh"),
    "abs": lambda F, x: x.abs(),
    "neg": lambda F, x: -x,
    "clone": lambda F, x: x.clone(),
}


@pytest.mark.parametrize("apply", ARITHMETIC)
@pytest.mark.parametrize(
    "operands",
    [((4, 5), POSITIVE), ((3, 1, 5), POSITIVE[:, :1]), ((), POSITIVE), ((4, 5), 0.7), (-3, POSITIVE), ((0, 5), (5,))],
)
def test_arithmetic_broadcasts_and_takes_numbers(apply, operands):
    assert_like_torch(lambda F, x, y: apply(x, y), *operands)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("x", [(), image(2, 3, 4, 5), normal(300, 500)], ids=["scalar", "image", "many blocks"])
def test_activations(name, x):
    assert_like_torch(ACTIVATIONS[name], x)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_at_zero_and_far_from_it(name):
    for value in EXTREMES:  # one at a time, since the tolerance follows the largest value
        assert_like_torch(ACTIVATIONS[name], np.array([value]))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_nan_is_not_hidden(name):
    assert np.isnan(ACTIVATIONS[name](fastnn.nn.functional, fastnn.tensor([np.nan])).item())


@pytest.mark.parametrize("name", ["exp", "log", "sqrt"])
def test_functions_of_positive_numbers(name):
    assert_like_torch(lambda F, x: getattr(x, name)(), POSITIVE)


@pytest.mark.parametrize(
    "operands",
    [((4, 5), 2), ((4, 5), 3), (POSITIVE, -0.5), (2.0, (4, 5)), (POSITIVE, (4, 5)), (np.zeros(2), np.array([0.0, 2]))],
)
def test_pow(operands):
    assert_like_torch(lambda F, x, y: x**y, *operands)


@pytest.mark.parametrize("bounds", [(-1, 1), (None, 1), (-1, None), (1, -1), ((5,), (1,))])
def test_clamp_passes_the_gradient_on_its_bounds(bounds):
    assert_like_torch(lambda F, x, low, high: x.clamp(low, high), np.array([-2.0, -1, 0, 1, 2]), *bounds)


@pytest.mark.parametrize("compare", COMPARISONS)
def test_comparisons(compare):
    assert_like_torch(lambda F, x, y: compare(x, y), np.array([[1.0], [2], [np.nan]]), np.array([1.0, 2, 3]))
    assert_like_torch(lambda F, x: compare(x, 1.5), np.array([1, 2]))


@pytest.mark.parametrize("apply", ARITHMETIC)
@pytest.mark.parametrize("left", ["uint8", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("right", ["uint8", "int64", "float32", "float64", 3, 0.5])
def test_dtypes_are_promoted_as_in_pytorch(apply, left, right):
    x = np.array([7, 200], left)
    y = np.array([2, 100], right) if isinstance(right, str) else right
    ours, theirs = (
        apply(package.tensor(x), package.tensor(y) if isinstance(right, str) else y).numpy()
        for package in (fastnn, torch)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True)


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(ShapeError, match=r"add.*\(2, 3\) and \(2,\)"):
        fastnn.tensor(np.ones((2, 3))) + fastnn.tensor(np.ones(2))
