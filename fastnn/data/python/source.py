"""Samples from the user's object, as arrays. What one holds depends on its number and a seed, whoever loads it."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnn.config.own_code import blamed_on
from fastnn.core import random as noise
from fastnn.core.backend import Shape, get_backend
from fastnn.core.tensor import Tensor
from fastnn.data.base import Fields, Split
from fastnn.errors import UserError

KEY = ("data",)


class Field(NamedTuple):
    shape: Shape  # of one sample
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


Layout = Mapping[str, Field]


def as_array(value: object, place: str) -> np.ndarray:
    """Floats become float32 and integers int64. uint8 and bool stay."""
    try:
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{place} is not an array: {error}", KEY) from None
    if array.dtype.kind not in "biuf" or not array.size:
        what = "is empty" if not array.size else f"is {repr(value)[:60]}"
        raise UserError(f"{place} {what}: give numbers, with a class as its number, or leave it out", KEY)
    if array.dtype in (np.uint8, np.bool_):
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False)


def named(item: object, place: str) -> dict[str, np.ndarray]:
    """A sample's fields. A pair is the input and the target, and an array alone is the input."""
    if isinstance(item, tuple | list) and (isinstance(item, tuple) or len(item) <= 2):
        if len(item) not in (1, 2):
            raise UserError(f"{place} has {len(item)} parts: give (input, target), or a dict of arrays", KEY)
        item = dict(zip(("input", "target"), item, strict=False))
    parts = item if isinstance(item, Mapping) and item else {"input": item}
    return {str(name): as_array(value, f"{name!r} of {place}") for name, value in parts.items()}


class Source:
    """One split. `data` has `__len__` and `__getitem__`, or is whole arrays: a pair, a dict or a `TensorDataset`."""

    def __init__(self, data: object, split: Split, rows: np.ndarray | None = None) -> None:
        self.data, self.split, self.arrays = data, split, _whole_arrays(data, f"the {split} data")
        kind = type(data)
        getter: Callable[..., object] | None = getattr(kind, "__getitem__", None)
        if self.arrays is None and not (getter and hasattr(kind, "__len__")):
            mend = "give its .dataset" if hasattr(data, "dataset") else "so that a run can resume, it needs both"
            raise UserError(f"{kind.__name__} lacks __len__ or __getitem__: {mend}", KEY)
        self.file = Path(inspect.getfile(getter)) if inspect.isfunction(getter) else None
        with blamed_on(self.file, KEY, f"in len() of the {split} data"):
            count = len(next(iter(self.arrays.values()))) if self.arrays else len(data)  # type: ignore[arg-type]
        self.rows = np.arange(count) if rows is None else rows  # of `data`, where it is shared with another split
        if not len(self.rows):
            raise UserError(f"the {split} data has no samples", KEY)

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, sample_id: int) -> str:
        return f"sample {self.rows[sample_id]} of the {self.split} data"

    def layout(self) -> Layout:
        return {name: Field(each.shape[1:], each.dtype.name) for name, each in self.load([0], [0]).items()}

    def load(self, ids: Sequence[int], seeds: Sequence[int], layout: Layout | None = None) -> Fields:
        """These samples, stacked. Each is loaded with the global random generators set to its seed."""
        if self.arrays is not None:
            return self._fitted({name: each[self.rows[ids]] for name, each in self.arrays.items()}, ids[0], layout)
        samples = []
        with _generators_restored():
            for number, seed in zip(ids, seeds, strict=True):
                with _seeded(seed), blamed_on(self.file, KEY, f"for {self.place(number)}"):
                    item = self.data[int(self.rows[number])]  # type: ignore[index]
                one = {name: each[None] for name, each in named(item, self.place(number)).items()}
                samples.append(self._fitted(one, number, layout))
        return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}

    def _fitted(self, fields: Fields, number: int, layout: Layout | None) -> Fields:
        if layout is None:
            return fields
        if fields.keys() != layout.keys():
            raise UserError(f"{self.place(number)} has {list(fields)}, and the first has {list(layout)}", KEY)
        for name, wanted in layout.items():
            found = Field(fields[name].shape[1:], fields[name].dtype.name)
            if found.shape != wanted.shape or not (found == wanted or _widens(found, wanted)):
                mend = "resize, crop or pad all to one shape" if found.shape != wanted.shape else "give all one type"
                raise UserError(
                    f"{name!r} of {self.place(number)} is {found}, and the first's is {wanted}: {mend}", KEY
                )
        return {name: fields[name].astype(wanted.dtype, copy=False) for name, wanted in layout.items()}


def _widens(found: Field, wanted: Field) -> bool:
    """A whole number may stand among floats. Bytes may not: they are pixels that someone forgot to scale."""
    return found.dtype != "uint8" and (wanted.dtype == "float32" or (found.dtype, wanted.dtype) == ("bool", "int64"))


def _whole_arrays(data: object, place: str) -> dict[str, np.ndarray] | None:
    if type(data).__name__ == "TensorDataset":  # PyTorch's or ours, but no subclass with a `__getitem__` of its own
        data = tuple(data.tensors)  # type: ignore[attr-defined]
    parts = data.values() if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data]
    if not parts or not all(len(getattr(part, "shape", ())) and hasattr(part, "__array__") for part in parts):
        return None
    arrays = named(data, place)
    if len({len(each) for each in arrays.values()}) > 1:
        counts = ", ".join(f"{len(each):,} of {name!r}" for name, each in arrays.items())
        raise UserError(f"{place} has {counts}: the first axis of each array must count the samples", KEY)
    return arrays


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):  # for torchvision's transforms
        torch.default_generator.manual_seed(seed)
    with noise.keyed(get_backend("cpu"), np.array([seed, 0], np.int64)):
        yield


@contextmanager
def _generators_restored() -> Iterator[None]:
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])


def seeds_for(count: int, *entropy: int) -> np.ndarray:
    return np.random.default_rng([each % 2**63 for each in entropy]).integers(2**63, size=count)


def fixed_seeds(ids: np.ndarray) -> np.ndarray:
    """For evaluation, which must see the same samples every time."""
    return ids + (1 << 40)
