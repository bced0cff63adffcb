"""What a checkpoint knows of the user's data set: its samples' layout. Preparing them is the class's own work."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from fastnn.data import stored
from fastnn.data.base import IGNORED, DataInfo, Fields, Preprocessor, Sample
from fastnn.data.python.source import KEY, Field, Layout, Source, named
from fastnn.errors import UserError
from fastnn.files import JsonObject


@dataclass(frozen=True)
class PythonPreprocessor(Preprocessor):
    layout: Layout
    info: DataInfo
    class_names: Sequence[str] | None = None
    ignore_index: int = IGNORED

    @classmethod
    def load(cls, folder: Path, values: JsonObject) -> PythonPreprocessor:
        layout = {name: Field(tuple(shape), dtype) for name, (shape, dtype) in values["layout"].items()}
        info = DataInfo(**values["info"] | {"input_shape": tuple(values["info"]["input_shape"])})
        return cls(layout, info, values["class_names"], values["ignore_index"])

    def files(self) -> dict[str, bytes]:
        return stored.files("python", **asdict(self))

    def checked(self, source: Source, ids: Sequence[int], seeds: Sequence[int]) -> Fields:
        """Those samples, if the task can take them."""
        fields = dict(source.load(ids, seeds, self.layout))
        if self.info.target.holds == "class":
            targets = fields["target"].astype(np.int64, copy=False)
            fields["target"] = np.where(targets == self.ignore_index, IGNORED, targets)
        for name, values in fields.items():
            for is_wrong, problem in self._faults(name, values):
                if is_wrong.any():
                    where = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
                    raise UserError(
                        f"{name!r} of {source.place(ids[int(where[0])])} holds {values[where]}, {problem}", KEY
                    )
        return fields

    def _faults(self, name: str, values: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
        info = self.info
        if values.dtype.kind == "f":
            yield ~np.isfinite(values), "which is not a finite float32: fill it in, or leave the sample out"
        if name == "input" and info.vocabulary:
            problem = (
                f"and token ids run from 0 to {info.vocabulary - 1}: give floats for amounts, or set data.vocab_size"
            )
            yield (values < 0) | (values >= info.vocabulary), problem
        if name == "target" and info.target.holds == "class":
            problem = f"and classes run from 0 to {info.outputs - 1}: mend it, or set data.classes or data.ignore_index"
            yield ((values < 0) & (values != IGNORED)) | (values >= info.outputs), problem
        if name == "target" and info.target.holds == "labels":
            yield (values < 0) | (values > 1), "and a label is 0 or 1: mend it, or set data.task=regression"

    @property
    def _inputs(self) -> Layout:
        return {name: field for name, field in self.layout.items() if name != "target"}

    def convert(self, samples: Sequence[Sample | Mapping[str, np.ndarray]]) -> Fields:
        """Each is an input as the data set gives it, or a dict of its fields."""
        rows = [named(sample, f"input {number}") for number, sample in enumerate(samples)]
        for number, row in enumerate(rows):
            for name, wanted in self._inputs.items():
                found = Field(row[name].shape, row[name].dtype.name) if name in row else None
                if not found or found.shape != wanted.shape or (found.dtype == "uint8") > (wanted.dtype == "uint8"):
                    raise UserError(
                        f"input {number} has {found or 'nothing'} as {name!r}, and the model takes {wanted}: "
                        "prepare it as the data set's __getitem__ does"
                    )
        return {name: np.stack([row[name] for row in rows]).astype(each.dtype) for name, each in self._inputs.items()}

    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], Fields]]:
        """A .npy file of inputs, or a .npz file with an array for each field."""
        for name in inputs:
            arrays = self._arrays_in(name)
            for start in range(0, count := len(next(iter(arrays.values()))), batch_size):
                rows = range(start, min(start + batch_size, count))
                samples = [{field: each[row] for field, each in arrays.items()} for row in rows]
                yield [f"{name}[{row}]" for row in rows], self.convert(samples)

    def _arrays_in(self, name: str) -> Fields:
        first, wanted = next(iter(self._inputs.items()))
        try:
            loaded = np.load(name)
            arrays = {first: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"{name} is no NumPy file. The model was trained on a Python class, so give it a .npy file of inputs "
                f"that are prepared as the class's __getitem__ does: {wanted}"
            ) from error
        arrays = {first: next(iter(arrays.values()))} if len(arrays) == 1 else arrays
        arrays = {field: each for field, each in arrays.items() if field in self._inputs}
        if first not in arrays or len({each.shape[:1] for each in arrays.values()}) > 1:
            raise UserError(f"{name} must hold an array, with a row for each sample, for each of {list(self._inputs)}")
        return {field: each[None] for field, each in arrays.items()} if arrays[first].shape == wanted.shape else arrays
