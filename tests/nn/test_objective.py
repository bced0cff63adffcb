import numpy as np
import pytest
import torch

import fastnn
from fastnn import nn
from fastnn.errors import UserError
from fastnn.nn.loss_registry import LOSSES
from fastnn.nn.objective import ClassObjective, LossSettings, ValueObjective
from fastnn.step.compile import Compiled
from fastnn.step.rewrite import count_fusions
from tests.ops.reference import assert_like_torch, normal

BUILT_IN = [name for name, loss in LOSSES.items() if loss.built_in]
LABELS = np.array([0, 2, -100, 1, 2])
LAST_LAYERS = {"nll": nn.LogSoftmax(-1), "bce": nn.Sigmoid()}


def objective_of(task="classification", **settings):
    return (ValueObjective if task == "regression" else ClassObjective)(LossSettings(**settings))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_loss_teaches_a_classifier_in_a_recorded_step(name):
    labels = fastnn.arange(30) % 3
    x = nn.functional.one_hot(labels, 3) * 2 + fastnn.randn(30, 3) * 0.2
    model, objective = nn.Sequential(nn.Linear(3, 3), LAST_LAYERS.get(name, nn.Identity())), objective_of(type=name)
    step, optimizer = Compiled(lambda x, y: objective(model(x), y)), fastnn.optim.Adam(model.parameters(), 0.1)
    for _ in range(30):
        optimizer.zero_grad()
        loss, weight, correct = step(x, labels)
        (loss / weight).backward()
        optimizer.step()
    assert step.recordable and (weight.item(), correct.item()) == (30, 30)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_targets_loss_does_not_depend_on_its_batch_and_an_ignored_one_has_none(name):
    objective, last = objective_of(type=name, class_weights=[1, 2, 3]), LAST_LAYERS.get(name, nn.Identity())
    outputs, labels = last(fastnn.tensor(normal(5, 3))), fastnn.tensor(LABELS)
    whole = np.array([each.numpy() for each in objective(outputs, labels, summed=False)])
    alone = [[each.item() for each in objective(outputs[None, i : i + 1], labels[None, i : i + 1])] for i in range(5)]
    np.testing.assert_allclose(whole.T, alone)
    assert whole[1].tolist() == [1, 3, 0, 2, 3] and not whole[:, 2].any()
    mixed = objective(outputs[:2], fastnn.eye(3, dtype=fastnn.float64)[labels[:2]], summed=False)
    np.testing.assert_allclose(mixed[0].numpy(), whole[0, :2])


def mean_of(objective):
    def mean(F, outputs, targets):
        loss, weight, _ = objective(outputs, targets)
        return loss / weight

    return mean


def test_means_are_pytorchs():
    weighted = objective_of(class_weights=[1, 2, 4], label_smoothing=0.1)
    options = {"weight": torch.tensor([1.0, 2, 4]).double(), "label_smoothing": 0.1}
    assert_like_torch(mean_of(weighted), (5, 3), LABELS, theirs=lambda F, x, y: F.cross_entropy(x, y, **options))
    huber = objective_of("regression", type="huber", delta=0.5)
    assert_like_torch(mean_of(huber), (5, 3), (5, 3), theirs=lambda F, x, y: F.huber_loss(x, y, delta=0.5))
    assert_like_torch(mean_of(objective_of("regression")), (5, 1), (5,), theirs=lambda F, x, y: F.mse_loss(x[:, 0], y))


@pytest.mark.parametrize("settings", [{}, {"class_weights": [1, 2, 3]}])
def test_cross_entropy_fuses_with_the_head(settings):
    head, objective = nn.Linear(4, 3), objective_of(**settings)
    program = Compiled(lambda x, y: objective(head(x), y)).record(fastnn.zeros(5, 4), fastnn.tensor(LABELS))
    assert count_fusions(program) == {"linear_cross_entropy": 1}


@pytest.mark.parametrize(
    ("task", "settings", "key", "words"),
    [
        ("classification", {"type": "hinge"}, "type", "use one of cross_entropy"),
        ("classification", {"type": "focal", "gama": 1}, "gama", "did you mean `gamma`"),
        ("classification", {"label_smothing": 0.1}, "label_smothing", "did you mean `label_smoothing`"),
        ("classification", {"type": "mse", "label_smoothing": 0.1}, "label_smoothing", "for cross_entropy"),
        ("classification", {"class_weights": [1, 2]}, "class_weights", "3 classes, and 2 weights"),
        ("classification", {"class_weights": [0, 0, 0]}, "class_weights", "more than 0"),
        ("regression", {"type": "cross_entropy"}, "type", "needs classes"),
        ("regression", {"type": "huber", "delta": -1}, "delta", "above 0"),
        ("regression", {"type": "huber", "delta": "wide"}, "delta", "number"),
    ],
)
def test_a_wrong_block_names_its_key(task, settings, key, words):
    with pytest.raises(UserError, match=words) as caught:
        objective_of(task, **settings)(fastnn.zeros(5, 3), fastnn.tensor(LABELS))
    assert caught.value.key == ("loss", key)


def test_a_users_own_loss(monkeypatch):
    monkeypatch.setitem(LOSSES, "pinball", LOSSES["mse"]._replace(built_in=False))  # so that it goes again

    @fastnn.register_loss("pinball")
    def pinball(outputs, targets, quantile: float = 0.5, reduce: bool = False):
        losses = fastnn.maximum(quantile * (targets - outputs), (quantile - 1) * (targets - outputs))
        return losses.mean() if reduce else losses

    batch = fastnn.zeros(2, 1), fastnn.tensor([[4.0], [-4]])
    assert objective_of("regression", type="pinball", quantile=0.75)(*batch, summed=False)[0].tolist() == [[3], [1]]
    with pytest.raises(UserError, match="leave out the mean"):
        objective_of("regression", type="pinball", reduce=True)(*batch)
    with pytest.raises(ValueError, match="own losses"):
        fastnn.register_loss("mse")
