"""Loading ahead of the step, in threads. What a step gets depends on its number alone."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

logger = logging.getLogger("fastnn")
T = TypeVar("T")
Job = Callable[[], object]

_AHEAD = 3
JUDGED_AFTER_S = 10.0


class Prefetcher(Generic[T]):
    """`plan(number)` returns a buffer, and the jobs that fill it. `advice` is given if training waits for them."""

    def __init__(
        self, plan: Callable[[int], tuple[T, Sequence[Job]]], workers: int, end: int | None, advice: str
    ) -> None:
        self._plan, self._end, self._advice = plan, end, advice
        self._pool = ThreadPoolExecutor(workers, "fastnn-loader") if workers else None
        self._queued: dict[int, tuple[T, list[Future[float]]]] = {}
        self._since: float | None = None
        self._waited = self._idle = 0.0
        self._told = end is not None  # an evaluation comes and goes, so its times say little

    def get(self, number: int) -> T:
        start = time.perf_counter()
        if self._pool is None:
            buffer, jobs = self._plan(number)
            for job in jobs:
                job()
        else:
            queued = [future for _, futures in self._queued.values() for future in futures]
            if queued and all(future.done() and not future.exception() for future in queued):
                self._idle += start - max(future.result() for future in queued)
            self._queue_from(number, self._pool)
            buffer, futures = self._queued.pop(number)
            for future in futures:
                future.result()
        self._judge(start, time.perf_counter())
        return buffer

    def _queue_from(self, number: int, pool: ThreadPoolExecutor) -> None:
        wanted = [
            each for each in range(number, number + _AHEAD + 1) if each == number or each < (self._end or each + 1)
        ]
        for stale in self._queued.keys() - wanted:
            for future in self._queued.pop(stale)[1]:
                future.cancel()
        for each in wanted:
            if each not in self._queued:
                buffer, jobs = self._plan(each)
                self._queued[each] = buffer, [pool.submit(_finished_at, job) for job in jobs]

    def _judge(self, start: float, now: float) -> None:
        """The host may wait here while the device still has work. If the loader never rests either, it is the limit."""
        if self._since is None:
            self._since = now
            return
        self._waited += now - start
        if (elapsed := now - self._since) >= JUDGED_AFTER_S:
            if not self._told and self._waited > elapsed / 4 and self._idle < elapsed / 20:
                logger.warning(
                    "Training waits for data %.0f%% of the time. %s", 100 * self._waited / elapsed, self._advice
                )
                self._told = True
            self._since, self._waited, self._idle = now, 0.0, 0.0

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._queued.clear()


def _finished_at(job: Job) -> float:
    job()
    return time.perf_counter()
