"""The arithmetic of one training step."""

import math

import numpy as np
import pytest
import torch

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.core import arrays
from fastnn.core.backend import get_backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor, apply
from fastnn.ops.clock import StepTable
from fastnn.ops.cross_entropy import CrossEntropy
from fastnn.ops.update import Control
from fastnn.step import train
from fastnn.step.options import Compute
from fastnn.step.train import TrainStep

GENERATOR = np.random.default_rng(0)
X, Y = GENERATOR.normal(size=(7, 4)).astype(np.float32), np.array([-100, -100, -100, 2, 0, -100, 1])


class ListedBatches:
    """`batches(step)` gives that step's arrays."""

    first_sample = 0

    def __init__(self, batches, device):
        self.specs = {
            name: Spec(each.shape, each.dtype) for name, each in zip(("input", "target"), batches(0), strict=True)
        }
        places = range(len(self.specs))
        self.tables = [StepTable(get_backend(device), lambda step, at=at: batches(step)[at], 8) for at in places]

    def prepare(self, step):
        for table in self.tables:
            table.prepare(step)

    def batch(self, key):
        return {name: Tensor(table.read(key)) for name, table in zip(self.specs, self.tables, strict=True)}


def mlp(dropout=0.0):
    fastnn.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


def step_of(model, batches=lambda step: (X, Y), device="cpu", compute=None, optimizer=fastnn.optim.SGD, **options):
    def loss(x, y):
        return apply(CrossEntropy(), model(x), y)

    made = optimizer(model.to(device).parameters(), lr=0.1)
    return TrainStep(loss, made, ListedBatches(batches, device), compute or Compute(), **options)


def run(step, count):
    for _ in range(count):
        step.run()
    return step.collect()()


def weights(step):
    return step.backend.download(step.optimizer.flat.values)


@pytest.mark.parametrize(("accumulate", "clip_norm"), [(1, None), (3, None), (7, 0.1)])
def test_uneven_micro_batches_and_ignored_targets_give_the_whole_batchs_update(accumulate, clip_norm, device):
    model = mlp()
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Identity(), torch.nn.Linear(8, 3))
    theirs.load_state_dict({name: torch.tensor(each.numpy()) for name, each in model.state_dict().items()})
    step = step_of(model, device=device, accumulate=accumulate, clip_norm=clip_norm, rate=lambda step: 1 / (1 + step))
    for record in run(step, 3):
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(X)), torch.tensor(Y))
        theirs.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip_norm or math.inf)
        torch.optim.SGD(theirs.parameters(), lr=0.1 / record.step).step()
        assert record[1:4] == pytest.approx((loss.item(), norm.item(), 1 / record.step), rel=1e-5)
    for ours, expected in zip(model.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), expected.detach().numpy(), atol=1e-6)


def test_one_target_at_loss_4_and_nine_at_loss_1_make_1_point_3(device):
    losses = np.array([4] * 9 + [1] * 9)
    logits = np.stack([np.zeros(18), np.log(np.expm1(losses))], 1).astype(np.float32)
    targets = np.array([0] + [-100] * 8 + [0] * 9)
    model = nn.Linear(2, 2, bias=False)
    model.load_state_dict({"weight": np.eye(2)})
    (record,) = run(step_of(model, lambda step: (logits, targets), device, accumulate=2), 1)
    assert record.loss == pytest.approx(1.3)


def test_masks_change_with_the_step_and_the_seed_but_not_with_the_micro_batches_or_fusion(device):
    def losses(**options):
        step = step_of(mlp(0.5), lambda step: (X, Y % 3), device, rate=lambda step: 0, **options)
        return [record.loss for record in run(step, 3)]

    whole = losses()
    assert len({*whole, *losses(seed=1)}) == 6
    assert losses(accumulate=3) == pytest.approx(whole, rel=1e-6)
    assert losses(compute=Compute(fusion=False, replay=False)) == pytest.approx(whole, rel=1e-6)


@pytest.mark.parametrize("bad", [(X * np.nan, Y), (X, np.full(7, -100))], ids=["nan", "every target ignored"])
def test_a_step_without_a_finite_loss_changes_nothing(bad, device):
    spoiled = step_of(mlp(), lambda step: bad if step == 1 else (X, Y), device, optimizer=fastnn.optim.AdamW)
    clean = step_of(mlp(), device=device, optimizer=fastnn.optim.AdamW)
    records, _ = run(spoiled, 3), run(clean, 2)
    assert [(record.applied, math.isnan(record.loss)) for record in records] == [
        (True, False),
        (False, True),
        (True, False),
    ]
    assert weights(spoiled).tobytes() == weights(clean).tobytes()


def test_the_loss_scale_halves_on_overflow_grows_after_good_steps_and_changes_no_update(monkeypatch):
    monkeypatch.setattr(train, "_GROWTH_INTERVAL", 2)
    monkeypatch.setattr(Compute, "half", None)  # the CPU has no float16, but can still scale
    scaled, plain = step_of(mlp(), compute=Compute("fp16")), step_of(mlp())
    assert [record.loss_scale for record in run(scaled, 4)] == [2**16, 2**17, 2**17, 2**18]
    run(plain, 4)
    np.testing.assert_array_equal(weights(scaled), weights(plain))
    arrays.assign(scaled.optimizer.slot(Control.LOSS_SCALE), 2.0**127)
    (record,) = run(scaled, 1)
    assert (record.applied, record.loss_scale) == (False, 2.0**126)


def test_when_the_records_are_read_changes_none_of_them(monkeypatch):
    monkeypatch.setattr(train, "HISTORY", 4)
    often, once = step_of(mlp(0.2)), step_of(mlp(0.2))
    records = [record for _ in range(11) for record in run(often, 1)]
    assert [record.step for record in records] == list(range(1, 12))
    assert run(once, 11) == records
    assert weights(often).tobytes() == weights(once).tobytes()


class Branching(nn.Module):
    def __init__(self):
        self.inner = mlp()

    def forward(self, x):
        return self.inner(F.relu(x) if x.sum() > 0 else x)


def test_a_model_that_reads_values_runs_eagerly_and_says_so_once(caplog, device):
    def batches(step):
        return np.abs(X) * (-1) ** step, Y

    eager = run(step_of(Branching(), batches, device, accumulate=2), 4)
    assert [record.message.count("runs eagerly") for record in caplog.records] == [1]
    expected = run(step_of(mlp(), batches, device), 4)  # the branch taken changes nothing, and the other would
    assert [record.loss for record in eager] == pytest.approx([record.loss for record in expected], rel=1e-5)
