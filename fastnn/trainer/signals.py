"""Requests to stop. The first asks for a checkpoint; a second Ctrl-C does not wait for it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from fastnn.trainer.folder import Result

_ECHO_SECONDS = 0.1  # launchers forward a Ctrl-C that the terminal has delivered too


class Interrupted(SystemExit):
    """A signal stopped the run, after it had saved. Left uncaught, it ends the program with 130 or 143."""

    def __init__(self, number: int, result: Result) -> None:
        super().__init__(128 + number)
        self.result = result


class StopRequest:
    def __init__(self, announce: bool = True) -> None:
        self.signal = 0
        self._announce, self._first_ctrl_c = announce, float("inf")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
                raise KeyboardInterrupt
            self._first_ctrl_c = min(self._first_ctrl_c, time.monotonic())
        if not self.signal:
            self.signal = number
            hint = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
            if self._announce:
                with suppress(OSError):  # not through sys.stderr, which this may have interrupted
                    os.write(2, f"\n{signal.Signals(number).name}: saving a checkpoint.{hint}\n".encode())

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():  # Python delivers signals to no other
            numbers = []
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
