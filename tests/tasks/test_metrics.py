"""Each figure of `eval`, against scikit-learn's on what `predict` answers."""

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics as reference

from fastnn import infer
from fastnn.tasks.metrics import Counts, Ranking, best_threshold, regression_scores
from tests.infer.test_commands import rows, run
from tests.tasks.support import blobs, described, saved, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
TEST = slice(63, 80)


def scored(folder, device, *overrides):
    """The test split, which must not depend on how it is cut into batches."""
    options = "eval", folder, "--split", "test", f"device={device}", "precision=fp32", *overrides
    (found,), (other,) = (rows(*options, f"train.eval_batch_size={size}") for size in (5, 64))
    assert other.pop("per_class", None) == found.get("per_class")
    numbers = {name: value for name, value in other.items() if isinstance(value, float)}
    assert {name: found[name] for name in numbers} == pytest.approx(numbers, rel=1e-5)
    assert (found.pop("split"), found.pop("samples")) == ("test", 17)
    return found


def per_class(names, labels, guesses, **options):
    columns = reference.precision_recall_fscore_support(labels, guesses, zero_division=0, **options)
    keys = "precision", "recall", "f1", "support"
    return {name: pytest.approx(dict(zip(keys, row, strict=True))) for name, *row in zip(names, *columns, strict=True)}


@pytest.mark.parametrize("classes", [2, 7])
def test_classification(classes, tmp_path, device):
    x, y = blobs(classes)
    train(tmp_path / "run", saved(tmp_path, x, y), device=device)
    answers = list(infer.predict(infer.load(tmp_path / "run", device, "fp32"), x[TEST], top=classes))
    chances = np.array(
        [[p for _, p in sorted((e["label"], e["probability"]) for e in each["top"])] for each in answers]
    )
    labels, guesses = y[TEST], chances.argmax(1)
    expected = {
        "loss": reference.log_loss(labels, chances),
        "accuracy": reference.accuracy_score(labels, guesses),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, guesses),
        "macro_f1": reference.f1_score(labels, guesses, average="macro"),
        "auc": reference.roc_auc_score(labels, chances if classes > 2 else chances[:, 1], multi_class="ovr"),
    } | ({"top5": reference.top_k_accuracy_score(labels, chances, k=5)} if classes > 5 else {})
    found = scored(tmp_path / "run", device)
    assert found.pop("per_class") == per_class(map(str, range(classes)), labels, guesses)
    assert found == pytest.approx(expected, rel=1e-5)
    precision = reference.average_precision_score(labels, chances if classes > 2 else chances[:, 1])
    asked = scored(tmp_path / "run", device, "train.best_metric=average_precision")
    assert asked["average_precision"] == pytest.approx(precision)


def test_multi_label(tmp_path, device):
    x, _ = blobs(3)
    y = (x[:, :4] + np.random.default_rng(1).normal(size=(80, 4)) > 0.3).astype(int)
    train(tmp_path / "run", saved(tmp_path, x, y), device=device)
    answers = list(infer.predict(infer.load(tmp_path / "run", device, "fp32"), x[TEST]))
    chances, labels = np.array([list(each["probabilities"].values()) for each in answers]), y[TEST]
    assert [each["labels"] for each in answers] == [[str(n) for n in np.flatnonzero(row > 0.5)] for row in chances]
    found = scored(tmp_path / "run", device)
    assert found.pop("per_class") == per_class("0123", labels, chances > 0.5)
    assert found.pop("thresholds") == dict.fromkeys("0123", 0.5)
    expected = {
        "loss": reference.log_loss(labels.ravel(), chances.ravel()),
        "macro_f1": reference.f1_score(labels, chances > 0.5, average="macro"),
        "micro_f1": reference.f1_score(labels, chances > 0.5, average="micro"),
        "average_precision": reference.average_precision_score(labels, chances),
        "auc": reference.roc_auc_score(labels, chances),
    }
    assert found == pytest.approx(expected, rel=1e-5)
    assert len(described(tmp_path / "run")["curves"]) == 4


def test_regression_of_several_targets(tmp_path, device):
    x, _ = blobs(3)
    y = x[:, :2] * [1000, 0.01] + [5000, 0]
    train(tmp_path / "run", saved(tmp_path, x, y), device=device)
    guesses = [each["value"] for each in infer.predict(infer.load(tmp_path / "run", device, "fp32"), x[TEST])]
    found = scored(tmp_path / "run", device)
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(y[TEST], guesses), rel=1e-5)
    assert found["rmse"] == pytest.approx(reference.mean_squared_error(y[TEST], guesses) ** 0.5, rel=1e-5)
    assert found["r2"] == pytest.approx(reference.r2_score(y[TEST], guesses), rel=1e-4)
    each = reference.r2_score(y[TEST], guesses, multioutput="raw_values")
    assert [row["r2"] for row in found["per_target"].values()] == pytest.approx(each, rel=1e-4)
    assert len(described(tmp_path / "run")["scatters"]) == 2


@pytest.mark.parametrize("loss", ["auto", "dice"])
def test_segmentation(loss, tmp_path, device):
    x = np.random.default_rng(0).integers(256, size=(80, 6, 10, 3), dtype=np.uint8)
    y = x.argmax(-1)
    y[:, 0, :3] = -100
    model = {"layers": [{"conv2d": {"out_channels": 3, "kernel_size": 1}}]}
    train(tmp_path / "run", saved(tmp_path, x, y, task="segmentation"), model, device=device, loss={"type": loss})
    np.save(tmp_path / "new.npy", x[TEST])
    written = rows(
        "predict", tmp_path / "run", tmp_path / "new.npy", "--out", tmp_path / "masks", "--precision", "fp32"
    )
    guesses = np.array([Image.open(each["mask"]) for each in written])
    labels, guesses = y[TEST][y[TEST] >= 0], guesses[y[TEST] >= 0]
    found = scored(tmp_path / "run", device)
    assert found["miou"] == pytest.approx(reference.jaccard_score(labels, guesses, average="macro"))
    assert found["dice"] == pytest.approx(reference.f1_score(labels, guesses, average="macro"))
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(labels, guesses)) and found["accuracy"] > 0.5
    assert described(tmp_path / "run")["mistakes"][0]["masks"].keys() == {"label", "guess"}
    assert "--top" in run("predict", tmp_path / "run", tmp_path / "new.npy", "--top", 2, status=2)


@pytest.mark.parametrize("seed", range(5))
def test_equal_scores_and_absent_classes(seed):
    generator = np.random.default_rng(seed)
    scores, is_positive = generator.integers(1, 5, size=30) / 5, generator.random(30) < 0.4
    ranking = Ranking(scores, is_positive)
    assert ranking.auc() == pytest.approx(reference.roc_auc_score(is_positive, scores))
    assert ranking.average_precision() == pytest.approx(reference.average_precision_score(is_positive, scores))
    cuts, outcomes = ranking.cuts()
    best = max(reference.f1_score(is_positive, scores > cut) for cut in np.arange(0.1, 1, 0.2))
    assert reference.f1_score(is_positive, scores > best_threshold(cuts, outcomes.f1[:, 1])) == pytest.approx(best)

    labels, guesses = generator.integers(3, size=12), generator.integers(1, 5, size=12)
    counts = Counts.of(labels, guesses, 7)
    assert counts.macro_f1 == pytest.approx(reference.f1_score(labels, guesses, average="macro"))
    assert counts.balanced_accuracy == pytest.approx(reference.balanced_accuracy_score(labels, guesses))


def test_r2_of_a_constant_target():
    targets, guesses = np.full((4, 2), 0.1), np.array([[0.1, 0.2]] * 4)
    assert regression_scores(targets, guesses)["r2"].tolist() == [1, 0]
