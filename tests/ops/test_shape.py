import numpy as np
import pytest

import fastnn
from fastnn.errors import ShapeError
from tests.ops.reference import assert_like_torch, image, normal

REARRANGEMENTS = {
    "reshape": lambda F, x: x.reshape(6, -1),
    "flatten": lambda F, x: x.flatten(1),
    "transpose": lambda F, x: x.transpose(1, -1),
    "permute": lambda F, x: x.permute(2, 0, 3, 1).reshape(-1, 3),
    "expand": lambda F, x: x[:, :1].expand(2, -1, 7, -1, -1),
    "slice": lambda F, x: x[1:, -1, None, ::2],
    "ellipsis": lambda F, x: x[..., 1:100],
    "one element": lambda F, x: x[1, 2, 3, 4],
    "no element": lambda F, x: x[:, 2:2],
    "overlapping slices": lambda F, x: x[:, :2] * x[:, 1:],
    "split": lambda F, x: x.split(2, dim=-1),
    "cat": lambda F, x: F.cat([x, x[:, :1] * 2, x[:, :0]], dim=-3),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
@pytest.mark.parametrize("x", [normal(2, 3, 4, 5), image(2, 3, 4, 5)], ids=["row-major", "channels-last"])
def test_layout_never_shows(name, x):
    assert_like_torch(REARRANGEMENTS[name], x)


def test_a_slice_may_run_backwards():
    assert_like_torch(lambda F, x: x[:, ::-1], (3, 4), theirs=lambda F, x: x.flip(1))


@pytest.mark.parametrize(
    ("wrong", "error"),
    [
        (lambda x: x.reshape(5, -1), ShapeError),
        (lambda x: x.permute(0, 0), ShapeError),
        (lambda x: x.expand(4, 3), ShapeError),
        (lambda x: x.transpose(0, 2), ShapeError),
        (lambda x: fastnn.cat([x, x.T]), ShapeError),
        (lambda x: x[2], IndexError),
    ],
)
def test_what_does_not_fit_is_refused(wrong, error):
    with pytest.raises(error):
        wrong(fastnn.tensor(np.ones((2, 3))))
