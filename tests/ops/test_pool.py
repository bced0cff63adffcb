import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from tests.ops.reference import assert_like_torch, image

WINDOWS = [(2, None, 0), (3, 2, 1), ((3, 2), (1, 2), (1, 0)), (2, 3, 1), (1, 1, 0), (3, 1, 1), (3, 3, 0)]


@pytest.mark.parametrize("window", [*WINDOWS, (2, 1, 1, 2)], ids=str)
@pytest.mark.parametrize("x", [image(2, 3, 7, 6), -np.abs(image(1, 2, 6, 6)).round()], ids=["distinct", "ties"])
def test_max_pool(window, x):
    assert_like_torch(lambda F, x: F.max_pool2d(x, *window), x)


def test_windows_that_share_a_winner_add_up(device):
    x = fastnn.tensor(np.float32([[[[0, 0, 0], [0, 9, 0], [0, 0, 0]]]]), device=device, requires_grad=True)
    F.max_pool2d(x, 2, 1).sum().backward()
    assert x.grad.tolist() == [[[[0, 0, 0], [0, 4, 0], [0, 0, 0]]]]


def test_a_window_of_more_taps_than_a_byte_counts():
    assert_like_torch(lambda F, x: F.max_pool2d(x, 17), np.arange(17.0 * 17).reshape(1, 1, 17, 17))


def test_a_nan_wins():
    assert np.isnan(F.max_pool2d(fastnn.tensor([[[[1, np.nan], [5, 2]]]]), 2).item())


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("count_include_pad", [True, False])
def test_avg_pool(window, count_include_pad):
    assert_like_torch(lambda F, x: F.avg_pool2d(x, *window, count_include_pad=count_include_pad), image(2, 3, 7, 6))


@pytest.mark.parametrize("size", [1, (3, 4), (7, 6), (10, 1)])
def test_adaptive_avg_pool_with_uneven_spans(size):
    assert_like_torch(lambda F, x: F.adaptive_avg_pool2d(x, size), (2, 3, 7, 6))


def test_an_infinity_stays_in_its_own_average():
    x = np.ones((1, 1, 4, 4))
    x[0, 0, 0, 0] = np.inf
    assert_like_torch(lambda F, x: F.avg_pool2d(x, 2), x)


def test_a_large_window_gives_a_tie_to_its_first_element():
    levels = np.random.default_rng(0).integers(0, 12, (2, 3, 9, 8)).astype(float)
    assert_like_torch(lambda F, x: F.max_pool2d(x, (5, 7), 1, (2, 3)), levels)
