"""Parameters, gradients and optimizer state as views of a few flat buffers, so one kernel updates all."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fastnn.core import arrays
from fastnn.core.backend import A, Array, backend_of, inverse, memory_order
from fastnn.core.dtypes import DType
from fastnn.core.tensor import Tensor
from fastnn.ops.update import ALIGNMENT, SKIPPED, Segment, Segments


class FlatBuffers:
    """Borrows the parameters: their values move into `values`, where the model goes on reading and writing them.

    One whose values have gone elsewhere, as to another optimizer, is borrowed again at the next step. The gaps between
    parameters stay zero.
    """

    def __init__(self, groups: Sequence[Sequence[Tensor]], state_count: int) -> None:
        self.parameters = [parameter for group in groups for parameter in group]
        self.groups = [index for index, group in enumerate(groups) for _ in group]
        sizes = [arrays.round_up(parameter.numel(), ALIGNMENT) for parameter in self.parameters]
        self.offsets = [0, *itertools.accumulate(sizes)]
        like, size = self.parameters[0].array, self.offsets[-1]
        self.values = arrays.zeros(like, (size,))
        self.half_values: Array | None = None
        self._layouts = [(parameter.shape, memory_order(parameter.array)) for parameter in self.parameters]
        self._homes = [self.view(self.values, index) for index in range(len(self.parameters))]
        self.gradients = arrays.zeros(self.values, (size,))
        self.states = arrays.zeros(self.values, (state_count, size))
        self._grad_buffers = [self.view(self.gradients, index) for index in range(len(self.parameters))]
        for index in range(len(self.parameters)):
            self._borrow(index)
        self._segments: dict[tuple[bool, ...], Segments] = {}
        self._written = (False,) * len(self.parameters)

    def view(self, buffer: A, index: int) -> A:
        """Parameter `index`'s part of `buffer`, in that parameter's shape and layout."""
        (shape, order), start = self._layouts[index], self.offsets[index]
        part = buffer[start : start + math.prod(shape)]
        return part.reshape([shape[axis] for axis in order]).transpose(inverse(order))

    def _borrow(self, index: int) -> None:
        parameter, home = self.parameters[index], self._homes[index]
        if (parameter.shape, parameter.dtype, parameter.backend) != (home.shape, home.dtype, backend_of(home)):
            raise RuntimeError(
                "a parameter was moved, converted or reshaped after the optimizer was made: "
                "call model.to(...) first, then make the optimizer"
            )
        parameter.array, parameter.viewed = arrays.assign(home, parameter.array), None
        parameter.grad_buffer = self._grad_buffers[index]
        half = self.half_values
        parameter.half_copy = None if half is None else arrays.assign(self.view(half, index), parameter.array)

    def refresh_half_copy(self) -> None:
        if self.half_values is not None:
            arrays.assign(self.half_values, self.values)

    def keep_half_copy(self, dtype: DType) -> None:
        self.half_values = arrays.cast(self.values, dtype)
        for index, parameter in enumerate(self.parameters):
            parameter.half_copy = self.view(self.half_values, index)

    def gather_gradients(self) -> Segments:
        """Make `gradients` hold every parameter's `.grad`, and zeros where there is none."""
        for index, (parameter, written) in enumerate(zip(self.parameters, self._written, strict=True)):
            if parameter.array is not self._homes[index]:
                self._borrow(index)
            assert parameter.grad_buffer is not None
            if parameter.grad is None:
                if written:
                    arrays.assign(parameter.grad_buffer, 0)
            elif parameter.grad.array is not parameter.grad_buffer:
                arrays.assign(parameter.grad_buffer, parameter.grad.array)
        self._written = tuple(parameter.grad is not None for parameter in self.parameters)
        if self._written not in self._segments:
            self._segments[self._written] = self._lay_out(self._written)
        return self._segments[self._written]

    def _lay_out(self, active: Sequence[bool]) -> Segments:
        stretches: list[Segment] = []
        group_of_chunk = np.full(self.offsets[-1] // ALIGNMENT, SKIPPED, np.int16)
        for index in itertools.compress(range(len(active)), active):
            start, end, group = self.offsets[index], self.offsets[index + 1], self.groups[index]
            group_of_chunk[start // ALIGNMENT : end // ALIGNMENT] = group
            if stretches and stretches[-1][1:] == (start, group):
                start = stretches.pop().start
            stretches.append(Segment(start, end, group))
        return Segments(stretches, self.parameters[0].backend.upload(group_of_chunk))
