"""Habits from PyTorch that a model recorded once would get wrong."""

import copy
import json

import numpy as np
import pytest

import fastnn
from fastnn import infer
from fastnn.config import own_code
from fastnn.errors import UserError
from fastnn.nn import registry
from tests.zoo.helpers import build, images

NET = """import random
import numpy as np
import fastnn
from fastnn import nn
import functools, itertools, types
seen, calls = [], 0
table = functools.cache(fastnn.ones)
class Net(nn.Module):
    def __init__(self):
        self.head = nn.Linear(64, 10)
        {}
    def forward(self, x):
        x = x.flatten(1)
        {}
        return self.head(x)
"""
STEPS = 6


def net(folder, made, done):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(NET.format(made, done))
    return {"file": str(folder / "net.py"), "class": "Net"}


def train(folder, made, done):
    """The log's losses."""
    steps = {"steps": STEPS, "log_every": 1, "eval_every": 3, "report": False}
    config = {"model": net(folder, made, done), "data": {"type": "digits"}, "device": "cpu", "train": steps}
    fastnn.train(config, out=folder / "run")
    return [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("made", "done", "message"),
    [
        ("self.a = [nn.Linear(64, 64)]", "x = self.a[0](x)", r"Net\.a is a plain list.*ModuleList"),
        ("self.a = {'b': (nn.Linear(64, 64),)}", "x = self.a['b'][0](x)", r"Net\.a is a plain dict"),
        ("self.a = [nn.Parameter(fastnn.ones(64))]", "x = x * self.a[0]", r"Net\.a is a plain list"),
        ("self.a = fastnn.ones(64, requires_grad=True)", "x = x * self.a", r"plain Tensor.*nn\.Parameter"),
        ("", "x = nn.Linear(64, 64)(x)", r"shape \(64, 64\) that would be neither trained nor saved"),
        ("self.register_buffer('a', fastnn.zeros(1))", "self.a = self.a + 1", r"self\.a\.copy_"),
        ("self.register_buffer('a', fastnn.zeros(1))", "if self.training: self.a = self.a + 1", r"self\.a\.copy_"),
    ],
)
def test_weights_and_buffers_that_would_be_lost_are_refused(made, done, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path, made, done)


def test_an_own_layer_is_checked_too(tmp_path, monkeypatch):
    net(tmp_path, "self.a = [nn.Linear(64, 64)]", "")
    monkeypatch.setitem(registry.LAYERS, "net", own_code.load_file(tmp_path / "net.py").Net)
    monkeypatch.setitem(registry.INFERRED, "net", {})
    with pytest.raises(UserError, match=r"Net\.a is a plain list"):
        build(images(), file=str(tmp_path / "net.py"), layers=["net"])


@pytest.mark.parametrize(
    ("made", "done"),
    [
        ("self.mask = None", "if self.mask is None: self.mask = fastnn.ones(64)\n        x = x * self.mask"),
        ("", "self.last = x"),
        (
            "self.cache = {}",
            "if 64 not in self.cache: self.cache[64] = fastnn.ones(64)\n        x = x * self.cache[64]",
        ),
        ("self.size = 0", "if self.size < 64: self.size, self.a = 64, fastnn.ones(64)\n        x = x * self.a"),
        ("", "x = x * table(64)"),
        ("self.also = [self.head, nn.ReLU()]", ""),
        ("self.register_buffer('a', fastnn.zeros(1))", "self.a += 1"),
    ],
)
def test_harmless_habits_are_still_recorded_and_change_nothing(made, done, tmp_path, caplog):
    assert train(tmp_path / "a", made, done) == train(tmp_path / "b", "", "")
    assert "eagerly" not in caplog.text
    model = infer.load(tmp_path / "a/run", device="cpu", trust_code=True).model
    assert model(fastnn.ones(1, 64)).shape == (1, 10)


def test_a_counter_counts_each_step_in_training_and_for_evaluation(tmp_path, caplog):
    count = "if self.training: self.a += 1\n        x = x * (1 + self.a)"
    as_buffer = train(tmp_path / "a", "self.register_buffer('a', fastnn.zeros(1))", count)
    assert train(tmp_path / "b", "self.a = 0", count) == pytest.approx(as_buffer, rel=1e-6)
    assert "it changes the number Net.a" in caplog.text


@pytest.mark.parametrize(
    ("made", "counted", "count", "name"),
    [
        ("self.a = {'n': 0}", "self.a['n'] += 1", "self.a['n']", "Net.a['n']"),
        ("self.a = []", "self.a.append(None)", "len(self.a)", "Net.a[1]"),
        ("self.a = types.SimpleNamespace(b=[0])", "self.a.b[0] += 1", "self.a.b[0]", "SimpleNamespace.b[0]"),
        ("self.a = np.zeros(1)", "self.a += 1", "float(self.a[0])", "Net.a"),
        ("globals().update(calls=0)", "globals()['calls'] += 1", "calls", "calls"),
        ("Net.a = 0", "Net.a += 1", "Net.a", "Net.a"),
    ],
)
def test_a_counter_anywhere_trains_as_it_would_eagerly(made, counted, count, name, tmp_path, caplog):
    """It matters only from the third step on, so two recordings alone would not show it."""
    uses = "\n        x = x * (1 + ({} > 2))"
    right = train(
        tmp_path / "a", "self.register_buffer('a', fastnn.zeros(1))", "self.a += self.training" + uses.format("self.a")
    )
    assert "eagerly" not in caplog.text
    assert train(tmp_path / "b", made, f"if self.training: {counted}" + uses.format(count)) == pytest.approx(
        right, rel=1e-5
    )
    assert "eagerly" in caplog.text and name in caplog.text


def test_a_cache_of_the_first_batch_is_not_taken_for_a_constant(tmp_path, caplog):
    train(tmp_path, "self.a = {}", "x = x - self.a.setdefault('mean', x.mean().detach())")
    assert "keeps a tensor from one call for the next, in Net.a['mean']" in caplog.text


@pytest.mark.parametrize(
    ("made", "draw"),
    [("", "random.random()"), ("", "np.random.rand()"), ("self.a = np.random.default_rng(0)", "self.a.random()")],
)
def test_a_draw_on_the_host_is_made_at_every_step(made, draw, tmp_path, caplog):
    train(tmp_path, made, f"x = x * {draw}\n        seen.append(self.training)")
    assert sum(own_code.load_file(tmp_path / "net.py").seen) >= STEPS
    assert "use fastnn.rand" in caplog.text


def test_a_copy_of_a_watched_model_runs_on_its_own_weights(tmp_path):
    model = build(images(), **net(tmp_path, "", ""))
    twin = copy.deepcopy(model)
    with fastnn.no_grad():
        twin.head.weight.zero_()
    np.testing.assert_array_equal(twin(fastnn.ones(1, 64)).numpy()[0], twin.head.bias.numpy())
