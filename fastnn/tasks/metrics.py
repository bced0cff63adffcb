"""Metrics, on the host and in float64. They agree with scikit-learn's, also where a class is absent."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Metric(NamedTuple):
    title: str
    higher_is_better: bool = False
    is_share: bool = False  # so it is shown as a percentage


METRICS = {
    "loss": Metric("loss"),
    "accuracy": Metric("accuracy", True, True),
    "balanced_accuracy": Metric("balanced accuracy", True, True),
    "top5": Metric("top-5 accuracy", True, True),
    "macro_f1": Metric("macro F1", True),
    "micro_f1": Metric("micro F1", True),
    "auc": Metric("ROC AUC", True),
    "average_precision": Metric("average precision", True),
    "miou": Metric("mean IoU", True),
    "dice": Metric("Dice", True),
    "mae": Metric("MAE"),
    "rmse": Metric("RMSE"),
    "r2": Metric("R²", True),
    "perplexity": Metric("perplexity"),
}


def metric(name: str) -> Metric:
    """Any other name is one that a user's task logs, and is taken for a loss."""
    return METRICS.get(name, Metric(name))


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(np.shape(part)), where=whole > 0)


class Counts(NamedTuple):
    """For each class: its right guesses, all its guesses, and its samples. They may have more axes, before that."""

    right: np.ndarray
    guessed: np.ndarray
    support: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray, guesses: np.ndarray, classes: int) -> "Counts":
        return cls(*(np.bincount(each, minlength=classes) for each in (labels[labels == guesses], guesses, labels)))

    @property
    def precision(self) -> np.ndarray:
        return _share(self.right, self.guessed)

    @property
    def recall(self) -> np.ndarray:
        return _share(self.right, self.support)

    @property
    def f1(self) -> np.ndarray:
        """For pixels, the Dice coefficient."""
        return _share(2 * self.right, self.guessed + self.support)

    @property
    def iou(self) -> np.ndarray:
        return _share(self.right, self.guessed + self.support - self.right)

    @property
    def accuracy(self) -> np.ndarray:
        return _share(self.right.sum(-1), self.support.sum(-1))

    @property
    def balanced_accuracy(self) -> np.ndarray:
        return self.recall.mean(-1, where=self.support > 0)

    @property
    def macro_f1(self) -> np.ndarray:
        return self.over_present(self.f1)

    def over_present(self, scores: np.ndarray) -> np.ndarray:
        """The mean over the classes that are among the labels or the guesses."""
        return scores.mean(-1, where=self.guessed + self.support > 0)

    def per_class(self, names: Sequence[str], **more: np.ndarray) -> dict[str, dict[str, float]]:
        support = self.support.astype(np.int64)
        return by_name(
            names, {"precision": self.precision, "recall": self.recall, "f1": self.f1, **more, "support": support}
        )


def by_name(names: Sequence[str], columns: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    return {name: {key: values[row].item() for key, values in columns.items()} for row, name in enumerate(names)}


class Ranking:
    """How one class's scores rank its own samples among the others. Equal scores are one step of each curve."""

    def __init__(self, scores: np.ndarray, is_positive: np.ndarray) -> None:
        self.positives, self.negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])

    def _at_least(self, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The true and the false positives of each cut."""
        true, false = (len(each) - each.searchsorted(cuts) for each in (self.positives, self.negatives))
        return true, false

    def auc(self) -> float:
        """NaN unless there are samples of both kinds."""
        pairs = len(self.positives) * len(self.negatives)
        beaten = sum(self.negatives.searchsorted(self.positives, side).sum() for side in ("left", "right"))
        return float(beaten / 2 / pairs) if pairs else np.nan

    def precision_recall(self) -> tuple[np.ndarray, np.ndarray]:
        """At each positive's score, from the highest down."""
        true, false = self._at_least(self.positives[::-1])
        return true / (true + false), true / max(len(self.positives), 1)

    def average_precision(self) -> float:
        return float(self.precision_recall()[0].mean()) if len(self.positives) else 0.0

    def cuts(self) -> tuple[np.ndarray, Counts]:
        """For probabilities: each threshold that gives another answer, and the counts of (negative, positive) there."""
        values = np.unique(np.concatenate([self.positives, self.negatives]))
        below = np.concatenate([[0.0], values[:-1]])
        thresholds = np.append(np.minimum((below + values) / 2, np.nextafter(values, 0)), (values[-1] + 1) / 2)
        true, false = self._at_least(np.nextafter(thresholds, 2))
        positives, negatives = len(self.positives), len(self.negatives)
        right = np.stack([negatives - false, true], -1)
        guessed = np.stack([positives + negatives - true - false, true + false], -1)
        return thresholds, Counts(right, guessed, np.broadcast_to([negatives, positives], right.shape))


def best_threshold(thresholds: np.ndarray, scores: np.ndarray) -> float:
    """Of equally good ones, the nearest to 0.5. If none is any good, 0.5."""
    best = thresholds[scores == scores.max()]
    return float(best[np.abs(best - 0.5).argmin()]) if scores.max() > 0 else 0.5


def mean_auc(aucs: Sequence[float]) -> dict[str, float]:
    """Over the classes that have one; nothing if none has."""
    known = [each for each in aucs if not np.isnan(each)]
    return {"auc": float(np.mean(known))} if known else {}


def regression_scores(targets: np.ndarray, guesses: np.ndarray) -> dict[str, np.ndarray]:
    """For each column."""
    squared, variance = np.square(guesses - targets).mean(0), targets.var(0)
    is_constant = np.ptp(targets, axis=0) == 0
    r2 = np.where(is_constant, squared == 0, 1 - _share(squared, variance))
    return {"mae": np.abs(guesses - targets).mean(0), "rmse": np.sqrt(squared), "r2": r2}


def precision_recall_curves(
    scores: np.ndarray, is_positive: "Sequence[np.ndarray] | np.ndarray", names: Sequence[str], most: int = 10
) -> list[dict[str, "str | float | list[float]"]]:
    """For the report: those of the `most` weakest classes, thinned. `scores` and `is_positive` go by class."""
    curves: list[dict[str, str | float | list[float]]] = []
    for name, column, own in zip(names, scores, is_positive, strict=True):
        precision, recall = Ranking(column, own).precision_recall()
        if len(recall):
            kept = np.unique(np.linspace(0, len(recall) - 1, 100).round().astype(int))
            points = {"recall": recall[kept].round(4).tolist(), "precision": precision[kept].round(4).tolist()}
            curves.append({"name": name, "average_precision": float(precision.mean()), **points})
    return sorted(curves, key=lambda curve: curve["average_precision"])[:most]
