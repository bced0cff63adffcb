"""`python -m fastnn.experiments.child LOCK ARGUMENT...` is `fastnn ARGUMENT...` that stops if its sweep dies."""

import os
import runpy
import signal
import sys
import threading
from pathlib import Path

from fastnn import locks


def _stop_when_orphaned() -> None:
    os.read(sys.stdin.fileno(), 1)  # the sweep never writes, so this returns when its end of the pipe closes
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    with locks.wait_for(Path(sys.argv.pop(1)), "the sweep"):
        runpy.run_module("fastnn", run_name="__main__")
