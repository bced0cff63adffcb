"""NumPy's files, as the inputs of any model that takes arrays."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from fastnn.errors import UserError

_PATH = ("data", "path")
_INPUTS = ("x", "x_test", "x_val")


def load(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """A .npy file's array is called `x`. A file's only array is always wanted."""
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x": loaded}
        with loaded:
            return {name: np.atleast_1d(loaded[name]) for name in loaded.files if is_wanted(name) or len(loaded) == 1}
    except FileNotFoundError:
        raise UserError(f"{path} does not exist", _PATH) from None
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is not a whole NumPy file of numbers or strings. Python objects are never unpickled: "
            "convert them with `astype`, and save with `numpy.savez`",
            _PATH,
        ) from error


def read_inputs(path: Path) -> np.ndarray:
    """For `predict`: a .npy file, or a .npz file's only array, else its `x`, `x_test` or `x_val`."""
    found = load(path, _INPUTS.__contains__)
    name = next(iter(found)) if len(found) == 1 else next((name for name in _INPUTS if name in found), None)
    if name is None:
        raise UserError(f"{path} has no array called x, x_test or x_val")
    return real_numbers(np.atleast_1d(found[name]), str(path))


def real_numbers(array: np.ndarray, place: str) -> np.ndarray:
    if array.dtype.kind not in "biuf" or not array.size:
        raise UserError(f"{place} must hold real numbers, and is {array.dtype} of shape {array.shape}", _PATH)
    if array.dtype.kind == "f" and not (fits := np.abs(array) <= np.finfo(np.float32).max).all():
        at = np.unravel_index(fits.argmin(), array.shape)
        raise UserError(f"{place}: sample {at[0]} holds {array[at]}, which is not a finite float32", _PATH)
    return array


def numbered_batches(name: str, x: np.ndarray, batch_size: int) -> Iterator[tuple[list[str], np.ndarray]]:
    for start in range(0, len(x), batch_size):
        part = x[start : start + batch_size]
        yield [f"{name}[{start + row}]" for row in range(len(part))], part
