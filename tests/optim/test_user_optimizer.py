"""A user's own optimizer in a run, and the settings that depend on the model's graph."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import fastnn
from fastnn import nn
from fastnn.config import validate
from fastnn.errors import UserError
from fastnn.optim.settings import OptimizerSettings, build_optimizer
from fastnn.step.trace import trace
from fastnn.trainer.assemble import assemble
from fastnn.trainer.settings import RunConfig
from tests.trainer.support import own_model, resume, table_config, train

SOURCE = """
import fastnn

class Momentum(fastnn.optim.Optimizer):
    def __init__(self, params, lr=0.1, momentum: float = 0.0, weight_decay=0.5):
        super().__init__(params, dict(lr=lr, momentum=momentum, weight_decay=weight_decay))

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", fastnn.zeros_like(p))
                velocity.mul_(group["momentum"]).add_(p.grad + group["weight_decay"] * p)
                p.data = p.data - group["lr"] * velocity

class Forgetful(Momentum):
    calls = 0

    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["momentum"] = group["momentum"] / 2 + 1 / (1 + self.calls)
            for p in group["params"]:
                recent = self.state[p]["recent"] = [*self.state[p].get("recent", [])[-2:], p.grad.clone()]
                p.grad = sum(recent)
        super().step()

class Signed(fastnn.optim.AdamW):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.sign_()
        super().step()

class Wrapper(fastnn.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, dict(lr=lr))
        self.inner = fastnn.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()

class Broken(Momentum):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["missing"]

class Hoarder(Momentum):
    def step(self):
        self.seen = {p: p.grad for group in self.param_groups for p in group["params"]}
"""


def config_with(folder, name, **options):
    (folder / "mine.py").write_text(SOURCE)
    config = table_config(folder, steps=6, clip_norm=0.5, ema_decay=0.5) | {"schedule": {"type": "cosine"}}
    return config | {"optimizer": {"file": str(folder / "mine.py"), "class": name, **options}}


def last_state(run):
    checkpoint = max((run / "checkpoints").glob("step-*"))
    return load_file(checkpoint / "model.safetensors"), load_file(checkpoint / "optimizer.safetensors")


def test_it_gets_the_schedule_clipping_groups_and_its_own_defaults(tmp_path, device):
    config = config_with(tmp_path, "Momentum", momentum=0.9) | {"device": device, "precision": "fp32"}
    train(tmp_path / "own", config=config)
    train(
        tmp_path / "ours",
        config=config | {"optimizer": {"type": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.5}},
    )
    for name, expected in last_state(tmp_path / "ours")[0].items():
        np.testing.assert_allclose(last_state(tmp_path / "own")[0][name], expected, atol=1e-6)


@pytest.mark.parametrize(("name", "options"), [("Forgetful", {"lookahead": {"k": 2}}), ("Signed", {}), ("Wrapper", {})])
def test_it_resumes_exactly(tmp_path, name, options):
    config = config_with(tmp_path, name, **options)
    train(tmp_path / "whole", config=config)
    train(tmp_path / "broken", config=config, stop_after=3)
    with pytest.raises(UserError, match="trust"):
        resume(tmp_path / "broken")
    resume(tmp_path / "broken", trust_code=True)
    np.testing.assert_equal(last_state(tmp_path / "broken"), last_state(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("Momentum", {"momentun": 1}, "Did you mean `momentum`"),
        ("Wrapper", {"weight_decay": 0.1}, "no argument `weight_decay`"),
        ("Broken", {}, r"mine.py, line \d+: KeyError"),
        ("Hoarder", {}, r"self.state\[parameter\]"),
    ],
)
def test_mistakes_are_named(tmp_path, name, options, words):
    with pytest.raises(UserError, match=words):
        train(tmp_path / "run", config=config_with(tmp_path, name, **options))


def by_name(model, optimizer, key):
    found = {each: group[key] for group in optimizer.param_groups for each in group["params"]}
    return {name: found[each] for name, each in model.named_parameters()}


def assembled(config):
    setup = assemble(validate(RunConfig, config))
    setup.batches.close()
    return setup.model, setup.optimizer


def test_muon_finds_heads_that_were_declared_first(tmp_path):
    source = """
class Net(nn.Module):
    def __init__(self):
        self.head, self.other_head, self.last, self.first = (nn.Linear(3, n) for n in (2, 2, 3, 3))

    def forward(self, x):
        h = self.first(x)
        h = h + self.last(h.relu())
        return self.head(h) + h @ self.other_head.weight.T
"""
    config = table_config(tmp_path) | {"model": own_model(tmp_path, source), "optimizer": {"type": "muon"}}
    assert [name for name, used in by_name(*assembled(config), "use_muon").items() if used] == [
        "last.weight",
        "first.weight",
    ]


def test_layer_decay_counts_a_transformers_layers_as_beit_does():
    model = {"name": "vit-tiny", "patch": 4, "depth": 2, "heads": 2, "width": 8}
    optimizer = {"lr": 1, "layer_decay": 0.5}
    rates = by_name(
        *assembled({"device": "cpu", "model": model, "data": {"type": "digits"}, "optimizer": optimizer}), "lr"
    )
    for name, rate in rates.items():
        top = name.split(".")[0]
        assert rate == (
            {"0": 0.25, "1": 0.5}[name.split(".")[1]] if top == "blocks" else 1 if top in ("norm", "head") else 0.125
        ), name


def block():
    return nn.Sequential({"up": nn.Linear(2, 2, False), "down": nn.Linear(2, 2, False)})


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 2, False), nn.LayerNorm(2, bias=False), nn.Linear(2, 2, False)), [1, 1, 0]),
        (lambda: nn.Sequential({"a": nn.Linear(2, 2), "b": block()}), [2, 2, 1, 0]),
        (lambda: nn.Sequential(nn.Sequential(block(), block()), nn.Linear(2, 2, False)), [2, 2, 1, 1, 0]),
    ],
)
def test_layer_decay_on_other_shapes_of_model(make, expected):
    model, settings = make(), validate(OptimizerSettings, {"type": "sgd", "lr": 1, "layer_decay": 0.5})
    optimizer = build_optimizer(settings, model.named_parameters(), lambda: trace(model, fastnn.ones(1, 2)))
    assert list(by_name(model, optimizer, "lr").values()) == [0.5**each for each in expected]
