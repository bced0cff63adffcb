"""One training step: batch, forward, backward, clipping, update and metrics, with the host out of it."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np

from fastnn.compiler import memory
from fastnn.compiler.pipeline import Schedule, compile_graph, recording
from fastnn.core import arrays, autograd, random
from fastnn.core.arrays import Destination, Formula
from fastnn.core.backend import Array
from fastnn.core.modes import modes, no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError, UserError
from fastnn.ops.clock import StepTable, write_step_row
from fastnn.ops.update import Control, GradScaling
from fastnn.optim import FusedOptimizer
from fastnn.step.compile import Compiled, can_compile
from fastnn.step.options import Compute

HISTORY = 1024  # steps whose records the device keeps
_DATA_SITES = 1 << 32  # augmentation draws apart from the model, so a change to one leaves the other alone
_FIRST_LOSS_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000
_QUOTIENT = Formula(lambda x, y: x / y)


class BatchSource(Protocol):
    """The training batches. Steps count from 0."""

    specs: Mapping[str, Spec]  # of what `batch` returns
    first_sample: int  # where this process's samples start in the whole batch

    def prepare(self, step: int) -> None:
        """On the host, before each step."""

    def batch(self, key: Array) -> Mapping[str, Tensor]:
        """On the device, inside the step. `key` is (seed, step)."""


class Record(NamedTuple):
    """What one step did. `step` counts from 1: it is the number of steps done."""

    step: int
    loss: float  # NaN if no target counted
    grad_norm: float  # before clipping
    rate: float  # the schedule's multiplier
    loss_scale: float
    applied: bool  # False if the loss or the gradient was not finite, so that nothing was updated
    logged: tuple[float, ...] = ()  # the loss function's further results, divided by the weight as the loss is


class TrainStep:
    """`loss(*fields)` returns the loss summed over its samples, the summed weight to divide that by, and then
    `logged` more sums, for the records. A batch's weight should be near the size of its targets, or of the batch.

    `rate(step)` multiplies the optimizer's learning rates. `frozen` are the parameters that it does not hold.
    `after_update` runs on the device, inside the step.
    """

    def __init__(
        self,
        loss: Callable[..., Sequence[Tensor]],
        optimizer: FusedOptimizer,
        batches: BatchSource,
        compute: Compute,
        *,
        seed: int = 0,
        rate: Callable[[int], float] = lambda step: 1.0,
        clip_norm: float | None = None,
        accumulate: int = 1,
        logged: int = 0,
        frozen: Iterable[Tensor] = (),
        after_update: Callable[[], None] | None = None,
    ) -> None:
        self.optimizer, self.batches, self.compute, self.seed = optimizer, batches, compute, seed
        self.backend, self.after_update = optimizer.backend, after_update
        self.loss = Compiled(loss, compute.fusion, constant_buffers=True, fp8=compute.precision == "fp8")
        self.schedules: dict[Hashable, tuple[Schedule, list[Tensor]]] = {}  # each with the parameters that it reaches
        self.samples, self.logged = next(iter(batches.specs.values())).shape[0], logged
        nominal_weight = batches.specs["target"].size if "target" in batches.specs else self.samples
        bounds = [self.samples * micro_step // accumulate for micro_step in range(accumulate + 1)]
        self.micro_batches = [(start, end) for start, end in itertools.pairwise(bounds) if end > start]
        scaled = compute.precision == "fp16"
        self.grad_scaling = GradScaling(
            nominal_weight, math.inf if clip_norm is None else clip_norm, _GROWTH_INTERVAL * scaled
        )
        if scaled:
            arrays.assign(optimizer.slot(Control.LOSS_SCALE), _FIRST_LOSS_SCALE)
        if compute.half:
            optimizer.flat.keep_half_copy(compute.half)
            for parameter in frozen:
                parameter.half_copy = arrays.cast(parameter.array, compute.half)

        dtype = optimizer.control.dtype
        self.key = self.backend.empty((2,), np.dtype(np.int64))
        self.rates = StepTable(self.backend, lambda step: np.array(rate(step), dtype))
        self.totals = self.backend.empty((2 + logged,), dtype)
        self.totals_history = self.backend.upload(np.zeros((HISTORY, 2 + logged), dtype))
        self.history = self.backend.upload(np.zeros((HISTORY, len(Control)), dtype))
        self.seek(0)
        self._record()
        self._launch = self._replayed() if compute.replay and self.loss.recordable else self.work

    def seek(self, step: int) -> None:
        """Go on from `step` steps done."""
        self.step = self._collected = step
        self._unread: list[Callable[[], list[Record]]] = []
        self.backend.write(self.key, np.array([self.seed % 2**63, step], np.int64))

    def run(self, eagerly: bool = False) -> None:
        """Queue one step, and return without waiting for it."""
        if self.step - self._collected == HISTORY:
            self._unread.append(self._read_history())
        self.batches.prepare(self.step)
        self.rates.prepare(self.step)
        try:
            (self.work if eagerly else self._launch)()
        except HostReadError as reason:  # in a backward pass of the user's own, found before the first kernel ran
            if self.schedules or not self.loss.recordable:
                raise
            self.loss.give_up(reason)
            self._launch = self.work
            self.work()
        self.step += 1

    def repeat_gradients(self) -> None:
        """Those of the last step, with no update."""
        self.seek(self.step - 1)
        self.batches.prepare(self.step)
        self._find_gradients()
        self.seek(self.step + 1)

    def collect(self) -> Callable[[], list[Record]]:
        """The records since the last call. Only the function returned waits for the device."""
        readers, self._unread = [*self._unread, self._read_history()], []
        return lambda: [record for read in readers for record in read()]

    def _read_history(self) -> Callable[[], list[Record]]:
        steps, download = range(self._collected, self.step), self.backend.download_later(self.history)
        download_totals = self.backend.download_later(self.totals_history) if self.logged else None
        self._collected = self.step
        columns = [Control.LOSS, Control.GRAD_NORM, Control.RATE, Control.LOSS_SCALE, Control.APPLIED]

        def read() -> list[Record]:
            rows = download()[[step % HISTORY for step in steps]][:, columns].tolist()
            totals = download_totals() if download_totals else np.ones((HISTORY, 2))
            with np.errstate(all="ignore"):
                logged = (totals[:, 2:] / totals[:, 1:2])[[step % HISTORY for step in steps]].tolist()
            return [
                Record._make((step + 1, *row[:4], bool(row[4]), tuple(means)))
                for step, row, means in zip(steps, rows, logged, strict=True)
            ]

        return read

    def _record(self) -> None:
        for start, end in self.micro_batches:
            specs = [
                Spec((end - start, *spec.shape[1:]), spec.dtype, self.backend) for spec in self.batches.specs.values()
            ]
            with self.compute.active(), random.keyed(self.backend, self.key):
                self.loss.record(*map(Tensor, specs))

    def _replayed(self) -> Callable[[], None]:
        if self.optimizer.replayable:
            return self.backend.replayable(self.work)
        replay, parameters = self.backend.replayable(self._find_gradients), self.optimizer.flat.parameters
        reached: list[Tensor] = []

        def launch() -> None:
            """An optimizer of the user's own keeps state in Python, so it runs after the graph."""
            self.optimizer.zero_grad()
            replay()
            reached[:] = reached or [parameter for parameter in parameters if parameter.grad is not None]
            for parameter in reached:
                parameter.gradient_destination()
            self._finish()

        return launch

    def work(self) -> None:
        """Everything that a step does on the device."""
        self._find_gradients()
        self._finish()

    def _find_gradients(self) -> None:
        first_sample = self.batches.first_sample
        modes.running_op = "batch"
        with self.backend.side_stream():
            self.rates.read(self.key, out=self.optimizer.slot(Control.RATE))
        with (
            self._kernel_forms(),
            no_grad(),
            random.keyed(self.backend, self.key, _DATA_SITES, first_sample, self.samples),
        ):
            inputs = self._cut(self.batches.batch(self.key))
        self.optimizer.zero_grad()
        for start, end in self.micro_batches:
            with self.compute.active(), random.keyed(self.backend, self.key, 0, first_sample + start, end - start):
                program = self.loss.record(*inputs[0])
                compiles = self.compute.fusion and can_compile(inputs[0]) and program and program.repays_compiling
                # Popped, so that backward runs without the inputs.
                (self._learn_compiled if compiles else self._learn)(inputs.pop(0), start == 0, end == self.samples)
        self.gradients_queued()

    def _finish(self) -> None:
        modes.running_op = "update"
        with self._kernel_forms():
            self.update()
            if self.after_update:
                self.after_update()
        write_step_row(self.history, self.key, self.optimizer.control)
        if self.logged:
            write_step_row(self.totals_history, self.key, self.totals)
        arrays.store(Destination(self.key[1:], add=True), 1)

    def _kernel_forms(self) -> AbstractContextManager[None]:
        """The batch and the update are compiled if the model is."""
        compiles = self.compute.fusion and any(each.repays_compiling for each in self.loss.programs.values())
        return self.backend.compiled_forms() if compiles else nullcontext()

    def _cut(self, batch: Mapping[str, Tensor]) -> list[list[Tensor]]:
        return [[batch[name][start:end] for name in self.batches.specs] for start, end in self.micro_batches]

    def _learn_compiled(self, inputs: list[Tensor], first: bool, last: bool) -> None:
        """Forward, the loss and backward as one schedule, so that kernels fuse across all three."""
        parameters, layouts = self.optimizer.flat.parameters, tuple(memory.layout_of(each.array) for each in inputs)
        if (key := (layouts, first, last)) not in self.schedules:
            with recording(self.backend) as recorder:
                self._learn([Tensor(recorder.input(layout)) for layout in layouts], first, last)
                graph = recorder.finish(None)
            reached = [parameter for parameter in parameters if parameter.grad is not None]
            self.schedules[key] = compile_graph(graph, self.compute.recompute, lends=True), reached
        schedule, reached = self.schedules[key]
        arrays_in = [each.array for each in inputs]
        inputs.clear()
        schedule.start(arrays_in)
        for parameter in reached:
            parameter.gradient_destination()

    def _learn(self, inputs: list[Tensor], first: bool, last: bool) -> None:
        sums = self.loss(*inputs)[: 2 + self.logged]
        inputs.clear()
        loss, modes.running_op = sums[0], "loss"
        if loss.origin is None:
            raise UserError("the loss depends on no parameter that is being trained", ("model",))
        with self.backend.side_stream(*(each.array for each in sums)):
            for place, each in enumerate(sums):
                arrays.store(Destination(self.totals[place, ...], add=not first), each.array)
        # The true weight of the whole batch is known only after its last micro-batch; the update corrects for it.
        scale = self.optimizer.slot(Control.LOSS_SCALE)
        seed = arrays.pointwise(_QUOTIENT, scale, float(self.grad_scaling.nominal_weight), dtype=loss.dtype)
        self.backward(loss.origin, seed, last)

    def backward(self, root: autograd.Output, seed: Array, last: bool) -> None:
        """`last` marks the micro-batch after which the gradients are whole."""
        autograd.backward(root, seed)

    def gradients_queued(self) -> None:
        """After the last backward pass of a step."""

    def update(self) -> None:
        self.optimizer.scaled_step(self.totals, self.grad_scaling)
