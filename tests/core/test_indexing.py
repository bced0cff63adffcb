"""Sorting, scans, scatter and indexed assignment, against PyTorch, with their gradients."""

import numpy as np
import pytest

import fastnn
from fastnn.errors import HostReadError, ShapeError
from fastnn.step.trace import trace
from tests.ops.reference import assert_like_torch

IDS = np.array([[2, 0, 2, 1], [1, 1, 0, 2]])


def assigned(x, index, values):
    x = x * 1
    x[index] = values
    return x


def message_passing(F, x, ids):
    targets = ids.flatten()[:3, None, None].expand(3, 4, 5)
    return tuple(x.scatter_reduce(0, targets, x.sin(), how, include_self=own) for how in HOWS for own in (True, False))


HOWS = ("sum", "mean", "amax", "amin")
RECORDABLE = {
    "sort": lambda F, x, ids: (*x.sort(), *F.sort(x, 0, descending=True), x.argsort(1), ids.argsort(stable=True)),
    "ranks": lambda F, x, ids: (*x.kthvalue(2, 1), *x.median(1, True), x.median(), x.quantile(0.25, 1), *x.topk(0)),
    "scans": lambda F, x, ids: (x.cumsum(1), (x > 0).cumsum(-1), x.relu().cumprod(2), x.prod(), x.prod(1, True)),
    "running": lambda F, x, ids: (*x.cummax(2), *x.cummin(0), x.logcumsumexp(-1), x.diff(2, 1)),
    "search": lambda F, x, ids: (
        F.searchsorted(x.sort().values, x / 2),
        F.bucketize(ids, ids[1].sort()[0], right=True),
    ),
    "scatter": lambda F, x, ids: (x.scatter(2, x.argsort()[:2, :, :3], x[:2, :, :3].cos()), x[0].scatter(1, ids, 2.5)),
    "scatter_add": lambda F, x, ids: (x[0].scatter_add(1, ids, x[1].detach()), x[0].scatter_add(0, ids, x[2, :2, :4])),
    "scatter_reduce": message_passing,
    "by_index": lambda F, x, ids: (
        x.index_add(1, ids[0], x.exp(), alpha=2),
        F.zeros_like(x).index_add_(0, ids[1, :3], x),
        x.index_copy(2, ids[0, :2], x[..., 3:].sin()),
        x.index_fill(1, ids[1, :2] - 2, 7.0),
    ),
    "assigned": lambda F, x, ids: (
        assigned(x, ids[0, :2], x[1:].sin()),
        assigned(x, (slice(None), ids[0, 1:]), x[0, 0]),
        assigned(x, (ids[0, 1:], slice(1, 3), ids[1, 1:] - 3), x[:, :2, 0]),
        assigned(x, (ids[0, 0], ..., ids[0, 1:, None]), 1.5),
        assigned(x, x[..., 0] > 0, x[0, :1]),
        x.index_put((ids[0], ids[1]), x[0], accumulate=True),
        x.masked_scatter(x[0] > 0, x.cos()),
    ),
    "masked": lambda F, x, ids: (
        assigned(x, (slice(None), slice(None), x[0, 0] > 0), 2.0),
        assigned(x, (..., x[0] > 0), x[:, :1, 0]),
        assigned(x, (slice(1, None), ids[0] > 0, slice(None, None, 2)), x[1:, :1, :3].sin()),
        assigned(x, (1, None, ids[0] > 0), x[0, 0]),
        assigned(x, (slice(None), ids[0] > 0, 2), x[0, 0, 0]),
        x.index_put((x[..., 0] > 0,), x[0, 0], accumulate=True),
    ),
    "picked": lambda F, x, ids: (x.take(ids), x.take_along_dim(ids[None, :1], 2), x.unfold(1, 2, 2), x.tile(2)),
    "diagonals": lambda F, x, ids: (
        x.diagonal(1, 1, 2),
        x.diagonal(-1),
        x[0].trace(),
        x[0, 0].diag(-1),
        x.diag_embed(),
    ),
    "repeats": lambda F, x, ids: x.repeat_interleave(ids[0], 1, output_size=5),
}


@pytest.mark.parametrize("name", RECORDABLE)
def test_like_pytorch_eagerly_and_recorded(name):
    function = RECORDABLE[name]
    assert_like_torch(function, (3, 4, 5), IDS)
    assert_like_torch(lambda F, *x: trace(lambda *x: function(F, *x), *x)(*x), (3, 4, 5), IDS, theirs=function)


def counted_on_the_host(F, x, ids):
    written = assigned(x, x > 0, x[x > 0].log()), assigned(x, (1, x[1, :, 0] < 0), 3.0)
    places = (x > 0).nonzero(), *F.where(x[0] < 0), (x > 9).nonzero(), x.masked_select(x[0] > 0)
    counts = (
        ids[0].bincount(),
        ids[1].bincount(x[0, :, 0].detach(), 5),
        *ids.unique(return_inverse=True, return_counts=True),
    )
    return *written, *places, *counts, ids.unique_consecutive(), x.repeat_interleave(ids[1], 1)


def test_results_whose_shape_depends_on_values():
    assert_like_torch(counted_on_the_host, (3, 4, 5), IDS)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [message_passing, RECORDABLE["assigned"], counted_on_the_host])
def test_like_pytorch_on_the_gpu(function):
    assert_like_torch(function, (3, 4, 5), IDS, dtypes=[np.float32], device="cuda")


@pytest.mark.parametrize("function", [lambda x: x.nonzero(), lambda x: x[x > 0], lambda x: x.unique()])
def test_they_cannot_be_recorded(function):
    with pytest.raises(HostReadError):
        trace(function, fastnn.ones(3))


def test_sorting_is_stable_and_puts_nan_last(device):
    keys = np.tile(np.array([1, np.nan, -np.inf, 1, 0, np.inf, -0.0], np.float32), 60)
    x, order = fastnn.tensor(keys, device=device), np.argsort(keys, kind="stable")
    assert x.argsort().tolist() == order.tolist()
    assert x.argsort(descending=True).tolist() == np.lexsort([-keys, ~np.isnan(keys)]).tolist()


def test_the_last_value_for_a_place_stays_and_takes_the_gradient(device):
    values, x = fastnn.tensor([1.0, 2, 3], device=device, requires_grad=True), fastnn.zeros(3, device=device)
    x[[1, 0, 1]] = values
    x.sum().backward()
    assert (x.tolist(), values.grad.tolist()) == ([2, 3, 0], [0, 1, 1])


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda x: x.scatter_add(1, fastnn.tensor([[3]]), x), IndexError),
        (lambda x: x.index_add(0, fastnn.tensor([-1, 0]), x), IndexError),
        (lambda x: x.index_add(0, fastnn.tensor([0]), x), ShapeError),
        (lambda x: x.scatter(0, fastnn.zeros(3, 3).long(), x), ShapeError),
        (lambda x: assigned(x, [2], 1.0), IndexError),
        (lambda x: assigned(x, x == 0, fastnn.ones(5)), ShapeError),
    ],
)
def test_an_index_or_values_that_do_not_fit_are_an_error(write, error):
    with pytest.raises(error):
        write(fastnn.zeros(2, 3))
