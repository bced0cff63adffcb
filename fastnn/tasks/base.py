"""`Task`: all that differs between one kind of job and another. The trainer and the commands ask it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from fastnn import nn
from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.core.modes import no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor, tensor
from fastnn.data.base import DataInfo, Dataset, Fields, Preprocessor, Sample, Split
from fastnn.errors import UserError
from fastnn.nn.objective import LossSettings
from fastnn.step.compile import Compiled
from fastnn.step.options import Compute
from fastnn.tasks.pictures import png
from fastnn.tasks.settings import SampleSettings

Batch = Mapping[str, Tensor]
Columns = Mapping[str, np.ndarray]  # what was observed of a split, each as (samples, values)
Json: TypeAlias = "str | float | Sequence[Json] | Mapping[str, Json] | None"
Prediction = dict[str, "Json | np.ndarray"]
Threshold: TypeAlias = float | Sequence[float] | Literal["auto"] | None

MISTAKES = 24  # that a report shows


class Losses(NamedTuple):
    """Sums over the batch, or tensors whose first axis is the batch's. The mean loss is Σ loss ÷ Σ weight."""

    loss: Tensor
    weight: Tensor
    logged: Mapping[str, Tensor] = {}  # further terms, which are divided by the same weight
    outputs: Tensor | None = None  # the model's, if they came on the way
    correct: Tensor | None = None  # whether each target was guessed, likewise


class Criterion(Protocol):
    """What calls the model: a built-in task itself, or what takes its place."""

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def losses(self, model: nn.Module, batch: Batch, summed: bool) -> Losses: ...


@dataclass(frozen=True)
class Summary:
    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Json] = field(default_factory=dict)  # the rest of `eval --json`
    thresholds: list[float] = field(default_factory=list)  # those that were chosen on these samples


@dataclass(frozen=True)
class Evaluation(Summary):
    split: Split = "val"
    samples: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # their numbers in the split
    columns: Columns = field(default_factory=dict)
    count: int = 0  # of the user's samples, of which a packed row holds several

    @property
    def losses(self) -> np.ndarray:
        """Each sample's mean loss."""
        loss, weight = self.columns["loss"][:, 0], self.columns["weight"][:, 0]
        return np.divide(loss, weight, out=np.zeros_like(loss), where=weight > 0)


class Task:
    """For a task of your own, define `loss`, and `outputs` if the model is not simply called on the input.

    The rest is what fastnn asks of the task that the data is for. These defaults are for data that names none.
    """

    def loss(self, model: nn.Module, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """A loss for each sample; or a dict of such, in which "loss" is trained on and the rest are logged."""
        raise UserError(f"{type(self).__name__} must define loss(self, model, batch)", ("task", "class"))

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """What is judged, predicted and exported."""
        return model(batch["input"], **{name: batch[name] for name in keyword_fields(model, batch)})

    name: ClassVar[str] = "custom"  # as in `DataInfo.task`
    outputs_are: ClassVar[str] = "outputs"  # what `DataInfo.outputs` counts
    exported_name: ClassVar[str] = "outputs"
    metrics: tuple[str, ...] = ()  # that `train.best_metric` can name, besides the loss
    best_metric = "loss"
    ranks_labels: ClassVar[bool] = False  # so that `predict --top` applies
    predicts_masks: ClassVar[bool] = False
    writes_text: ClassVar[bool] = False

    def bind(self, info: DataInfo, preprocessor: Preprocessor, loss: LossSettings, threshold: Threshold) -> None:
        self.info, self.preprocessor = info, preprocessor
        self.criterion: Criterion = self
        self.decide_at(threshold)

    def decide_at(self, threshold: Threshold) -> None:
        if threshold is not None:
            raise UserError(
                "a threshold is for two classes, or for multi-label data: remove it", ("train", "threshold")
            )

    @property
    def class_names(self) -> Sequence[str]:
        return self.preprocessor.class_names or [str(number) for number in range(self.info.outputs)]

    # Training

    def output_shape(self, specs: Mapping[str, Spec]) -> Shape | None:
        """What the model must give for one sample of batches like these."""
        return None

    def fits(self, shape: Shape, specs: Mapping[str, Spec]) -> bool:
        """Whether outputs of that shape, for one sample, can be judged."""
        return shape == self.output_shape(specs)

    def losses(self, model: nn.Module, batch: Batch, summed: bool) -> Losses:
        raise UserError(
            'the samples have no "input" and "target" that a built-in task could take: name a task of your own, as '
            "`task: {file: my_task.py, class: MyTask}`, or say which it is, as data.task",
            ("data",),
        )

    def balanced(self, targets: np.ndarray) -> Criterion:
        """For `data.balance: weights`: a loss in which rare classes count more."""
        raise UserError(f"there are no classes to balance in {self.name}: remove it", ("data", "balance"))

    def sampling_weights(self, targets: np.ndarray) -> np.ndarray:
        """For `data.balance: sampling`: how often to draw each sample."""
        raise UserError(f"a sample has no class to be drawn by in {self.name}: remove it", ("data", "balance"))

    def divergence(self, outputs: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        """For distillation: how far the outputs are from a teacher's, for each target."""
        raise UserError("a task of your own can call a teacher itself: remove this block", ("distill",))

    def sampler(
        self, model: nn.Module, dataset: Dataset, wanted: SampleSettings, compute: Compute, seed: int
    ) -> Callable[[], str] | None:
        """What writes a text at each evaluation."""
        return None

    # Judging

    def require_validation(self, dataset: Dataset) -> None:
        """Before training: refuse a validation set that cannot give `best_metric`, or a threshold."""

    def observe(self, model: nn.Module, batch: Batch, losses: Losses) -> Batch:
        """On the device: what `summarize` and `describe` need of each sample."""
        return {}

    def summarize(self, columns: Columns) -> Summary:
        """The metrics of a whole split, so that none depends on how it was cut into batches."""
        return Summary()

    def describe(self, evaluation: Evaluation, dataset: Dataset) -> dict[str, Json]:
        """This task's part of evaluation.json, which the report is drawn from."""
        return {"mistakes": self.mistakes(evaluation, dataset, lambda row: {})}

    def mistakes(
        self,
        evaluation: Evaluation,
        dataset: Dataset,
        verdict: Callable[[int], dict[str, Json]],
        is_wrong: np.ndarray | None = None,
    ) -> list[Json]:
        """The samples with the highest loss, each with its place in the user's files. `verdict` takes a row."""
        losses, names = evaluation.losses, dataset.names.get(evaluation.split)
        rows = np.arange(len(losses)) if is_wrong is None else np.flatnonzero(is_wrong)
        found: list[Json] = []
        for row in rows[np.argsort(-losses[rows], kind="stable")[:MISTAKES]].tolist():
            sample = int(evaluation.samples[row])
            place = {"sample": sample, "name": names[sample] if names else None, "loss": float(losses[row])}
            found.append({**place, "png": png(dataset.picture(evaluation.split, sample)), **verdict(row)})
        return found

    def show_sample(self, picture: np.ndarray, target: np.ndarray) -> Json:
        """For the report: a training image, and its target."""
        return {"png": png(picture), "label": ""}

    # Predicting

    def predictor(self, model: nn.Module, device: str, compute: Compute) -> Callable[[Fields], np.ndarray]:
        """From a batch on the host to the outputs that `decode` reads."""
        names: list[str] = []
        compiled = Compiled(
            lambda *fields: self.criterion.outputs(model, dict(zip(names, fields, strict=True))), compute.fusion
        )

        def predict(fields: Fields) -> np.ndarray:
            names[:] = fields
            with compute.active(), no_grad():
                outputs = compiled(*(tensor(each, device=device) for each in fields.values()))[0]
                return outputs.to(dtypes.float32).numpy()

        return predict

    def decode(self, outputs: np.ndarray, sources: Sequence["str | Sample"], top: int) -> Iterator[Prediction]:
        """An answer for each row of `outputs`, which the model gave for `sources`."""
        return ({"output": row.tolist()} for row in outputs)


def keyword_fields(model: nn.Module, fields: Iterable[str]) -> list[str]:
    """Those of a batch's further fields that the model's `forward` has arguments for."""
    if not (others := [name for name in fields if name not in ("input", "target")]):
        return []
    parameters = inspect.signature(type(model).forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in others if takes_any or name in list(parameters)[2:]]


def per_sample(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values.flatten(1).sum(1)
