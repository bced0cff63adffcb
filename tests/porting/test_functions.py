"""The rarer functions and layers, against PyTorch, with their gradients."""

import numpy as np
import pytest
import torch

import fastnn
from fastnn import nn
from fastnn.step.trace import trace
from tests.ops.reference import assert_like_torch, normal


def volume(x):
    return x.reshape(1, 2, 3, 5, 6)


def log_probs(F, x):
    D, flat = F.package.distributions, x.flatten(1)[:, :4]
    pairs = [
        (D.Bernoulli(logits=flat), D.Bernoulli(flat.cos().sigmoid())),
        (D.Categorical(flat.exp()), D.Categorical(logits=flat.sin())),
    ]
    uniform = D.Uniform(-flat.exp(), 2.0)
    terms = [each for p, q in pairs for each in (D.kl_divergence(p, q), p.entropy())]
    return *terms, pairs[0][0].log_prob((flat > 0).to(x.dtype)), uniform.log_prob(flat * 0), uniform.entropy()


FUNCTIONS = {
    "ceil_mode": lambda F, x: (
        F.max_pool2d(x, 2, ceil_mode=True),
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (2, 3), 2, (0, 1), True, count_include_pad=False),
        F.avg_pool2d(x, 3, 2, 1, True, divisor_override=4),
    ),
    "indices": lambda F, x: (
        *F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        *F.max_pool1d(x[0], 2, return_indices=True),
        *F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        *F.adaptive_max_pool2d(x, 1, return_indices=True),
    ),
    "one_sample": lambda F, x: (
        F.adaptive_avg_pool2d(x[0], (None, 2)),
        F.avg_pool1d(x[0, 0], 2),
        F.conv2d(x[0], x[..., :2, :2]),
        F.conv_transpose1d(x[0, 0], x[0].transpose(0, 1)),
        F.unfold(x[0], 2),
    ),
    "no_dimensions": lambda F, x: (
        x.sum().softmax(0),
        x.sum().cumsum(-1),
        *x.sum().sort(),
        *x.sum().max(0),
        x.sum().norm(),
    ),
    "volumes": lambda F, x: (
        F.conv3d(volume(x), x[..., :2, :2].reshape(1, 2, 3, 2, 2), x[0, 0, 0, :1], (2, 1, 2), 1),
        F.conv3d(volume(x), x[..., :2, :2].reshape(2, 1, 3, 2, 2)[:, :, :2], None, 1, "same", (2, 2, 2), 2),
        *F.max_pool3d(volume(x), 2, ceil_mode=True, return_indices=True),
        F.avg_pool3d(volume(x), (3, 2, 2), 2, 1, count_include_pad=False),
        F.adaptive_avg_pool3d(volume(x), (2, None, 4)),
    ),
    "warps": lambda F, x: (
        F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], [2, 3, 4, 3], False), align_corners=False),
        F.grid_sample(x, x[..., :2], padding_mode="border", align_corners=True),
        F.pixel_unshuffle(x[:, :, :4], 2),
    ),
    "activations": lambda F, x: (
        F.celu(x, 0.5),
        F.threshold(x, 0.1, 2),
        F.softsign(x),
        F.softshrink(x),
        F.tanhshrink(x),
    ),
    "inverses": lambda F, x: (
        *(f(x.sin() * 0.9) for f in (F.asin, F.acos, F.atanh, F.erfinv, F.tan)),
        x.atan(),
        x.asinh(),
    ),
    "others": lambda F, x: (
        x.sinh(),
        x.cosh(),
        x.exp().log10(),
        x.logaddexp(x.flip(0)),
        x.fmod(0.7),
        x.renorm(2, 1, 7),
    ),
    "bits": lambda F, x: ((n := (x * 50).long()) & 12, n | n.flip(0), ~n ^ 5, n >> 2),
    "statistics": lambda F, x: (x[0, 0].cov(), x[0, 0].corrcoef(), x.detach().histc(4, -1, 2), F.pdist(x[0, 0])),
    "matrices": lambda F, x: (
        F.kron(x[0, 0], x[1, 1, :2]),
        F.block_diag(x[0, 0], x[1, 1, 0]),
        F.tensordot(x[0], x[1].T, 1),
    ),
    "einsum": lambda F, x: (F.einsum("...ij,...kj", x, x[:1]), F.einsum("aii->i", x[0, ..., :5])),
    "foreach": lambda F, x: tuple(F._foreach_addcmul(F._foreach_mul([*x], [2, 3]), [*x], [*x], value=0.5)),
    "cosine": lambda F, x: F.cosine_similarity(x[:1], x[:, :1]),
    "losses": lambda F, x: (
        F.hinge_embedding_loss(x[0], x[1].detach().sign()),
        F.soft_margin_loss(x[0], x[1].detach().sign()),
        F.multilabel_soft_margin_loss(x[0, 0], (x[1, 0] > 0).to(x.dtype)),
    ),
    "bags": lambda F, x: tuple(
        F.embedding_bag(F.tensor([1, 4, 0, 1, 3]), x[0, 0], F.tensor([0, 3, 3]), mode=mode, padding_idx=0)
        for mode in ("sum", "mean", "max")
    ),
    "distributions": log_probs,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_like_pytorch_when_recorded(name):
    function = FUNCTIONS[name]
    assert_like_torch(
        lambda F, x: trace(lambda x: function(F, x), x)(x), (2, 3, 5, 6), theirs=function, dtypes=[np.float64]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ceil_mode", "indices", "volumes", "warps"])
def test_like_pytorch_on_the_gpu(name):
    assert_like_torch(FUNCTIONS[name], (2, 3, 5, 6), dtypes=[np.float32], device="cuda")


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell"])
def test_cells(name):
    theirs, ours = getattr(torch.nn, name)(3, 4, dtype=torch.float64), getattr(nn, name)(3, 4, dtype=fastnn.float64)
    ours.load_state_dict({key: each.numpy() for key, each in theirs.state_dict().items()})
    assert_like_torch(
        lambda F, x: ours(x, ours(x)), (2, 3), theirs=lambda F, x: theirs(x, theirs(x)), dtypes=[np.float64]
    )


def test_samples_follow_their_distributions():
    D, count = fastnn.distributions, (4000,)
    draws = D.Categorical(fastnn.tensor([[1.0, 0, 3], [0, 1, 0]])).sample(count)
    np.testing.assert_allclose(draws.float().mean(0), [1.5, 1], atol=0.05)
    np.testing.assert_allclose(fastnn.std_mean(D.Normal(2.0, 3.0).sample(count)), [3, 2], atol=0.15)
    np.testing.assert_allclose(D.Bernoulli(0.2).sample(count).mean(), 0.2, atol=0.03)
    hard = nn.functional.gumbel_softmax(fastnn.tensor([1.0, 3]).log().expand(4000, 2), hard=True)
    assert hard.unique().tolist() == [0, 1] and abs(hard[:, 1].mean() - 0.75) < 0.03


def test_numpy_takes_a_tensor_and_its_numbers_leave_one_a_tensor():
    x = fastnn.tensor(normal(3))
    np.testing.assert_allclose(np.exp(x), x.exp())
    assert isinstance(np.float32(2) * x, fastnn.Tensor)


def test_containers():
    layers = nn.Sequential(nn.ReLU(), nn.Tanh()) + nn.Sequential(nn.Linear(1, 1))
    layers.insert(0, layers.pop(-1))
    assert [type(each).__name__ for each in layers] == ["Linear", "ReLU", "Tanh"]
    layers.scales = nn.ParameterDict({"a": fastnn.ones(1)})
    layers.scales.cache = nn.Buffer(fastnn.ones(1), persistent=False)
    assert list(layers.state_dict()) == ["0.weight", "0.bias", "scales.a"] and len([*layers.buffers()]) == 1
