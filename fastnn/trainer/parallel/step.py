"""A training step whose gradients are summed over the ranks, bucket by bucket, while backward still runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from fastnn.core import arrays, autograd
from fastnn.core.backend import Array
from fastnn.core.modes import modes
from fastnn.core.tensor import Tensor
from fastnn.optim import FusedOptimizer
from fastnn.optim.flat import FlatBuffers
from fastnn.step.options import Compute
from fastnn.step.train import BatchSource, TrainStep
from fastnn.trainer.world import World

# Smaller sums are bound by latency. Larger ones start later, and so hide less behind the backward pass.
BUCKET_BYTES = 16 << 20


class Reducer(Protocol):
    in_graph: bool  # it leaves the host out, so the step can be replayed

    def start(self, array: Array) -> None:
        """Begin to sum `array` over the ranks, in place."""

    def finish(self) -> None:
        """Whatever is queued after this sees the sums."""


class Bucket(NamedTuple):
    gradients: Array
    parameters: Sequence[Tensor]


def make_buckets(flat: FlatBuffers, size: int) -> list[Bucket]:
    """Stretches of the gradient buffer, from its end, which is where backward starts.

    None spans two parameter groups: each group has parameters from all over the model.
    """
    buckets, end = [], len(flat.parameters)
    for first in reversed(range(end)):
        gradients = flat.gradients[flat.offsets[first] : flat.offsets[end]]
        if first == 0 or gradients.nbytes >= size or flat.groups[first - 1] != flat.groups[first]:
            buckets.append(Bucket(gradients, flat.parameters[first:end]))
            end = first
    return buckets


class ParallelStep(TrainStep):
    """Losses and their weights are summed too, so every rank makes the same update as one process would."""

    def __init__(
        self,
        loss: Callable[..., Sequence[Tensor]],
        optimizer: FusedOptimizer,
        batches: BatchSource,
        compute: Compute,
        *,
        world: World,
        reducer: Reducer,
        **options: Any,
    ) -> None:
        self.world, self.reducer = world, reducer
        self.buckets = make_buckets(optimizer.flat, BUCKET_BYTES)
        compute = replace(compute, replay=compute.replay and reducer.in_graph)
        super().__init__(loss, optimizer, batches, compute, **options)

    def backward(self, root: autograd.Output, seed: Array, last: bool) -> None:
        if not last:
            autograd.backward(root, seed)
            return
        self._start(self.totals)
        missing = {index: set(bucket.parameters) for index, bucket in enumerate(self.buckets)}
        bucket_of = {parameter: index for index, parameters in missing.items() for parameter in parameters}

        def on_ready(parameter: Tensor) -> None:
            if (index := bucket_of.get(parameter)) is not None:
                missing[index].remove(parameter)
                if not missing[index]:
                    del missing[index]
                    self._start(self.buckets[index].gradients)

        # Ranks must start their sums in one order. Only a recorded model is sure to run alike on all of them.
        if self.loss.recordable:
            autograd.backward(root, seed, on_ready=on_ready)
        else:
            autograd.backward(root, seed)
            self._agree_on_gradients()
        for index in missing:
            self._start(self.buckets[index].gradients)

    def _start(self, array: Array) -> None:
        if modes.kernel_recorder:
            modes.kernel_recorder.notify(lambda: self.reducer.start(array), after=array)
        else:
            self.reducer.start(array)

    def gradients_queued(self) -> None:
        self.reducer.finish()

    def _agree_on_gradients(self) -> None:
        """A parameter that any rank used is updated on all. Where it was not used, its share is zero."""
        parameters = self.optimizer.flat.parameters
        used = self.world.gather([parameter.grad is not None for parameter in parameters])
        for parameter, *by_rank in zip(parameters, *used, strict=True):
            if parameter.grad is None and any(by_rank):
                parameter.grad = Tensor(arrays.assign(parameter.grad_buffer, 0))
