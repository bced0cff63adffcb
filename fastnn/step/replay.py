"""A whole step of a plain loop, as one graph launch: its arguments are copied in, and its results are copied out."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fastnn.compiler.graph import Memory
from fastnn.compiler.pipeline import Schedule
from fastnn.compiler.steps import PauseStep
from fastnn.core import arrays, overlap, random
from fastnn.core.backend import Array
from fastnn.core.tensor import Tensor


def settle_gradients(tensors: Iterable[Tensor], give_room: bool = False) -> dict[Tensor, bool]:
    """Bring each leaf's gradient into a buffer that stays where it is. Returns whether each leaf has one."""
    leaves = [each for each in tensors if each.requires_grad and each.origin is None]
    for leaf in leaves:
        if leaf.grad_buffer is None and (give_room or leaf.grad is not None):
            leaf.grad_buffer = arrays.empty_like(leaf.array)
        if leaf.grad is not None:
            assert leaf.grad_buffer is not None
            if leaf.grad.array is not leaf.grad_buffer:
                arrays.assign(leaf.grad_buffer, leaf.grad.array)
            leaf.grad = None  # a gradient that the user holds moves out here, and not in the middle of a step
            leaf.gradient_destination()
    return {leaf: leaf.grad is not None for leaf in leaves}


class ReplayedStep:
    """Make it while the gradients are as the recording left them. `had_gradients` is how it found them."""

    def __init__(
        self,
        schedule: Schedule,
        examples: Sequence[Tensor],
        results: Sequence[Array],
        had_gradients: dict[Tensor, bool],
        before_each_run: Sequence[Callable[[], None]],
    ) -> None:
        backend, self.schedule, self.results, self.before_each_run = (
            schedule.backend,
            schedule,
            results,
            before_each_run,
        )
        self.inputs = [arrays.empty_like(each.array) for each in examples]
        self.key = backend.upload(np.zeros(2, np.int64))
        self.before, self.after = had_gradients, {leaf: leaf.grad is not None for leaf in had_gradients}
        self.buffers = [leaf.grad_buffer for leaf in had_gradients]
        written = {target.buffer: None for step in schedule.steps for target in step.targets}
        start = schedule.steps[0]
        assert isinstance(start, PauseStep)
        self.changes_input = [each in written for each in start.pause.inputs]
        self.overwrites = [each.array for each in written if isinstance(each, Memory) and each.array is not None]
        self._launch = backend.replayable(self._work)

    def _work(self) -> None:
        with random.keyed(self.schedule.backend, self.key):
            self.schedule(*self.inputs)

    def fits(self) -> bool:
        same_buffers = all(leaf.grad_buffer is buffer for leaf, buffer in zip(self.before, self.buffers, strict=True))
        return same_buffers and all((leaf.grad is not None) == had for leaf, had in self.before.items())

    def __call__(self, inputs: Sequence[Tensor], key: np.ndarray) -> list[Tensor]:
        for prepare in self.before_each_run:
            prepare()
        settle_gradients(self.before)
        overlap.before_write(*self.overwrites)
        self.schedule.backend.write(self.key, key)
        for room, given in zip(self.inputs, inputs, strict=True):
            arrays.assign(room, given.array)
        self._launch()
        for leaf, has in self.after.items():
            leaf.gradient_destination() if has else setattr(leaf, "grad", None)
        for room, given, changed in zip(self.inputs, inputs, self.changes_input, strict=True):
            if changed:
                arrays.assign(given.array, room)
        return [Tensor(arrays.assign(arrays.empty_like(result), result)) for result in self.results]
