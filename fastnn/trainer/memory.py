"""Running out of memory: refuse what cannot fit, and say what to do about what did not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fastnn.core.backend import Backend
from fastnn.core.modes import using
from fastnn.data.base import DataInfo
from fastnn.errors import OutOfMemoryError, UserError
from fastnn.trainer.settings import RunConfig
from fastnn.zoo import build_model

_CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def host_room() -> int:
    """The bytes that this process could still take before the system, or its container, would kill it."""
    rooms = [psutil.virtual_memory().available + psutil.swap_memory().free]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            rooms.append(int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return min(rooms)


def refuse_if_too_large(config: RunConfig, info: DataInfo, backend: Backend) -> None:
    """Counts weights, gradients and optimizer state, from shapes alone. Activations come on top."""
    with using(shapes_only=True):
        parameters = list(build_model(config.model, info, load_pretrained=False).parameters())
    count = sum(parameter.numel() for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    states = len(config.optimizer.makes.rule.states) + bool(config.optimizer.lookahead) + bool(config.train.ema_decay)
    frozen_bytes = 2 if backend.device != "cpu" and config.model.from_zoo else 4
    needed = frozen_bytes * (count - trained) + 4 * (2 + states) * trained
    places = [("this machine", needed, host_room())]
    if backend.device != "cpu":
        on_host = 0 if config.model.pretrained else 4 * count  # published weights come straight from their files
        places = [(backend.device, needed, backend.memory_info().total), ("this machine", on_host, host_room())]
    for place, size, room in places:
        if size > room:
            raise UserError(
                f"the model is too large: training its {count:,} parameters takes at least {size_text(size)} of "
                f"memory, and {place} has {size_text(room)} to give. Make it smaller, or freeze part of it",
                ("model",),
            )


@contextmanager
def memory_advice(config: RunConfig) -> Iterator[None]:
    """NumPy's and the GPU's errors say what was asked for. This adds what to change."""
    try:
        yield
    except MemoryError as error:
        train = config.train
        count = min(2 * train.accumulate, train.batch_size)
        advice = "Make the model or its inputs smaller: train.accumulate is at its limit, the batch size"
        if count > train.accumulate:
            advice = f"Try train.accumulate={count}, which runs the same batch in {count} micro-batches"
        if config.compute.fusion and not config.compute.recompute:
            advice += ", or compute.recompute=true, which trades a third more time for most of the activations' memory"
        if train.eval_batch_size:
            advice += ", or a lower train.eval_batch_size"
        cause = str(error).rstrip(".") or "the system refused to allocate more"
        prefix = "" if "out of memory" in cause.lower() else "out of memory: "
        raise OutOfMemoryError(f"{prefix}{cause}. {advice}.") from error


@contextmanager
def allocations_fail_early() -> Iterator[None]:
    """Linux grants more memory than it has, then kills without a word. Under a limit, NumPy raises instead."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + host_room()
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
