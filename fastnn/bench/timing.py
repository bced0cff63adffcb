"""Timing work that a device queues. Every engine is timed by this one function."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_GROUP_SECONDS = 0.05  # long enough that the wait at a group's end is under a thousandth of it
_WARM_UP_SHARE = 0.2
_FEWEST_GROUPS = 5


class StepTime(NamedTuple):
    """Milliseconds a step, over the groups that were timed."""

    ms: float
    ms_min: float
    ms_max: float
    steps: int


def time_steps(
    step: Callable[[], object],
    synchronize: Callable[[], object],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> StepTime:
    """Queue groups of steps between waits, for about `seconds` after a warm-up, and take the median group."""

    def group(count: int) -> float:
        start = clock()
        for _ in range(count):
            step()
        synchronize()
        return (clock() - start) / count

    synchronize()
    count, warm_at, group_seconds = 1, clock() + _WARM_UP_SHARE * seconds, min(_GROUP_SECONDS, seconds / _FEWEST_GROUPS)
    for _ in range(2):
        count = math.ceil(group_seconds / max(group(count), 1e-7))
    while clock() < warm_at:
        group(count)

    times: list[float] = []
    end = clock() + seconds
    while len(times) < _FEWEST_GROUPS or clock() < end:
        times.append(1000 * group(count))
    return StepTime(statistics.median(times), min(times), max(times), count * len(times))
