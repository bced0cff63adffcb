"""Initialisers, gradient clipping, and saving and loading."""

import numpy as np
import pytest
import torch
from scipy import stats

import fastnn
from fastnn import nn
from tests.ops.reference import normal


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("kaiming_uniform_", {"a": 2.0}),
        ("xavier_normal_", {"gain": 3.0}),
        ("xavier_uniform_", {}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 1.0, "a": 0.0, "b": 3.0}),
        ("trunc_normal_", {"a": 3.0, "b": 50.0}),
        ("orthogonal_", {"gain": 2.0}),
    ],
)
def test_initialisers_draw_from_pytorchs_distributions(name, options):
    torch.manual_seed(0)
    ours = getattr(nn.init, name)(nn.Conv2d(20, 50, 3).weight, **options).numpy()
    theirs = getattr(torch.nn.init, name)(torch.empty(ours.shape, dtype=torch.float64), **options).numpy()
    assert stats.ks_2samp(ours.ravel(), theirs.ravel()).pvalue > 0.001


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_orthogonal(shape):
    singular_values = np.linalg.svdvals(nn.init.orthogonal_(fastnn.empty(shape)).numpy())
    np.testing.assert_allclose(singular_values, 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("clip_grad_norm_", (1.0,)),
        ("clip_grad_norm_", (100.0,)),
        ("clip_grad_norm_", (0.5, "inf")),
        ("clip_grad_value_", (0.5,)),
    ],
)
def test_clipping(name, arguments):
    results = []
    for package in (fastnn, torch):
        parameters = [package.zeros(3, 4, dtype=package.float64, requires_grad=True) for _ in range(3)]
        for seed, parameter in enumerate(parameters[:2]):
            parameter.grad = package.tensor(normal(3, 4, seed=seed))
        norm = getattr(package.nn.utils, name)(parameters, *arguments)
        results.append([0 if norm is None else norm.item(), *np.ravel([each.grad.numpy() for each in parameters[:2]])])
    np.testing.assert_allclose(*results)


def test_a_plain_loop_resumes_exactly(tmp_path):
    def start():
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
        optimizer = fastnn.optim.Lookahead(fastnn.optim.AdamW(model.parameters(), 0.1), k=2)
        return {"model": model, "optimizer": optimizer, "schedule": fastnn.optim.lr_scheduler.StepLR(optimizer, 2)}

    def train(model, optimizer, schedule):
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()
            schedule.step()
        return {name: each.numpy() for name, each in model.state_dict().items()}

    x, first, second, path = fastnn.randn(2, 2, 4, 4), start(), start(), tmp_path / "state.safetensors"
    train(**first)
    fastnn.save({name: part.state_dict() for name, part in first.items()}, path)
    for name, state in fastnn.load(path).items():
        second[name].load_state_dict(state)
    np.testing.assert_equal(train(**second), train(**first))


def test_a_refused_save_keeps_the_old_file_and_pickles_are_not_read(tmp_path):
    path = tmp_path / "state"
    fastnn.save({3: (None, "text", [1.5])}, path)
    with pytest.raises(TypeError, match="state_dict"):
        fastnn.save(nn.Linear(1, 1), path)
    assert fastnn.load(path) == fastnn.load(path, weights_only=True) == {3: (None, "text", [1.5])}
    torch.save({}, path)
    with pytest.raises(ValueError, match="pickles are never read"):
        fastnn.load(path, weights_only=False)
