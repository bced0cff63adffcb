import numpy as np
import pytest

from tests.ops.reference import assert_like_torch, image, normal


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("x", [image(2, 3, 4, 5), normal(3, 4) * 1e4, np.array([[0, -np.inf], [1, 2]])])
def test_along_any_axis_and_far_from_zero(name, dim, x):
    assert_like_torch(lambda F, x: getattr(F, name)(x, dim), x)


@pytest.mark.parametrize("width", [1, 33, 1000, 50257])
def test_awkward_widths(width, device):
    assert_like_torch(lambda F, x: F.softmax(x, 1) * width, (3, width), dtypes=[np.float32], device=device)
