"""Buckets, their overlap with backward, and the reducers for GPUs, in one process."""

import numpy as np
import pytest

from fastnn.config import load
from fastnn.core import arrays
from fastnn.core.backend import get_backend
from fastnn.core.modes import using
from fastnn.trainer.assemble import assemble
from fastnn.trainer.parallel import step as parallel
from fastnn.trainer.parallel.mpi import StagedReducer
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.world import World
from tests.trainer.support import CNN


class Alone(World):
    def __init__(self, reducer):
        self.reducer = reducer

    def train_step(self, *args, **kwargs):
        return parallel.ParallelStep(*args, world=self, reducer=self.reducer, **kwargs)


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(parallel, "BUCKET_BYTES", 1024)


def after_steps(device, world=None, steps=4):
    parts = assemble(load(CNN, RunConfig, {"device": device}).settings, world=world)
    for _ in range(steps):
        parts.step.run()
    return parts.step.collect()(), parts.backend.download(parts.optimizer.flat.values).tobytes()


def test_each_gradient_is_summed_once_a_step_when_it_is_whole_and_before_backward_ends():
    events = []

    class Watcher:
        in_graph = True

        def start(self, array):
            events.append((array, array.copy()))

        def finish(self):
            events.append("finish")

    parts = assemble(load(CNN, RunConfig, {"train.accumulate": 2}).settings, world=Alone(Watcher()))
    with using(observer=lambda op, results: events.append(op)):
        parts.step.run(eagerly=True)
    sums = {place: event for place, event in enumerate(events) if isinstance(event, tuple)}
    assert all(np.array_equal(array, then) for array, then in sums.values())
    gradients = parts.optimizer.flat.gradients
    buckets = {place: array for place, (array, _) in sums.items() if array is not parts.step.totals}
    assert len(buckets) == len(sums) - 1 == 4 and events[-1] == "finish"
    assert any(isinstance(event, str) and "conv2d backward" in event for event in events[min(buckets) :])
    gradients[:] = 0
    for array in buckets.values():
        array += 1
    assert (gradients == 1).all()


@pytest.mark.gpu
def test_sums_through_the_host_reach_the_update():
    class Twin:
        """Stands for a second rank with the same gradients. Doubling them and their weight is exact."""

        def start(self, array):
            array *= 2

        def finish(self):
            pass

    reducer = StagedReducer(None, get_backend("cuda"))
    reducer.host = Twin()
    assert after_steps("cuda", Alone(reducer)) == after_steps("cuda")


@pytest.fixture(scope="module")
def nccl_reducer():
    from fastnn.cuda import nccl

    backend = get_backend("cuda")
    assert nccl.version().startswith("2.") and nccl.card_id(backend)
    return nccl.NcclReducer(backend, 0, 1, lambda value: value)


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_nccl_is_replayed_in_order_with_the_rest_of_a_graph(nccl_reducer):
    """With one rank a sum in place does nothing, so this one goes into another array."""
    backend = nccl_reducer.backend
    count, summed, total = (backend.upload(np.zeros(1 << 20, np.float32)) for _ in range(3))
    calls = []

    def work():
        calls.append(backend.capturing)
        with backend.side_stream():
            arrays.store(arrays.Destination(count, add=True), 1)
        nccl_reducer.start(count, summed)
        nccl_reducer.finish()
        arrays.store(arrays.Destination(total, add=True), summed)

    launch = backend.replayable(work)
    for _ in range(5):
        launch()
    assert calls[-1] and len(calls) < 5 and (backend.download(total) == 1 + 2 + 3 + 4 + 5).all()


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_one_nccl_rank_inside_the_steps_graph_changes_no_bit(nccl_reducer):
    assert after_steps("cuda", Alone(nccl_reducer)) == after_steps("cuda")
