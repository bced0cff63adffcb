"""The next token, at each position. The model gives (N, T, vocabulary), and targets are int64 (N, T)."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastnn import nn
from fastnn.core.backend import Shape, get_backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import IGNORED, DataInfo, Dataset, Fields, Preprocessor, Sample
from fastnn.nn.objective import ClassObjective, LossSettings
from fastnn.step.options import Compute
from fastnn.tasks.base import Batch, Columns, Evaluation, Json, Losses, Prediction, Summary, Threshold, per_sample
from fastnn.tasks.classification import probabilities, ranked
from fastnn.tasks.settings import SampleSettings
from fastnn.tasks.supervised import OnClasses

_LARGEST_EXPONENT = 700


class LanguageModel(OnClasses):
    name = "language_model"
    outputs_are = "tokens"
    ranks_labels = writes_text = True

    def bind(self, info: DataInfo, preprocessor: Preprocessor, loss: LossSettings, threshold: Threshold) -> None:
        super().bind(info, preprocessor, loss, threshold)
        assert isinstance(self.objective, ClassObjective)
        self.objective.find_layout(info.outputs)
        is_likelihood = self.objective.name == "cross_entropy" and not (loss.label_smoothing or loss.class_weights)
        self.metrics = ("accuracy", "perplexity") if is_likelihood else ("accuracy",)

    def output_shape(self, specs: Mapping[str, Spec]) -> Shape:
        return *self.info.input_shape, self.info.outputs

    def fits(self, shape: Shape, specs: Mapping[str, Spec]) -> bool:
        """A head may be padded, as to 50,304 outputs. The ids past the vocabulary are never generated."""
        return bool(shape) and shape[:-1] == self.info.input_shape and shape[-1] >= self.info.outputs

    def divergence(self, outputs: Tensor, teachers: Tensor, temperature: float) -> Tensor:
        shared = min(outputs.shape[-1], teachers.shape[-1])
        return super().divergence(outputs[..., :shared], teachers[..., :shared], temperature)

    def sampler(
        self, model: nn.Module, dataset: Dataset, wanted: SampleSettings, compute: Compute, seed: int
    ) -> Callable[[], str] | None:
        if self.preprocessor.tokenizer is None or not wanted.max_tokens:
            return None
        from fastnn.generation.sampling import TextSampler

        sampler = TextSampler(model, self.preprocessor.tokenizer, context=self.info.input_shape[0], compute=compute)
        if question := dataset.question(wanted.prompt):
            return lambda: sampler.answer(question, wanted.max_tokens, seed, wanted.temperature)
        return lambda: sampler.sample(wanted.max_tokens, seed, wanted.prompt, wanted.temperature)

    def observe(self, model: nn.Module, batch: Batch, losses: Losses) -> Batch:
        targets, correct = batch["target"], losses.correct  # from the loss, so that the logits need not be kept
        if correct is None:
            correct = (self.judged_outputs(model, batch, losses).argmax(-1) == targets).float()
        return {"correct": per_sample(correct), "counted": per_sample((targets != IGNORED).float())}

    def summarize(self, columns: Columns) -> Summary:
        loss, correct, counted = (columns[name].sum(dtype=np.float64) for name in ("loss", "correct", "counted"))
        values = {"accuracy": float(correct / counted)}
        if "perplexity" in self.metrics and self.criterion is self and loss / counted < _LARGEST_EXPONENT:
            values["perplexity"] = math.exp(loss / counted)
        return Summary(values)

    def describe(self, evaluation: Evaluation, dataset: Dataset) -> dict[str, Json]:
        return super().describe(evaluation, dataset) if dataset.names.get(evaluation.split) else {}

    def predictor(self, model: nn.Module, device: str, compute: Compute) -> Callable[[Fields], np.ndarray]:
        """The logits of the token after each text."""
        from fastnn.generation.decoder import Decoder

        tokenizer = self.preprocessor.tokenizer

        def after(ids: list[int]) -> np.ndarray:
            decoder = Decoder(model, self.info.input_shape[0], len(ids), replace(compute, replay=False), cache=False)
            decoder.start([ids])
            return get_backend(device).download(decoder.logits())[
                :, : tokenizer.size if tokenizer else self.info.outputs
            ]

        return lambda fields: np.concatenate([after(ids.tolist()) for ids in fields["input"]])

    def decode(self, outputs: np.ndarray, sources: Sequence["str | Sample"], top: int) -> Iterator[Prediction]:
        tokenizer = self.preprocessor.tokenizer
        for row, chances in zip(outputs, probabilities(outputs, self.objective), strict=True):
            order = np.argsort(-row, kind="stable")[:top].tolist()
            yield ranked([tokenizer.decode([each]) if tokenizer else str(each) for each in order], chances[order], top)
