"""Lock files, on file systems with `flock` and without."""

import logging
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from fastnn.errors import UserError

_QUIET_SECONDS = 10


def claim(path: Path, what: object) -> AbstractContextManager[object]:
    """Take the lock on `what`, or refuse at once."""
    try:
        return _acquire(path, 0)
    except Timeout as held:
        raise UserError(f"{what} is in use by another process: wait for it, or stop it. {_if_stale(held)}") from None


def wait_for(path: Path, what: object) -> AbstractContextManager[object]:
    try:
        return _acquire(path, _QUIET_SECONDS)
    except Timeout as held:
        logging.getLogger("fastnn").info("Waiting for another process, which is using %s. %s", what, _if_stale(held))
        return _acquire(path, -1)


def _if_stale(held: Timeout) -> str:
    return f"If there is none, as after a kill on a file system without locks, remove {held.lock_file}"


def _acquire(path: Path, timeout: float) -> AbstractContextManager[object]:
    # Without `flock`, the lock is that a file exists. So it has another name than the file that `flock` leaves behind.
    return (FileLock(path) if _has_locks(path.parent) else SoftFileLock(f"{path}.held")).acquire(timeout)


def _has_locks(folder: Path) -> bool:
    """Asked here, since releases of filelock take a refusal for an error, a held lock or a reason to fall back."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
