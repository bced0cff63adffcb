"""A model's answers for images, rows of a table, or texts."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastnn.core import dtypes
from fastnn.core.modes import no_grad
from fastnn.core.tensor import tensor
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.errors import RunError, UserError
from fastnn.generation.decoder import Decoder
from fastnn.infer.source import Trained
from fastnn.step.compile import Compiled

Prediction = dict[str, Any]
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@]")  # to a spreadsheet; a signed number is not one


def predict(
    trained: Trained, inputs: Sequence[str], top: int = 1, batch_size: int = 64, skip_unreadable: bool = False
) -> Iterator[Prediction]:
    """For each input, `input` and either `value`, or `label` and `probability`. With `top` over 1, `top` lists that
    many labels. A language model's labels are the next token.
    """
    if top < 1 or batch_size < 1:
        raise ValueError("top and batch_size must be 1 or more")
    inputs = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if isinstance(trained.preprocessor, ImagePreprocessor):
        batches = trained.preprocessor.read(inputs, batch_size, skip_unreadable)
    elif skip_unreadable:
        raise UserError("--skip-unreadable is for images, and this model takes none: leave it out")
    else:
        batches = trained.preprocessor.read(inputs, batch_size)
    forward = Compiled(trained.model)
    for names, batch in batches:
        if trained.info.task == "language_model":
            outputs = np.concatenate([_next_token_logits(trained, ids.tolist()) for ids in batch])
        else:
            with trained.compute.active(), no_grad():
                outputs = forward(tensor(batch, device=trained.backend.device))[0].to(dtypes.float32).numpy()
        outputs = outputs.astype(np.float64)
        if not (finite := np.isfinite(outputs).all(1)).all():
            raise RunError(
                f"the model's output for {names[finite.argmin()]} is not finite: check it, or use precision fp32"
            )
        if trained.info.task == "regression":
            for name, values in zip(names, trained.preprocessor.target_values(outputs).tolist(), strict=True):
                yield {"input": name, "value": values[0] if len(values) == 1 else values}
        else:
            yield from ({"input": name} | _ranked(trained, row, top) for name, row in zip(names, outputs, strict=True))


def _next_token_logits(trained: Trained, ids: list[int]) -> np.ndarray:
    once = replace(trained.compute, replay=False)
    decoder = Decoder(trained.model, trained.info.input_shape[0], len(ids), once, cache=False)
    decoder.start([ids])
    return trained.backend.download(decoder.logits())[:, : trained.preprocessor.tokenizer.size]


def _ranked(trained: Trained, logits: np.ndarray, top: int) -> Prediction:
    def label(index: int) -> str:
        if trained.info.task == "language_model":
            return trained.preprocessor.tokenizer.decode([index])
        return str(trained.preprocessor.class_names[index] if trained.preprocessor.class_names else index)

    weights = _probabilities(logits, trained.config.get("loss", {}).get("type"))
    order = np.argsort(-logits, kind="stable")[:top].tolist()
    best = [{"label": label(index), "probability": float(weights[index])} for index in order]
    return best[0] | ({"top": best} if top > 1 else {})


def _probabilities(outputs: np.ndarray, loss: str | None) -> np.ndarray:
    """What the outputs mean depends on the loss that they were trained for."""
    if loss in ("bce", "mse", "l1", "huber", "smooth_l1", "gaussian_nll"):
        return outputs.clip(0, 1)
    if loss in ("bce_with_logits", "dice"):
        return np.exp(-np.logaddexp(0, -outputs))
    weights = np.exp(outputs - outputs.max())
    return weights / weights.sum()


def cells(prediction: Prediction) -> Prediction:
    """As one flat row: `label`, `probability`, `label_2`, `probability_2`, and so on."""
    values = prediction.get("value")
    answers = [{"value": each} for each in values] if isinstance(values, list) else prediction.get("top")
    row = {"input": prediction["input"]}
    for place, answer in enumerate(answers or [prediction], 1):
        row |= {key if place == 1 else f"{key}_{place}": value for key, value in answer.items()}
    return row


def as_csv(predictions: Iterable[Prediction]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)  # its lines end in CR LF, and so it quotes a cell that holds either
    for number, row in enumerate(map(cells, predictions)):
        if not number:
            writer.writerow(row)
        writer.writerow(map(_inert, row.values()))
    return text.getvalue()


def _inert(cell: str | float) -> str | float:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
