import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.errors import ShapeError
from tests.ops.reference import assert_like_torch, image

GEOMETRIES = [
    {},
    {"padding": 1},
    {"stride": 2, "padding": 3},
    {"stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)},
    {"stride": 4},
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (4, 1), (4, 2), (4, 4)])
@pytest.mark.parametrize("kernel", [(1, 1), (3, 2), (3, 3)])
def test_conv2d(geometry, channels, groups, kernel):
    inputs = image(2, channels, 7, 6), (8, channels // groups, *kernel), (8,)
    assert_like_torch(lambda F, *inputs: F.conv2d(*inputs, **geometry, groups=groups), *inputs)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_batch_of_several_uneven_blocks(stride):
    assert_like_torch(lambda F, x, w: F.conv2d(x, w, None, stride, 1), image(37, 16, 20, 20), (24, 16, 3, 3))


def test_a_weight_used_twice_gets_both_gradients():
    assert_like_torch(lambda F, x, w: F.conv2d(F.conv2d(x, w), w), (2, 3, 6, 6), image(3, 3, 2, 2))


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_unfold_and_fold(geometry):
    def both(F, x):
        columns = F.unfold(x, (3, 2), **geometry)
        return columns, F.fold(columns * columns, (7, 6), (3, 2), **geometry)

    assert_like_torch(both, (2, 3, 7, 6))


@pytest.mark.parametrize(
    ("weight", "message"), [((4, 3, 5, 5), "5×5 window.*4×4 image"), ((4, 2, 3, 3), "do not fit a weight")]
)
def test_a_weight_that_does_not_fit_is_named(weight, message):
    with pytest.raises(ShapeError, match=message):
        F.conv2d(fastnn.tensor(np.ones((1, 3, 4, 4))), fastnn.tensor(np.ones(weight)))
