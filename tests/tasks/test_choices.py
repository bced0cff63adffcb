"""`best_metric`, `threshold`, `balance` and the test split."""

import json

import numpy as np
import pytest
from sklearn.metrics import f1_score

import fastnn
import fastnn.nn.functional as F
from fastnn import infer
from fastnn.config import load
from fastnn.data.base import Shard
from fastnn.data.order import Weighted
from fastnn.errors import UserError
from fastnn.experiments.grid import plan
from fastnn.nn.loss_registry import LOSSES
from fastnn.trainer.assemble import assemble
from fastnn.trainer.settings import RunConfig
from tests.infer.test_commands import rows, run
from tests.tasks.support import blobs, config_of, saved, train
from tests.trainer import support


def lopsided(folder, **data):
    x, _ = blobs(2, samples=160)
    y = (x[:, 0] + np.random.default_rng(3).normal(size=160) > 1.2).astype(int)
    return x, y, saved(folder, x, y, (80, 40, 40), **data)


def test_any_metric_chooses_the_best_checkpoint_and_shows_in_compare(tmp_path):
    result = train(tmp_path / "run", lopsided(tmp_path)[2], train={"best_metric": "macro_f1", "eval_every": 1})
    scores = [row["macro_f1"] for row in support.rows(tmp_path / "run", "val")]
    assert (result.best_step, result.best["macro_f1"]) == (1 + np.argmax(scores), max(scores))
    assert rows("compare", tmp_path / "run")[0]["best_val_macro_f1"] == max(scores)
    assert "best macro F1" in run("compare", tmp_path / "run")


@pytest.mark.parametrize(("name", "message"), [("miou", "classification has no miou"), ("macro_f2", "`macro_f1`")])
def test_a_metric_that_the_task_lacks_is_refused_before_training(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", lopsided(tmp_path)[2], train={"best_metric": name})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("labels", "keys"), [(0, {"best_metric": "auc"}), (0, {"threshold": "auto"}), (3, {"best_metric": "auc"})]
)
def test_a_validation_set_of_one_class_is_refused_before_training(labels, keys, tmp_path):
    x, y = blobs(2)
    y = np.random.default_rng(0).integers(2, size=(80, labels)) if labels else y
    y[40:] = 1
    with pytest.raises(UserError, match=f"train.{next(iter(keys))}: .* validation sample"):
        train(tmp_path / "run", saved(tmp_path, x, y), train=keys)
    assert not (tmp_path / "run").exists()


def test_a_threshold_is_chosen_on_validation_and_then_kept(tmp_path):
    x, y, data = lopsided(tmp_path)
    result = train(tmp_path / "run", data, train={"threshold": "auto"})
    answers = list(infer.predict(infer.load(tmp_path / "run"), x, top=2))
    chances = np.array([next(e["probability"] for e in each["top"] if e["label"] == "1") for each in answers])
    best = max(f1_score(y[80:120], chances[80:120] >= cut, average="macro") for cut in chances[80:120])
    (found,) = rows("eval", tmp_path / "run", "--split", "test")
    guesses = chances > found["threshold"]
    assert result.metrics["macro_f1"] == pytest.approx(best) and found["threshold"] != 0.5
    assert f1_score(y[80:120], guesses[80:120], average="macro") == pytest.approx(best)
    assert found["macro_f1"] == pytest.approx(f1_score(y[120:], guesses[120:], average="macro"))
    assert [each["label"] == "1" for each in answers] == guesses.tolist()
    assert {each["label"] for each in infer.predict(infer.load(tmp_path / "run"), x, threshold=0.0)} == {"1"}


def test_each_label_gets_a_threshold_of_its_own(tmp_path):
    x, _ = blobs(3)
    data = saved(tmp_path, x, (x[:, :3] > [1, 0, -1]).astype(int))
    plain, tuned = (train(tmp_path / str(at), data, train={"threshold": at}) for at in (0.5, "auto"))
    thresholds = rows("eval", tuned.folder, "--split", "test")[0]["thresholds"]
    assert tuned.metrics["macro_f1"] > plain.metrics["macro_f1"] and len(set(thresholds.values())) == 3
    for each in infer.predict(infer.load(tuned.folder), x):
        assert each["labels"] == [name for name, chance in each["probabilities"].items() if chance > thresholds[name]]


def test_balanced_weights_are_the_inverse_frequencies(tmp_path):
    _, y, data = lopsided(tmp_path)
    weights = (80 / 2 / np.bincount(y[:80])).tolist()
    train(tmp_path / "auto", data | {"balance": "weights"})
    train(tmp_path / "given", data, loss={"class_weights": weights})
    assert support.losses(tmp_path / "auto") == support.losses(tmp_path / "given")


def test_balanced_sampling_draws_each_class_equally_often_and_resumes(tmp_path):
    config = config_of(lopsided(tmp_path, balance="sampling")[2], train={"steps": 14})
    batches, drawn = assemble(load(config, RunConfig).settings).batches, []
    for step in range(10):
        batches.prepare(step)
        drawn += batches.batch(np.array([0, step]))["target"].tolist()
    assert abs(sum(drawn) - 40) <= 4
    fastnn.train(config, out=tmp_path / "whole")
    fastnn.train(config, out=tmp_path / "parts", stop_after=5)
    support.resume(tmp_path / "parts")
    assert support.same_training(tmp_path / "whole", tmp_path / "parts")


def test_a_sample_is_drawn_as_often_as_its_weight_says():
    counts = np.bincount(Weighted(np.array([0, 1, 1, 6.0] * 5), 4, 0, Shard()).ids(0, 5).ravel(), minlength=20)
    assert not counts[::4].any() and (counts[3::4] == 3).all()


def test_a_regression_has_nothing_to_balance_and_data_may_have_no_test_split(tmp_path):
    with pytest.raises(UserError, match=r"data\.balance"):
        train(tmp_path / "no", saved(tmp_path, blobs(2)[0], np.linspace(0, 1, 80), balance="weights"))
    train(tmp_path / "run", {"type": "digits"}, {"layers": ["flatten", "linear"]})
    assert "no test split" in run("eval", tmp_path / "run", "--split", "test", status=2)


def test_folds_become_one_row(tmp_path):
    x, y = blobs(2, 24)
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{a},{'ab'[b]}\n" for a, b in zip(x[:, 0], y, strict=True)))
    config = config_of({"type": "csv", "path": str(tmp_path / "rows.csv"), "target": "y", "folds": 3})
    (tmp_path / "folds.yaml").write_text(json.dumps(config))
    points = plan(str(tmp_path / "folds.yaml"), [], [])
    assert [point.folder_name for point in points] == ["fold=0", "fold=1", "fold=2"]
    losses = [fastnn.train(point.config, out=tmp_path / "runs" / point.folder_name).val_loss for point in points]
    (row,) = rows("compare", tmp_path / "runs")
    assert row["folds"] == [0, 1, 2]
    assert (row["val_loss"], row["val_loss_std"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))


def test_a_registered_loss_on_a_language_model_may_look_for_classes_on_either_axis(tmp_path, monkeypatch):
    monkeypatch.setattr("fastnn.nn.objective.LOSSES", losses := dict(LOSSES))
    monkeypatch.setattr("fastnn.nn.loss_registry.LOSSES", losses)
    fastnn.register_loss("as_pytorch")(lambda outputs, targets: F.cross_entropy(outputs, targets, reduction="none"))
    fastnn.register_loss("last")(lambda outputs, targets: -outputs.log_softmax(-1).gather(2, targets[..., None]))
    (tmp_path / "text.txt").write_text("abcdbadc" * 30)
    data = {"type": "text", "path": str(tmp_path / "text.txt"), "tokenizer": "char"}
    model = {"name": "gpt", "depth": 1, "heads": 1, "width": 8, "context": 4}  # as many positions as tokens
    found = [
        train(tmp_path / name, data, model, loss={"type": name}).val_loss for name in ("auto", "as_pytorch", "last")
    ]
    assert found == pytest.approx([found[0]] * 3, rel=1e-4)


@pytest.mark.parametrize("model", [{"name": "mlp"}, {"layers": [{"linear": {"out_features": 2}}, "relu"]}])
def test_nll_needs_log_probabilities(model, tmp_path):
    with pytest.raises(UserError, match=r"loss\.type.*log_softmax"):
        train(tmp_path / "run", lopsided(tmp_path)[2], model, loss={"type": "nll"})
