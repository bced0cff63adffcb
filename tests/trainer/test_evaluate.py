import base64
import io
import json
import math

import numpy as np
import pytest
from PIL import Image

import fastnn
from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.checkpoint import read_checkpoint
from fastnn.trainer.eval_history import EvalHistory
from fastnn.trainer.evaluate import Evaluator
from fastnn.trainer.settings import RunConfig, TrainSettings
from tests.trainer.support import every_file, resume, rows, table_config, tensors, text_config, train


def evaluate(config, batch_size, weights=None, overrides=None):
    setup = assemble(load(config, RunConfig, overrides).settings, weights=weights)
    evaluator = Evaluator(setup.model, setup.task, setup.dataset, setup.backend, setup.compute, batch_size)
    evaluations = [evaluator.run() for _ in range(3)]  # on a GPU: plainly, captured, replayed
    assert all(each.metrics == evaluations[0].metrics for each in evaluations) and setup.model.training
    return evaluations[-1], setup


IDENTITY = {"0.weight": np.eye(2, dtype=np.float32), "0.bias": np.zeros(2, np.float32)}


@pytest.mark.parametrize("loss", [{}, {"loss.class_weights": [1.0, 3.0]}])
def test_five_samples_in_batches_of_four_with_the_last_wrong(tmp_path, device, loss):
    x = np.array([[1.0, 0], [0, 1], [1, 0], [0, 1], [1, 0]])
    config = table_config(tmp_path, x, np.array([0, 1, 0, 1, 1])) | {"device": device, "precision": "fp32"}
    evaluation, _ = evaluate(config, 4, IDENTITY, {"data.standardize": False, **loss})
    right, wrong = math.log(1 + 1 / math.e), math.log(1 + math.e)
    expected = (8 * right + 3 * wrong) / 11 if loss else (4 * right + wrong) / 5
    assert (evaluation.metrics["loss"], evaluation.metrics["accuracy"]) == (pytest.approx(expected, rel=1e-6), 0.8)
    assert [evaluation.columns[name].ravel().tolist() for name in ("label", "guess")] == [
        [0, 1, 0, 1, 1],
        [0, 1, 0, 1, 0],
    ]


def test_regression_leaves_out_the_padding_and_gives_errors_in_the_targets_units(tmp_path):
    x = np.random.default_rng(0).normal(size=(5, 2))
    y = np.random.default_rng(1).normal(100, 10, size=(5, 2))
    evaluation, _ = evaluate(table_config(tmp_path, x, y), 4, IDENTITY)
    standard = [(each - each.mean(0)) / each.std(0) for each in (x, y)]
    errors = (standard[0] - standard[1]) * y.std(0)
    expected = {
        "loss": np.square(standard[0] - standard[1]).mean(),
        "mae": np.abs(errors).mean(),
        "rmse": np.sqrt(np.square(errors).mean()),
        "r2": 1 - np.square(standard[0] - standard[1]).mean(),
    }
    assert evaluation.metrics == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 5, 1000])
def test_every_validation_token_counts_once(tmp_path, batch_size):
    evaluation, setup = evaluate(text_config(tmp_path), batch_size)
    text = (tmp_path / "text.txt").read_text()
    ids = np.array(setup.dataset.preprocessor.tokenizer.encode(text[int(len(text) * 0.9) - 1 :]))  # and one before
    setup.model.eval()
    losses = []
    for start in range(0, len(ids) - 1, 8):
        window = ids[start : start + 9]
        scores = setup.model(fastnn.tensor(window[None, :-1])).log_softmax(-1).numpy()[0]
        losses += [-scores[place, target] for place, target in enumerate(window[1:])]
    assert evaluation.metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-6)
    assert evaluation.metrics["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)


def test_the_average_is_what_is_evaluated_and_published(unbroken):
    published = read_checkpoint(unbroken / "checkpoints" / "step-00000008").weights()
    trained = {name: tensors(unbroken, "optimizer")[f"trained/{name}"] for name in published}
    logged = rows(unbroken, "val")[-1]["loss"]
    assert evaluate(unbroken / "config.yaml", 128, published)[0].metrics["loss"] == logged
    assert evaluate(unbroken / "config.yaml", 128, trained)[0].metrics["loss"] != pytest.approx(logged, rel=1e-3)


def test_the_reports_file_agrees_with_the_log(unbroken):
    described = json.loads((unbroken / "evaluation.json").read_text())
    confusion, mistakes = np.array(described["confusion"]), described["mistakes"]
    assert described["step"] == 8 and described["class_names"] == list("0123456789")
    assert confusion.trace() / confusion.sum() == rows(unbroken, "val")[-1]["accuracy"]
    assert [each["loss"] for each in mistakes] == sorted((each["loss"] for each in mistakes), reverse=True)
    assert mistakes and all(
        each["label"] != each["guess"] and confusion[each["label"], each["guess"]] for each in mistakes
    )
    assert Image.open(io.BytesIO(base64.b64decode(mistakes[0]["png"]))).size == (8, 8)


def history_after(evaluations, **settings):
    history, settings = EvalHistory(), TrainSettings(**settings)
    for step, (loss, accuracy) in enumerate(evaluations, start=1):
        history = history.after(step, {"loss": loss, "accuracy": accuracy}, settings)
    return history


@pytest.mark.parametrize(("metric", "step"), [("loss", 1), ("accuracy", 2)])
def test_the_chosen_metric_decides_the_best(metric, step):
    history = history_after([(0.5, 0.7), (0.6, 0.9), (0.7, 0.9), (0.5, 0.7)], best_metric=metric)
    assert (history.best_step, history.best) == (step, {"loss": 0.5, "accuracy": 0.9})


def test_small_gains_are_best_but_only_add_up_to_progress():
    gains = [(1.0, 0), (0.96, 0), (0.92, 0), (0.88, 0)]
    histories = [history_after(gains[:count], early_stopping={"min_delta": 0.1}) for count in range(1, 5)]
    assert [(each.best_step, each.stalls) for each in histories] == [(1, 0), (2, 1), (3, 2), (4, 0)]


def test_early_stopping_counts_across_a_resume_and_ends_the_run(tmp_path, run):
    x = np.array([[1.0], [-1.0]] * 5)
    config = table_config(tmp_path, x, np.arange(10) % 2, x, 1 - np.arange(10) % 2, eval_every=2, checkpoint_every=50)
    train(run, {"train.early_stopping.patience": 2}, config, stop_after=5)
    result = resume(run)
    assert (result.status, result.stopped_early, result.step, result.best_step) == ("finished", True, 6, 2)
    before = every_file(run)
    assert resume(run) == result and every_file(run) == before
    assert resume(run, {"train.early_stopping": None}).step == 12


def test_regression_has_no_accuracy_to_choose_by(tmp_path, run):
    config = table_config(tmp_path, y=np.linspace(0, 1, 10), outputs=1, best_metric="accuracy")
    with pytest.raises(UserError, match=r"train\.best_metric"):
        train(run, None, config)


def test_a_loss_on_raw_targets_refuses_standardised_ones_and_reports_no_errors_in_their_units(tmp_path, run):
    config = table_config(tmp_path, y=np.linspace(0.5, 9, 10), outputs=1) | {"loss": {"type": "poisson_nll"}}
    with pytest.raises(UserError, match=r"loss\.type.*data\.standardize_targets"):
        train(run, None, config)
    assert evaluate(config, 4, None, {"data.standardize_targets": False})[0].metrics.keys() == {"loss"}


def test_a_smoothed_loss_is_not_passed_off_as_a_perplexity(tmp_path):
    assert "perplexity" not in evaluate(text_config(tmp_path), 4, None, {"loss.label_smoothing": 0.1})[0].metrics
