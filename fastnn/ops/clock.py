"""Per-step values for a replayed step, which cannot take them from the host as it runs."""

from collections.abc import Callable

import numpy as np

from fastnn.core import arrays
from fastnn.core.backend import Array, Backend, Kernel, writing


@Kernel
def read_step_row(table: np.ndarray, key: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy to `out` the row of `table` for the step in `key`, which is (seed, step). The rows form a ring."""
    out[...] = table[key[1] % len(table)].reshape(out.shape)
    return out


@writing("table")
def write_step_row(table: np.ndarray, key: np.ndarray, values: np.ndarray) -> None:
    table[key[1] % len(table)] = values


class StepTable:
    """`row(step)`, which the host computes, kept on the device for a window of steps at a time."""

    def __init__(self, backend: Backend, row: Callable[[int], np.ndarray], window: int = 256) -> None:
        self.backend, self.row, self.window = backend, row, window
        self._table: Array | None = None
        self._first: int | None = None

    def prepare(self, step: int) -> None:
        """On the host, before each step. Steps count from 0, and `row` may be asked for some past the end."""
        first = step - step % self.window
        if first != self._first:
            rows = np.stack([self.row(each) for each in range(first, first + self.window)])
            if self._table is None:
                self._table = self.backend.empty(rows.shape, rows.dtype)
            self.backend.write(self._table, rows)
            self._first = first

    def read(self, key: Array, out: Array | None = None) -> Array:
        """On the device, inside the step."""
        assert self._table is not None, "prepare comes first"
        out = arrays.empty(self._table, self._table.shape[1:]) if out is None else out
        return read_step_row(self._table, key, out)
