"""How an array of features becomes a model's input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from fastnn.data import stored
from fastnn.data.arrays import numbered_batches, read_inputs, real_numbers
from fastnn.data.base import Preprocessor, Sample
from fastnn.errors import UserError
from fastnn.files import JsonObject

Scale = tuple[tuple[float, ...], tuple[float, ...]]  # means and standard deviations


@dataclass(frozen=True)
class ArrayPreprocessor(Preprocessor):
    """`mean` and `std` are for the last axis."""

    shape: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    class_names: Sequence[str] | None = None
    target_mean: Sequence[float] = ()
    target_std: Sequence[float] = ()
    task: str = "classification"  # or regression, wherever there is a `target_mean`

    @classmethod
    def load(cls, folder: Path, values: JsonObject) -> ArrayPreprocessor:
        return cls(**values)

    def files(self) -> dict[str, bytes]:
        return stored.files("array", **asdict(self))

    def normalise(self, x: np.ndarray, place: str) -> np.ndarray:
        x = x[:, None] if x.ndim == 1 and tuple(self.shape) == (1,) else x
        if x.shape[1:] != tuple(self.shape):
            raise UserError(f"{place} has samples of shape {x.shape[1:]}, and the model takes {tuple(self.shape)}")
        return standardized(x, self.mean, self.std)

    def target_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.target_std) + np.array(self.target_mean) if self.target_mean else outputs

    def convert(self, samples: Sequence[Sample]) -> np.ndarray:
        rows = [self.normalise(np.asarray(sample)[None], "the input") for sample in samples]
        return real_numbers(np.concatenate(rows), "the input")

    def read(self, inputs: Sequence[str], batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
        for name in inputs:
            x = read_inputs(Path(name))
            for names, part in numbered_batches(name, x[None] if x.shape == tuple(self.shape) else x, batch_size):
                yield names, self.normalise(part, name)


def scale_of(values: np.ndarray) -> Scale:
    """Along the last axis. A constant gets a standard deviation of 1."""
    rows = values.reshape(-1, values.shape[-1])
    std = np.where(rows.max(0) > rows.min(0), rows.std(0, dtype=np.float64), 1.0)
    return tuple(rows.mean(0, dtype=np.float64).tolist()), tuple(std.tolist())


def standardized(values: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> np.ndarray:
    """Worked out in float64, so that a small standard deviation about a large mean survives."""
    centred = values - np.array(mean, np.float64)
    centred /= np.array(std)
    return centred.astype(np.float32)
