"""Each optimizer against PyTorch's, or against its definition."""

import numpy as np
import pytest
import torch

import fastnn
from fastnn import optim
from tests.ops.reference import normal

SHAPES = [(6, 4), (3, 50), (6, 4), (5,)]

LIKE_PYTORCH = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3}),
    ("AdamW", {"lr": 0.1, "betas": (0.0, 0.9)}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3}),
    ("RAdam", {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {"rho": 0.8, "eps": 1e-2, "weight_decay": 0.1}),
]


def descend(package, make, shapes=SHAPES, dtype=np.float64, steps=10, **placement):
    """The weights after steps on fixed gradients. The last parameter has its own rate."""
    weights = [package.tensor(normal(*shape).astype(dtype), requires_grad=True, **placement) for shape in shapes]
    optimizer = make([{"params": weights[:-1]}, {"params": weights[-1], "lr": 0.03}])
    for step in range(steps):
        for weight in weights:
            weight.grad = package.tensor(normal(*weight.shape, seed=step + 1).astype(dtype), **placement)
        optimizer.step()
    return np.concatenate([weight.detach().numpy().ravel() for weight in weights])


@pytest.mark.parametrize(("name", "options"), LIKE_PYTORCH)
def test_like_pytorch(name, options):
    expected = descend(torch, lambda groups: getattr(torch.optim, name)(groups, **options))
    for dtype, tolerance in [(np.float64, 1e-11), (np.float32, 2e-6)]:
        found = descend(fastnn, lambda groups: getattr(optim, name)(groups, **options), dtype=dtype)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def lookahead(groups):
    return optim.Lookahead(optim.Lion(groups, 0.1, weight_decay=0.1), 3)


ON_THE_GPU = {
    **{name: lambda groups, n=name, o=options: getattr(optim, n)(groups, **o) for name, options in LIKE_PYTORCH},
    "Muon": lambda groups: optim.Muon(groups, 0.1),
    "Lookahead(Lion)": lookahead,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_THE_GPU)
def test_the_gpu_like_the_cpu(name):
    found = descend(fastnn, ON_THE_GPU[name], dtype=np.float32, device="cuda")
    np.testing.assert_allclose(found, descend(fastnn, ON_THE_GPU[name]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}])
def test_muon_like_pytorch_when_that_keeps_its_digits(options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    ours, theirs = (
        descend(package, lambda groups, p=package: p.optim.Muon(groups, 0.1, **options), SHAPES[:3])
        for package in (fastnn, torch)
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)


def test_muon_takes_filters_as_rows_and_leaves_vectors_to_adamw():
    def muon(shapes):
        return descend(fastnn, lambda groups: optim.Muon(groups, 0.1), shapes)

    np.testing.assert_allclose(muon([(4, 2, 3, 3), (5,)]), muon([(4, 18), (5,)]))
    adamw = descend(torch, lambda groups: torch.optim.AdamW(groups, 0.1, (0.9, 0.95), weight_decay=0.1), [(1, 7), (5,)])
    np.testing.assert_allclose(muon([(1, 7), (5,)]), adamw)


def test_lion_and_lookahead_follow_their_definitions():
    fast, slow, mean = normal(6, 4), normal(6, 4), 0
    for step in range(1, 11):
        g = normal(6, 4, seed=step)
        fast = fast * (1 - 0.1 * 0.1) - 0.1 * np.sign(0.9 * mean + 0.1 * g)
        mean = 0.99 * mean + 0.01 * g
        if step % 3 == 0:
            fast = slow = (slow + fast) / 2
    np.testing.assert_allclose(descend(fastnn, lookahead)[:24], fast.ravel())


def test_lookahead_starts_from_weights_loaded_after_it_was_made():
    weight = fastnn.zeros(1, requires_grad=True)
    optimizer = optim.Lookahead(optim.SGD([weight], 1), k=1)
    weight.data.fill_(10)
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == 9.5


@pytest.mark.parametrize("make", [optim.AdamW, optim.Muon])
def test_a_parameter_without_a_gradient_stays_put(make):
    used, unused = (fastnn.ones(2, 2, requires_grad=True) for _ in range(2))
    optimizer = make([used, unused], 0.1)
    (used + unused).sum().backward()
    optimizer.step()
    before = unused.numpy()
    unused.grad = None
    optimizer.step()
    assert np.array_equal(unused.numpy(), before) and not np.array_equal(used.numpy(), before)


def test_refusals():
    model = fastnn.nn.Linear(2, 2)
    with pytest.raises(NotImplementedError, match="amsgrad"):
        optim.Adam(model.parameters(), amsgrad=True)
    with pytest.raises(TypeError, match="no argument `momentum`"):
        optim.AdamW(model.parameters(), momentum=0.9)
    optimizer = optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    with pytest.raises(NotImplementedError, match="second optimizer"):
        optimizer.add_param_group({"params": fastnn.ones(1, requires_grad=True)})
    model.double()
    with pytest.raises(RuntimeError, match=r"model.to\(...\) first"):
        optimizer.step()


def test_state_is_live_and_takes_what_is_assigned_to_it():
    def run(package):
        first, second = (package.ones(2, requires_grad=True) for _ in range(2))
        optimizer = package.optim.SGD([first], 0.1, momentum=0.5)
        optimizer.add_param_group({"params": second, "lr": 0.3})
        assert not optimizer.state
        for step in range(3):
            optimizer.step(lambda: (first * second).sum().backward())
            optimizer.state[first]["momentum_buffer"] = optimizer.state[second]["momentum_buffer"] * step
        return first.tolist() + second.tolist()

    np.testing.assert_allclose(run(fastnn), run(torch), 1e-6)


def test_a_model_may_be_converted_before_the_first_step():
    model = fastnn.nn.Linear(1, 1, bias=False)
    optimizer, before = optim.SGD(model.parameters(), 1), model.weight.item()
    model.double().weight.sum().backward()
    optimizer.step()
    assert model.weight.item() == before - 1
