"""A model's answers for images, rows of a table, texts, or arrays."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

import numpy as np

from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo, Fields, Preprocessor, Sample
from fastnn.data.images.preprocessor import ImagePreprocessor
from fastnn.errors import RunError, UserError
from fastnn.infer.embeddings import embeddings_of
from fastnn.tasks.base import Prediction
from fastnn.trainer.source import Trained

Input: TypeAlias = "str | os.PathLike[str] | Sample"
Cell = str | float
_SINGULAR = {"probabilities": "probability", "values": "value", "shares": "share"}
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@]")  # to a spreadsheet; a signed number is not one

_WORTH_COMPILING = 8  # inputs in a last batch: on a CPU, NumPy is done with fewer before their kernels are built


def predict(
    trained: Trained,
    inputs: "Input | Iterable[Input]",
    top: int = 1,
    batch_size: int = 64,
    skip_unreadable: bool = False,
    *,
    threshold: float | None = None,
    embeddings: bool = False,
    data: Mapping[str, object] | None = None,
) -> Iterator[Prediction]:
    """For each input, in order: `input`, and the task's answer. With `top` over 1, `top` lists that many labels.

    An input is a path, a text, a PIL image or an array; those in memory are named by their position. `threshold`
    takes the place of the stored one. With `embeddings`, each answer has an `embedding`. `data` has keys of the `data`
    block, for tables that are written another way.
    """
    if top < 1 or batch_size < 1:
        raise ValueError("top and batch_size must be 1 or more")
    if not (trained.has_head or embeddings):
        raise UserError("this model has no head, so it gives only embeddings")
    task = trained.task(threshold)
    preprocessor = trained.preprocessor.reading_with(**data) if data else trained.preprocessor
    if skip_unreadable and not isinstance(preprocessor, ImagePreprocessor):
        raise UserError("--skip-unreadable is for images, and this model takes none: leave it out")
    device, computes = trained.backend.device, (trained.compute, replace(trained.compute, fusion=False))
    compiled, plain = (task.predictor(trained.model, device, compute) for compute in computes)
    for names, sources, batch in _batches(preprocessor, _listed(inputs, trained.info), batch_size, skip_unreadable):
        fields = batch if isinstance(batch, Mapping) else {"input": batch}
        if not trained.has_head:
            for name, vector in zip(names, embeddings_of(trained, task, fields), strict=True):
                yield {"input": name, "embedding": vector}
            continue
        outputs = (plain if device == "cpu" and len(names) < min(batch_size, _WORTH_COMPILING) else compiled)(fields)
        if len(outputs) != len(names):
            raise RunError(f"the model gives {len(outputs)} outputs for {len(names)} inputs")
        if not (finite := np.isfinite(outputs).reshape(len(names), -1).all(1)).all():
            raise RunError(
                f"the model's output for {names[finite.argmin()]} is not finite: check it, or use precision fp32"
            )
        vectors = embeddings_of(trained, task, fields) if embeddings else None
        for row, answer in enumerate(task.decode(outputs, sources, top)):
            yield {"input": names[row], **answer, **({} if vectors is None else {"embedding": vectors[row]})}


def _listed(inputs: object, info: DataInfo) -> Iterable[object]:
    """One input, or several."""
    if hasattr(inputs, "columns"):
        raise UserError("save the table, and give its path: its columns are then found by name")
    inputs = inputs.numpy() if isinstance(inputs, Tensor) else inputs
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], int | float):
        return [inputs] if info.input_shape != (1,) else [[each] for each in inputs]
    if hasattr(inputs, "shape"):
        array = np.asarray(inputs)
        return [array] if _is_one_sample(array.shape, info) else array
    return inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping) else [inputs]


def _is_one_sample(shape: tuple[int, ...], info: DataInfo) -> bool:
    if info.input_kind == "image":  # three axes are (H, W, C), or else a stack of grey images
        return (
            len(shape) < 3
            or shape == info.input_shape
            or (len(shape) == 3 and shape[2] in (1, 3, 4, info.input_shape[0]))
        )
    return len(shape) <= len(info.input_shape) and (info.input_shape != (1,) or shape in ((), (1,)))


def _batches(
    preprocessor: Preprocessor, inputs: Iterable[object], size: int, skip_unreadable: bool
) -> Iterator[tuple[Sequence[str | int], Sequence["str | Sample"], np.ndarray | Fields]]:
    """Names, sources and the model's inputs."""
    for is_path, group in itertools.groupby(enumerate(inputs), lambda pair: isinstance(pair[1], str | os.PathLike)):
        if is_path:
            paths = [os.fspath(each) for _, each in group]  # type: ignore[call-overload]
            options = {"skip_unreadable": True} if skip_unreadable else {}
            yield from ((names, names, batch) for names, batch in preprocessor.read(paths, size, **options))
        while part := list(itertools.islice(group, size)):
            samples = [_in_memory(each) for _, each in part]
            yield [position for position, _ in part], samples, preprocessor.convert(samples)


def _in_memory(sample: object) -> Sample:
    if isinstance(sample, list | tuple):  # a table's row may mix numbers and words
        return np.array(sample, object if any(isinstance(each, str | None) for each in sample) else None)
    if isinstance(sample, Tensor):
        return sample.numpy()
    return np.asarray(sample) if hasattr(sample, "shape") else sample  # type: ignore[return-value]


def cells(prediction: Prediction) -> dict[str, Cell]:
    """As one flat row: `label`, `probability`, `label_2`, and so on; and a column for each name of a mapping."""
    row: dict[str, Cell] = {}
    for key, value in prediction.items():
        if key == "value" and "values" in prediction:
            continue
        if isinstance(value, str | int | float):
            row[key] = value
        elif isinstance(value, Mapping):
            row |= {f"{_SINGULAR.get(key, key)}_{name}": cast(Cell, each) for name, each in value.items()}
        elif isinstance(value, list) and all(isinstance(each, str) for each in value):
            row[key] = "; ".join(value)
        elif isinstance(value, list):
            for place, each in enumerate(np.ravel(value).tolist(), 1):
                named = each if isinstance(each, Mapping) else {key: each}
                row |= {name if place == 1 else f"{name}_{place}": cell for name, cell in named.items()}
    return row


def as_csv(predictions: Iterable[Prediction]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)  # its lines end in CR LF, and so it quotes a cell that holds either
    for number, row in enumerate(map(cells, predictions)):
        if not number:
            writer.writerow(row)
        writer.writerow(map(_inert, row.values()))
    return text.getvalue()


def _inert(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
