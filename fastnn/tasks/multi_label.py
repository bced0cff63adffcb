"""Any number of labels for each sample. Targets are (N, labels), of 0 and 1, or between where images are mixed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from fastnn import nn
from fastnn.core.backend import Shape
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import Dataset, Sample
from fastnn.errors import UserError
from fastnn.nn import functional as F
from fastnn.nn.functional.loss import widened
from fastnn.nn.objective import LabelObjective
from fastnn.tasks import metrics
from fastnn.tasks.base import Batch, Columns, Evaluation, Json, Losses, Prediction, Summary, Threshold
from fastnn.tasks.metrics import Counts, Ranking
from fastnn.tasks.supervised import Supervised, sigmoid


class MultiLabel(Supervised):
    name = "multi_label"
    outputs_are = "labels"
    exported_name = "logits"
    objective_type = LabelObjective
    metrics = ("macro_f1", "micro_f1", "average_precision", "auc")

    def decide_at(self, threshold: Threshold) -> None:
        """A label is given if its probability is over its threshold."""
        self.tunes = threshold == "auto"
        self.thresholds = np.broadcast_to(
            np.array(0.5 if threshold in (None, "auto") else threshold), self.info.outputs
        )

    def output_shape(self, specs: Mapping[str, Spec]) -> Shape:
        return (self.info.outputs,)

    def balanced(self, targets: np.ndarray) -> Self:
        """The samples that have a label count, together, as much as those that lack it."""
        positives = np.count_nonzero(targets, axis=0)
        boosts = np.where(
            (positives > 0) & (positives < len(targets)), (len(targets) - positives) / positives.clip(1), 1
        )
        return self.trained_on(LabelObjective(self.objective.settings, boosts.tolist()))

    def sampling_weights(self, targets: np.ndarray) -> np.ndarray:
        """By a sample's rarest label. Having none counts as one more label."""
        has = np.column_stack([targets > 0, ~targets.any(1)])
        return (has / has.sum(0).clip(1)).max(1)

    def divergence(self, outputs: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        own, taught = widened(outputs) / temperature, widened(teachers) / temperature
        loss, least = (
            F.binary_cross_entropy_with_logits(each, taught.sigmoid(), reduction="none") for each in (own, taught)
        )
        return (loss - least) * temperature**2

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        values = outputs.astype(np.float64, order="F")
        return values.clip(0, 1) if self.objective.loss.outputs == "probabilities" else sigmoid(values)

    def require_validation(self, dataset: Dataset) -> None:
        if self.best_metric != "auc" or (targets := dataset.targets("val")) is None:
            return
        if not ((targets > 0.5).any(0) & (targets <= 0.5).any(0)).any():
            raise UserError(
                "all validation samples have the same labels, and auc needs some with a label and some without it: "
                "give more validation samples, or choose another metric",
                ("train", "best_metric"),
            )

    def observe(self, model: nn.Module, batch: Batch, losses: Losses) -> Batch:
        return {"outputs": self.judged_outputs(model, batch, losses), "labels": batch["target"]}

    def summarize(self, columns: Columns) -> Summary:
        scores, labels = self.probabilities(columns["outputs"]), columns["labels"] > 0.5
        aucs, precisions, thresholds = [], [], self.thresholds.tolist()
        for number in range(self.info.outputs):
            ranking = Ranking(scores[:, number], labels[:, number])
            aucs.append(ranking.auc())
            precisions.append(ranking.average_precision())
            if self.tunes:
                cuts, outcomes = ranking.cuts()
                thresholds[number] = metrics.best_threshold(cuts, outcomes.f1[:, 1])
        guesses = scores > thresholds
        counts = Counts((guesses & labels).sum(0), guesses.sum(0), labels.sum(0))
        values = {
            "macro_f1": float(counts.f1.mean()),
            "micro_f1": float(Counts(*(each.sum() for each in counts)).f1),
            "average_precision": float(np.mean(precisions)),
        }
        details: dict[str, Json] = {
            "per_class": counts.per_class(self.class_names),
            "thresholds": dict(zip(self.class_names, thresholds, strict=True)),
        }
        return Summary(values | metrics.mean_auc(aucs), details, thresholds)

    def _named(self, chosen: np.ndarray) -> list[str]:
        return [self.class_names[number] for number in np.flatnonzero(chosen).tolist()]

    def describe(self, evaluation: Evaluation, dataset: Dataset) -> dict[str, Json]:
        scores, labels = self.probabilities(evaluation.columns["outputs"]), evaluation.columns["labels"] > 0.5
        guesses = scores > evaluation.thresholds

        def verdict(row: int) -> dict[str, Json]:
            label, guess = (", ".join(self._named(each[row])) or "no label" for each in (labels, guesses))
            return {"label": label, "guess": guess}

        return {
            "scores": evaluation.details["per_class"],
            "curves": metrics.precision_recall_curves(scores.T, labels.T, self.class_names),
            "mistakes": self.mistakes(evaluation, dataset, verdict, (labels != guesses).any(1)),
        }

    def decode(self, outputs: np.ndarray, sources: Sequence["str | Sample"], top: int) -> Iterator[Prediction]:
        for row in self.probabilities(outputs):
            probabilities = dict(zip(self.class_names, row.tolist(), strict=True))
            yield {"labels": self._named(row > self.thresholds), "probabilities": probabilities}
