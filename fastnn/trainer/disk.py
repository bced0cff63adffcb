"""Writing so that a kill, a power cut or a full disk leaves the old contents or the new, and doing it in a thread."""

import errno
import json
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fastnn.errors import RunError
from fastnn.files import PARTIAL, JsonObject, atomic

# A job's Python holds the interpreter's lock. So training first gets to fill the device's queue, which has run dry.
_HEAD_START_SECONDS = 0.003


def replace_file(path: Path, text: str) -> None:
    with writing(path), atomic(path) as partial:
        partial.write_bytes(text.encode())


def json_text(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def read_json(path: Path) -> JsonObject:
    """For files that only inform: one that is missing or damaged is empty."""
    try:
        value = json.loads(path.read_bytes(), parse_constant=lambda _: None)  # NaN could not be written again
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def remove_folder(folder: Path) -> None:
    """It loses its name first, so that no one meets half of it."""
    shutil.rmtree(folder.rename(folder.with_name(f"{PARTIAL}old-{folder.name}")))


@contextmanager
def writing(path: Path, also: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except (OSError, *also) as error:  # type: ignore[misc]
        run = path.parent.parent if path.parent.name == "checkpoints" else path.parent
        started = (run / "config.yaml").exists() or (run / "checkpoints").exists()
        is_full = getattr(error, "errno", None) in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            f"{'Make room on the disk' if is_full else 'Mend that'}, then "
            f"{'go on with --resume. Earlier checkpoints are intact' if started else 'run the same command again'}"
        ) from error


class Background:
    """Runs jobs in order, in one thread. After a job fails the rest are dropped, and the next call raises."""

    def __init__(self, backlog: int) -> None:
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._room = threading.Semaphore(backlog)
        self._error: BaseException | None = None
        self.abandoned = False
        threading.Thread(target=self._work, name="fastnn-writer", daemon=True).start()

    def _work(self) -> None:
        while job := self._jobs.get():
            time.sleep(_HEAD_START_SECONDS)
            try:
                if self._error is None and not self.abandoned:
                    job()
            except BaseException as error:
                self._error = error
            finally:
                del job  # it may hold a copy of the weights
                self._room.release()
                self._jobs.task_done()

    def submit(self, make_job: Callable[[], Callable[[], None]]) -> None:
        """`make_job` is called here, once there is room, since jobs hold memory."""
        self._room.acquire()
        self.check()
        self._jobs.put(make_job())

    def check(self) -> None:
        if self._error:
            raise self._error

    def wait(self) -> None:
        self._jobs.join()

    def close(self) -> None:
        """Without waiting: what has not started never will."""
        self.abandoned = True
        self._jobs.put(None)
