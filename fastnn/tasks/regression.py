"""One or several numbers for each sample. Targets are (N, outputs), standardised unless the data says otherwise."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fastnn import nn
from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor, tensor
from fastnn.data.base import DataInfo, Dataset, Preprocessor, Sample
from fastnn.errors import UserError
from fastnn.nn.functional.loss import widened
from fastnn.nn.objective import LossSettings, ValueObjective
from fastnn.tasks import metrics
from fastnn.tasks.base import Batch, Columns, Evaluation, Json, Losses, Prediction, Summary, Threshold
from fastnn.tasks.supervised import Supervised

_MOST_KEPT = 1024  # of a sample's targets; of more, as in an image, only the errors' sums are kept
_MOST_NAMED = 32  # targets, in `eval --json`
_MOST_DRAWN, _MOST_POINTS = 6, 1000


class Regression(Supervised):
    name = "regression"
    outputs_are = "targets"
    exported_name = "values"
    objective_type = ValueObjective

    def bind(self, info: DataInfo, preprocessor: Preprocessor, loss: LossSettings, threshold: Threshold) -> None:
        super().bind(info, preprocessor, loss, threshold)
        if self.objective.loss.regression != "raw":  # or the outputs are not in the targets' units
            self.metrics = ("mae", "rmse", "r2") if info.outputs <= _MOST_KEPT else ("mae", "rmse")
        elif not np.array_equal(self.in_own_units(probe := np.ones((2, info.outputs)) * [[0], [1]]), probe):
            raise UserError(
                f"{self.objective.name} needs the targets as they are: set data.standardize_targets to false",
                ("loss", "type"),
            )

    @property
    def target_names(self) -> Sequence[str]:
        return self.preprocessor.target_names or [f"target {number}" for number in range(self.info.outputs)]

    def in_own_units(self, values: np.ndarray) -> np.ndarray:
        return self.preprocessor.target_values(values.astype(np.float64))

    def output_shape(self, specs: Mapping[str, Spec]) -> Shape:
        return ("target" in specs and specs["target"].shape[1:]) or (self.info.outputs,)

    def fits(self, shape: Shape, specs: Mapping[str, Spec]) -> bool:
        return (shape or (1,)) == self.output_shape(specs)

    def divergence(self, outputs: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        return (widened(outputs) - widened(teachers).reshape(outputs.shape)).square()

    def observe(self, model: nn.Module, batch: Batch, losses: Losses) -> Batch:
        if not self.metrics:
            return {}
        outputs, targets = self.judged_outputs(model, batch, losses), batch["target"]
        if "r2" in self.metrics:
            return {"outputs": outputs, "targets": targets}
        zero, one = self.in_own_units(np.ones((2, self.info.outputs)) * [[0], [1]])
        errors = (outputs.float() - targets.float()).flatten(1) * tensor(one - zero, dtypes.float32, outputs.device)
        return {"absolute": errors.abs().sum(1), "squared": errors.square().sum(1)}

    def summarize(self, columns: Columns) -> Summary:
        if not self.metrics:
            return Summary()
        if "outputs" not in columns:
            absolute, squared = (
                columns[name].mean(dtype=np.float64) / self.info.outputs for name in ("absolute", "squared")
            )
            return Summary({"mae": float(absolute), "rmse": float(np.sqrt(squared))})
        each = metrics.regression_scores(self.in_own_units(columns["targets"]), self.in_own_units(columns["outputs"]))
        values = {"mae": each["mae"].mean(), "rmse": np.sqrt(np.square(each["rmse"]).mean()), "r2": each["r2"].mean()}
        details: dict[str, Json] = {}
        if 1 < self.info.outputs <= _MOST_NAMED:
            details["per_target"] = metrics.by_name(self.target_names, each)
        return Summary({name: float(value) for name, value in values.items()}, details)

    def describe(self, evaluation: Evaluation, dataset: Dataset) -> dict[str, Json]:
        if "outputs" not in evaluation.columns:
            return super().describe(evaluation, dataset)
        targets, guesses = (
            self.in_own_units(evaluation.columns[name])[:, :_MOST_DRAWN] for name in ("targets", "outputs")
        )
        shown = np.unique(np.linspace(0, len(targets) - 1, _MOST_POINTS).round().astype(int))
        scatters = [
            {"name": name, "true": true[shown].tolist(), "predicted": predicted[shown].tolist()}
            for name, true, predicted in zip(self.target_names, targets.T, guesses.T, strict=False)
        ]

        def verdict(row: int) -> dict[str, Json]:
            label, guess = (", ".join(f"{value:.6g}" for value in each[row]) for each in (targets, guesses))
            return {"label": label, "guess": guess}

        mistakes = self.mistakes(evaluation, dataset, verdict)
        return {"scores": evaluation.details.get("per_target"), "scatters": scatters, "mistakes": mistakes}

    def target_text(self, target: np.ndarray) -> str:
        return ", ".join(f"{value:.4g}" for value in self.in_own_units(target.reshape(1, -1))[0, :_MOST_DRAWN])

    def decode(self, outputs: np.ndarray, sources: Sequence["str | Sample"], top: int) -> Iterator[Prediction]:
        names = self.preprocessor.target_names
        for values in self.in_own_units(outputs.reshape(len(outputs), -1)).tolist():
            if len(values) == 1:
                yield {"value": values[0]}
            else:
                yield {"value": values, "values": dict(zip(names, values, strict=True))} if names else {"value": values}
