"""One class for each sample. Targets are int64 (N,), or float32 (N, classes) where images are mixed."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fastnn import nn
from fastnn.core.backend import Shape
from fastnn.core.op import Spec
from fastnn.data.base import IGNORED, Dataset, Sample
from fastnn.errors import UserError
from fastnn.nn.objective import Objective
from fastnn.ops.constructors import arange
from fastnn.tasks import metrics
from fastnn.tasks.base import Batch, Columns, Evaluation, Json, Losses, Prediction, Summary, Threshold
from fastnn.tasks.metrics import Counts, Ranking
from fastnn.tasks.supervised import OnClasses, sigmoid

_MOST_CONFUSED_CLASSES = 1000
_MOST_RANKED_CLASSES = 2048  # AUC needs every output of every sample at once
_BY_COUNTS = ("accuracy", "balanced_accuracy", "macro_f1")


class Classification(OnClasses):
    name = "classification"
    ranks_labels = True

    def decide_at(self, threshold: Threshold) -> None:
        """Of two classes, the second is guessed if its probability is over the threshold."""
        if self.info.outputs != 2:
            super().decide_at(threshold)
        self.threshold = threshold
        by_scores = ("auc", "average_precision") if self.info.outputs <= _MOST_RANKED_CLASSES else ()
        self.metrics = (*_BY_COUNTS, *by_scores, *(["top5"] if self.info.outputs > 5 else []))

    def output_shape(self, specs: Mapping[str, Spec]) -> Shape:
        return (self.info.outputs,)

    def sampling_weights(self, targets: np.ndarray) -> np.ndarray:
        return np.where(targets >= 0, 1 / self.class_counts(targets).clip(1)[targets.clip(0)], 0)

    def require_validation(self, dataset: Dataset) -> None:
        ranks = self.best_metric in ("auc", "average_precision")
        if not (ranks or self.threshold == "auto") or (targets := dataset.targets("val")) is None:
            return
        if len(present := np.unique(targets[targets >= 0])) == 1:
            raise UserError(
                f"every validation sample is of the class {self.class_names[present[0]]!r}, and "
                f"{self.best_metric if ranks else 'choosing a threshold'} needs two: give validation samples of "
                "another class, or remove this key",
                ("train", "best_metric" if ranks else "threshold"),
            )

    def observe(self, model: nn.Module, batch: Batch, losses: Losses) -> Batch:
        outputs, labels = self.judged_outputs(model, batch, losses), batch["target"]
        observed = {"label": labels, "guess": outputs.argmax(-1)}
        if "auc" in self.metrics:
            observed["outputs"] = outputs
        if "top5" in self.metrics:
            label = labels.where(labels != IGNORED, 0).unsqueeze(-1)
            own, is_earlier = outputs.gather(-1, label), arange(self.info.outputs, device=outputs.device) < label
            observed["rank"] = ((outputs > own) | ((outputs == own) & is_earlier)).float().sum(-1)
        return observed

    def summarize(self, columns: Columns) -> Summary:
        counted = columns["label"][:, 0] != IGNORED
        labels, guesses = (columns[name][counted, 0].astype(np.int64) for name in ("label", "guess"))
        by_scores: dict[str, float] = {}
        threshold = None
        if "outputs" in columns:
            scores = probabilities(columns["outputs"][counted], self.objective)
            by_scores = self._ranking_metrics(scores, labels)
            if (threshold := self._threshold(scores, labels)) is not None:
                guesses = (scores[:, 1] > threshold).astype(np.int64)
        counts = Counts.of(labels, guesses, self.info.outputs)
        values = {name: float(getattr(counts, name)) for name in _BY_COUNTS} | by_scores
        if "rank" in columns:
            values["top5"] = float(np.mean(columns["rank"][counted] < 5))
        details: dict[str, Json] = {"per_class": counts.per_class(self.class_names)}
        if threshold is None:
            return Summary(values, details)
        return Summary(values, details | {"threshold": threshold}, [threshold])

    def _ranking_metrics(self, scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        aucs, precisions = [], []
        for number in np.unique(labels).tolist():
            ranking = Ranking(scores[:, number], labels == number)
            aucs.append(ranking.auc())
            if self.best_metric == "average_precision" and (self.info.outputs > 2 or number == 1):
                precisions.append(ranking.average_precision())
        return metrics.mean_auc(aucs) | ({"average_precision": float(np.mean(precisions))} if precisions else {})

    def _threshold(self, scores: np.ndarray, labels: np.ndarray) -> float | None:
        if self.threshold != "auto":
            return self._fixed_threshold()
        thresholds, counts = Ranking(scores[:, 1], labels == 1).cuts()
        aim = self.best_metric if self.best_metric in _BY_COUNTS else "macro_f1"
        return metrics.best_threshold(thresholds, getattr(counts, aim))

    def _fixed_threshold(self) -> float | None:
        return None if self.threshold in (None, "auto") else np.ravel(np.array(self.threshold))[0].item()

    def describe(self, evaluation: Evaluation, dataset: Dataset) -> dict[str, Json]:
        columns, classes = evaluation.columns, self.info.outputs
        labels, guesses = (columns[name][:, 0].astype(np.int64) for name in ("label", "guess"))
        counted = labels != IGNORED
        described: dict[str, Json] = {"class_names": list(self.class_names), "confusion": None}
        if "outputs" in columns:
            scores = probabilities(columns["outputs"], self.objective)
            if evaluation.thresholds:
                guesses = (scores[:, 1] > evaluation.thresholds[0]).astype(np.int64)
            is_own = labels[counted] == np.arange(classes)[:, None]
            described["curves"] = metrics.precision_recall_curves(scores.T[:, counted], is_own, self.class_names)
        if classes <= _MOST_CONFUSED_CLASSES:
            pairs = labels[counted] * classes + guesses[counted]
            described["confusion"] = np.bincount(pairs, minlength=classes**2).reshape(classes, classes).tolist()

        def verdict(row: int) -> dict[str, Json]:
            return {"label": int(labels[row]), "guess": int(guesses[row])}

        return described | {"mistakes": self.mistakes(evaluation, dataset, verdict, counted & (labels != guesses))}

    def decode(self, outputs: np.ndarray, sources: Sequence["str | Sample"], top: int) -> Iterator[Prediction]:
        threshold = self._fixed_threshold()
        for row, chances in zip(outputs, probabilities(outputs, self.objective), strict=True):
            order = np.argsort(-row, kind="stable").tolist()[:top]
            if threshold is not None:
                order = ([1, 0] if chances[1] > threshold else [0, 1])[:top]
            yield ranked([str(self.class_names[number]) for number in order], chances[order], top)


def probabilities(outputs: np.ndarray, objective: Objective) -> np.ndarray:
    """What the outputs mean depends on the loss that they were trained for."""
    values = outputs.astype(np.float64, order="F")  # since each class's column is then sorted
    if objective.loss.outputs == "probabilities":
        return values.clip(0, 1)
    if objective.loss.outputs == "independent logits":
        return sigmoid(values)
    values -= values.max(-1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(-1, keepdims=True)
    return values


def ranked(labels: Sequence[str], chances: np.ndarray, top: int) -> Prediction:
    best = [{"label": label, "probability": chance} for label, chance in zip(labels, chances.tolist(), strict=True)]
    return {**best[0], "top": best} if top > 1 else {**best[0]}
