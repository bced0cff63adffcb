"""A tensor's methods, indexing and constructors, against PyTorch."""

import copy
import math

import numpy as np
import pytest
import torch

import fastnn
from fastnn.core.modes import using
from fastnn.errors import ShapeError
from fastnn.ops.functions import METHODS
from fastnn.step.trace import trace
from tests.ops.reference import assert_like_torch, image, normal

IDS, ROWS = np.array([[0, 2], [-1, 2]]), np.array([1, 1])
TIES = np.array([[1.0, 3, 3, 0], [0, 0, 0, 0]])

RECORDABLE = {
    "trigonometry": lambda F, x: (x.sin(), F.cos(x), x.square(), x.erf(), x.expm1()),
    "positive": lambda F, x: (x.abs().log1p(), (x.abs() + 1).rsqrt(), (x.abs() + 1).reciprocal()),
    "rounding": lambda F, x: (x.floor(), x.ceil(), x.round(), x.sign(), x % 0.3, x % -0.3),
    "var": lambda F, x: (x.var(), x.var(1), x.var((0, 2), keepdim=True), x.var(-1, False), x.var(0, correction=0)),
    "std": lambda F, x: (x.std(), F.std(x, 1, keepdim=True), x.std(False)),
    "norm": lambda F, x: (x.norm(), x.norm(1, 1), x.norm(3, (0, 1), True), x.norm(math.inf, -1), x.norm(dim=0)),
    "logsumexp": lambda F, x: (x.logsumexp(1), F.logsumexp(x * 100, (0, 2), True)),
    "extremes": lambda F, x: (x.argmax(1), x.argmin(), F.max(x, x[0] / 2), x.minimum(x.flip(0)), *x.max(2)),
    "topk": lambda F, x: (*x.topk(3), *F.topk(x, 2, 1, largest=False)),
    "logic": lambda F, x: ((x > 0) & (x < 1), ~(x > 0) | (x > 1), (x > 0) ^ (x > 1), (x > 1).any(1), (x > -2).all()),
    "where": lambda F, x: (F.where(x > 0, x, x[0] * 2), F.where(x > 0, 0.5, x), x.masked_fill(x[0] < 0, -math.inf)),
    "stack": lambda F, x: (F.stack([x, x * 2]), F.stack(x.unbind(1), -1), F.cat(x.split([1, 3], 1)[::-1], -2)),
    "repeat": lambda F, x: (x.repeat(2, 1, 3), x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x.repeat_interleave(2)),
    "roll": lambda F, x: (x.roll(2), x.roll(-1, 1), F.roll(x, (4, 5), (0, -1)), x.flip(0, 2), F.flip(x, [1])),
    "shapes": lambda F, x: (x.narrow(2, -3, 2), x[:1].squeeze(), x.unsqueeze(-2), x.unflatten(1, (2, -1)), x[0].t()),
    "triangles": lambda F, x: (x.tril(), F.triu(x, 1), x.tril(-2)),
    "einsum": lambda F, x: (
        F.einsum("bik,bjk->bij", x, x),
        F.einsum("abc,ab,c->a", x, x[..., 0], x[0, 0]),
        F.einsum("ij,kl->lj", x[0], x[1]),
        F.einsum("cba", x),
        F.outer(x[0, 0], x[1, :, 0]),
    ),
    "pad": lambda F, x: (F.pad(x, (1, 2)), F.pad(x, (-1, 2, 1, -2, 0, 1), value=3.0)),
    "pad_modes": lambda F, x: tuple(F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
    "lists": lambda F, x: (x[[2, 0]], x[:, [1, -1], [0, 0]], x[[0, 1], :, [1, 2]], x[0, :, [1, 2]], x[..., None, [3]]),
}


@pytest.mark.parametrize("name", RECORDABLE)
def test_like_pytorch_eagerly_and_recorded(name):
    function = RECORDABLE[name]
    assert_like_torch(function, normal(3, 4, 5, order=(1, 2, 0)))
    assert_like_torch(lambda F, x: trace(lambda x: function(F, x), x)(x), (3, 4, 5), theirs=function)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["var", "lists", "pad_modes"])
def test_like_pytorch_on_the_gpu(name):
    assert_like_torch(RECORDABLE[name], (3, 4, 5), dtypes=[np.float32], device="cuda")


def test_every_function_is_a_method_with_pytorchs_name():
    assert [name for name in METHODS if not (hasattr(torch, name) and callable(getattr(fastnn, name)))] == []


def test_picking_by_tensors():
    def pick(F, x, ids, rows):
        indexed = x[ids], x[:, ids], x[rows, :, ids], x[1:, ids, rows], x[None, ..., ids, 0], x[rows[0], :, ids]
        masked = x[x > 0], x[:, x[0, :, :, 0] > 0], x[x[:, 0, 0, 0] > 0, 1]
        along = (ids % 3).reshape(2, 1, 2, 1).expand(-1, 4, -1, 2)
        return *indexed, *masked, x.gather(1, along), F.index_select(x, -2, rows)

    assert_like_torch(pick, image(3, 4, 3, 2), IDS, ROWS)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: x[[2]],
        lambda x: x[[-3]],
        lambda x: x[[0], [3]],  # within the whole array, but not within its axis
        lambda x: x.gather(1, fastnn.tensor([[3]])),
        lambda x: x.index_select(0, fastnn.tensor([-1])),
        lambda x: x[[0], [0], [0]],
        lambda x: x[fastnn.tensor([True])],
        lambda x: fastnn.nn.functional.one_hot(fastnn.tensor([3]), 3),
    ],
)
def test_an_index_out_of_range_is_an_error(pick):
    with pytest.raises(IndexError):
        pick(fastnn.zeros(2, 3))


def test_ties_zeros_and_infinities():
    assert_like_torch(lambda F, x: (x.maximum(x.flip(1)), x.norm(dim=1), x.std(1), x.isinf(), x.isfinite()), TIES)
    values = np.array([[-np.inf, -np.inf], [np.inf, 0], [-np.inf, 1]])
    assert_like_torch(lambda F, x: (x.logsumexp(1), x.isnan(), x.isinf()), values, constant=[0])
    assert fastnn.tensor([-np.inf, 2, -np.inf, 2]).topk(4).indices.tolist() == [1, 3, 0, 2]


def test_whole_numbers_stay_whole():
    def arithmetic(F, x):
        return x // 3, x % -3, 7 // (x.abs() + 1), x.floor(), x.tril(), x.masked_fill(x > 0, 2.0), F.one_hot(x % 3)

    assert_like_torch(arithmetic, np.arange(-6, 6).reshape(3, 4) * (2**40 + 1))
    assert_like_torch(lambda F, x: (x // 0.3, x // -2), (20,), constant=[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.zeros(2, 3),
        lambda m: m.ones((2,), dtype=m.int32),
        lambda m: m.full((2,), 3),
        lambda m: m.full((), True),
        lambda m: m.full_like(m.arange(3), 2),
        lambda m: m.arange(2, -5, -2),
        lambda m: m.arange(0, 1, 0.25),
        lambda m: m.arange(0),
        lambda m: m.linspace(-1, 2, 7),
        lambda m: m.linspace(3, 9, 1),
        lambda m: m.eye(2, 3),
        lambda m: m.ones(2, dtype=m.float64).new_zeros(1, 2),
        lambda m: m.ones(2, 2).bool().triu(),
    ],
)
def test_constructors(make):
    np.testing.assert_array_equal(make(fastnn).numpy(), make(torch).numpy(), strict=True)


def test_random_constructors_follow_their_distributions_and_the_seed():
    from scipy import stats

    uniform, first, second = fastnn.rand(20000), fastnn.randn(20000), fastnn.randn(20000)
    assert stats.kstest(uniform.numpy(), "uniform").pvalue > 0.01
    assert stats.kstest(first.numpy(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(first.numpy(), second.numpy())[0, 1]) < 0.03
    assert set(fastnn.randint(-2, 3, (500,)).tolist()) == {-2, -1, 0, 1, 2}
    assert sorted(fastnn.randperm(50).tolist()) == list(range(50)) != fastnn.randperm(50).tolist()
    draws = fastnn.multinomial(fastnn.tensor([2.0, 0, 6]), 4000, replacement=True).numpy()
    np.testing.assert_allclose(np.bincount(draws) / 4000, [0.25, 0, 0.75], atol=0.03)
    assert sorted(fastnn.multinomial(fastnn.tensor([[2.0, 0, 6]]), 2)[0].tolist()) == [0, 2]
    fastnn.manual_seed(0)
    assert fastnn.equal(fastnn.rand(20000), uniform)


def test_dlpack_shares_memory_both_ways():
    theirs = torch.arange(6.0).reshape(2, 3).T
    ours = fastnn.from_dlpack(theirs)
    ours += 1
    torch.from_dlpack(ours).mul_(2)
    assert theirs.tolist() == ours.tolist() == [[2, 8], [4, 10], [6, 12]]
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(fastnn.ones(2, requires_grad=True))


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_dlpack_with_cupy():
    import cupy

    theirs = cupy.asarray(np.arange(6, dtype=np.float32))
    ours = fastnn.from_dlpack(theirs)
    ours += 1
    assert cupy.from_dlpack(ours).get().tolist() == theirs.get().tolist() == [1, 2, 3, 4, 5, 6]


def test_numbers_format_and_index():
    assert f"{fastnn.tensor(0.25):.1e} {fastnn.tensor(3)}" == "2.5e-01 3"
    assert "abc"[fastnn.tensor(1)] == "b"


def test_a_deep_copy_owns_its_values_and_keeps_ties():
    model = fastnn.nn.Sequential(fastnn.nn.Linear(2, 2), fastnn.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight and fastnn.equal(twin[0].weight, model[0].weight)
    twin[0].weight.data.zero_()
    assert model[0].weight.abs().sum() > 0
    with using(shapes_only=True):
        assert copy.deepcopy(fastnn.nn.Linear(2, 3)).weight.shape == (3, 2)


def test_masks_must_be_booleans():
    with pytest.raises(ShapeError, match="booleans"):
        fastnn.ones(2).masked_fill(fastnn.ones(2), 0)
    with pytest.raises(ShapeError, match="bool"):
        fastnn.ones(3) & 1
