"""The `optimizer:` block, and what it builds inside a replayed training step."""

from typing import get_args

import numpy as np
import pytest

import fastnn
from fastnn import nn
from fastnn.config import validate
from fastnn.errors import UserError
from fastnn.nn.objective import LossSettings, ValueObjective
from fastnn.optim import EMA
from fastnn.optim.settings import OptimizerSettings, build_optimizer
from fastnn.step.options import Compute
from fastnn.step.train import TrainStep
from tests.cuda.steps import FixedBatches
from tests.ops.reference import normal

TYPES = [each.model_fields["type"].default for each in get_args(get_args(OptimizerSettings)[0])]
TYPES.remove("python")
EVERYTHING = {"type": "muon", "lr": 0.05, "lookahead": {"k": 2}, "clip_value": 0.05}


def optimizer_for(model, **settings):
    return build_optimizer(validate(OptimizerSettings, settings), model.named_parameters())


def options_by_name(model, keys, **settings):
    groups = optimizer_for(model, **settings).param_groups
    found = {each: tuple(group[key] for key in keys) for group in groups for each in group["params"]}
    return {name: found.get(each) for name, each in model.named_parameters()}


def layered():
    names = {"embed": nn.Embedding(4, 4), "body": nn.Linear(4, 4), "norm": nn.LayerNorm((2, 4), bias=False)}
    return nn.Sequential({**names, "head": nn.Linear(4, 2)})


def test_groups_by_pattern_and_no_decay_on_norms_and_biases():
    model = layered()
    model.embed.requires_grad_(False)
    groups = [{"match": "head.bias", "lr": 4, "weight_decay": 0.25}, {"match": ["head", "e*"], "lr_scale": 0.5}]
    assert options_by_name(model, ["lr", "weight_decay"], type="adamw", lr=1, weight_decay=0.5, groups=groups) == {
        "embed.weight": None,
        "body.weight": (1, 0.5),
        "body.bias": (1, 0),
        "norm.weight": (1, 0),
        "head.weight": (0.5, 0.5),
        "head.bias": (4, 0.25),
    }
    assert set(options_by_name(layered(), ["weight_decay"], type="adamw", decay_all=True).values()) == {(0.01,)}


@pytest.mark.parametrize(("adamw", "expected"), [(None, ["body.weight"]), ("body", ["head.weight"])])
def test_muon_leaves_embeddings_and_the_head_to_adamw(adamw, expected):
    uses = options_by_name(layered(), ["use_muon"], type="muon", adamw=adamw)
    assert [name for name, (used,) in uses.items() if used] == expected


@pytest.mark.parametrize(
    ("settings", "key", "words"),
    [
        ({"groups": [{"match": "haed"}]}, ("groups", 0, "match"), "nearest names are head"),
        ({"groups": [{"match": "*"}, {"match": "head"}]}, ("groups", 1, "match"), "put it before"),
        ({"nesterov": True}, (), "needs momentum"),
    ],
)
def test_a_wrong_block_names_its_key(settings, key, words):
    with pytest.raises(UserError, match=words) as caught:
        optimizer_for(layered(), type="sgd", **settings)
    assert caught.value.key == ("optimizer", *key)


class Run:
    """A regression on two batches in turn. With `spoiled`, the second has a NaN."""

    def __init__(self, device="cpu", spoiled=False, precision="fp32", **settings):
        fastnn.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
        x = np.stack([normal(16, 8)] * 2).astype(np.float32)
        y = x.sum(2, keepdims=True)
        y[1, 0] += np.nan if spoiled else 0
        self.optimizer, objective = optimizer_for(self.model, **settings), ValueObjective(LossSettings())
        self.ema = EMA(self.model.state_dict(), 0.6, self.optimizer)
        parts = self.optimizer, FixedBatches(device, x, y), Compute(precision)
        self.step = TrainStep(lambda x, y: objective(self.model(x), y)[:2], *parts, after_update=self.ema.update)

    def tensors(self):
        averages = {f"average {name}": each for name, each in self.ema.state_tensors().items()}
        return self.model.state_dict() | self.optimizer.state_tensors() | averages

    def after(self, steps):
        for _ in range(steps):
            self.step.run()
        return {name: each.numpy() for name, each in self.tensors().items() if name != "control"}


@pytest.mark.parametrize("name", TYPES)
def test_every_optimizer_learns_skips_bad_steps_and_has_all_its_state_in_tensors(name):
    settings = {"type": name, "lr": 1.0 if name == "adadelta" else 0.02, "lookahead": {"k": 2}, "clip_value": 5}
    whole, first, resumed = (Run(**settings) for _ in range(3))
    expected = whole.after(8)
    records = whole.step.collect()()
    assert records[-1].loss < records[0].loss
    np.testing.assert_equal(Run(spoiled=True, **settings).after(16), expected)
    first.after(3)
    with fastnn.no_grad():
        for key, tensor in resumed.tensors().items():
            tensor.copy_(first.tensors()[key])
    resumed.step.seek(3)
    np.testing.assert_equal(resumed.after(5), expected)


@pytest.mark.gpu
def test_muon_lookahead_clipping_and_ema_in_one_graph():
    expected, run = Run(**EVERYTHING).after(4), Run("cuda", spoiled=True, precision="bf16", **EVERYTHING)
    start, found = run.after(0), run.after(8)
    for name in ("0.weight", "average 0.weight", "2.weight"):
        assert np.linalg.norm(found[name] - expected[name]) < 0.25 * np.linalg.norm(start[name] - expected[name])
    flat = run.optimizer.flat
    assert fastnn.equal(fastnn.Tensor(flat.half_values), fastnn.Tensor(flat.values).bfloat16())


def test_clipping_by_value_acts_on_the_mean_gradient():
    def first_move(**settings):
        run = Run(type="sgd", lr=1, **settings)
        return run.after(0)["0.weight"] - run.after(1)["0.weight"]

    free = first_move()
    assert np.abs(free).min() < 0.1 < np.abs(free).max()
    np.testing.assert_allclose(first_move(clip_value=0.1), free.clip(-0.1, 0.1), atol=1e-6)


def test_the_average_starts_as_a_plain_mean_and_can_be_swapped_in():
    model = nn.BatchNorm1d(1)
    ema, seen = EMA(model.state_dict(), 0.75), []
    for value in (4.0, 8.0, 0.0, 4.0, 8.0):
        model.weight.data.fill_(value), model.running_mean.fill_(value)
        ema.update()
        seen.append(ema.state_dict()["weight"].item())
    assert seen == pytest.approx([4, 6, 4, 4, 5])
    with ema.swapped():
        assert [model.weight.item(), model.running_mean.item()] == pytest.approx([5, 5])
    assert [model.weight.item(), model.running_mean.item()] == [8, 8]


def test_random_tensors_change_every_replayed_step(device):
    weight = fastnn.zeros(2, 4, device=device, requires_grad=True)
    batches = FixedBatches(device, np.zeros((2, 2, 4), np.float32))

    def loss(x):
        return (weight * fastnn.randn_like(x)).sum(), x.new_ones(())

    step, drawn = TrainStep(loss, fastnn.optim.SGD([weight]), batches, Compute()), []
    for number in (0, 1, 2, 1):
        step.seek(number)
        step.run()
        drawn.append(weight.grad.numpy().tobytes())
    assert len(set(drawn)) == 3 and drawn[3] == drawn[1]
