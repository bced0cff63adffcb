"""Processes that load the user's samples. They are forked, so the data set may come from a notebook."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from fastnn.data.base import Fields
from fastnn.errors import LoaderError

Load = Callable[[Sequence[int], Sequence[int]], Fields]  # from sample numbers and seeds

_load: Load  # in a worker


def _start(load: Load) -> None:
    global _load
    _load = load
    os.setpgrp()  # a Ctrl-C is for the trainer, which needs its workers until it has saved
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """After a `kill -9`, a worker would otherwise hold the run folder's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(ids: Sequence[int], seeds: Sequence[int]) -> Fields:
    return _load(ids, seeds)


class Workers:
    """With none, or where processes cannot be forked, samples are loaded by whoever waits for them."""

    def __init__(self, load: Load, count: int) -> None:
        self.load, self.count = load, count if "fork" in multiprocessing.get_all_start_methods() else 0
        self._pool: ProcessPoolExecutor | None = None

    def submit(self, ids: Sequence[int], seeds: Sequence[int]) -> Callable[[], Fields]:
        """The result waits for the samples."""
        if not self.count:
            return lambda: self.load(ids, seeds)
        self._pool = self._pool or ProcessPoolExecutor(
            self.count, multiprocessing.get_context("fork"), _start, (self.load,)
        )
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
                future = self._pool.submit(_work, ids, seeds)
        except BrokenProcessPool:
            raise _died() from None

        def wait() -> Fields:
            try:
                return future.result()
            except BrokenProcessPool:
                raise _died() from None

        return wait

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


def _died() -> LoaderError:
    return LoaderError("a process that loads samples died, as from a crash or want of memory: try data.workers=0")
