"""The errors that the command line reports without a traceback."""

import errno
import signal
import traceback

FAILED, WRONG_INPUT, INTERRUPTED = 1, 2, 128 + signal.SIGINT
_WRONG_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, FileExistsError, PermissionError)

Key = tuple[str | int, ...]


class UserError(ValueError):
    """The config, the data or the command line is wrong (exit status 2).

    `key` is the config key at fault, such as `("model", "layers", 3)`, so that its line can be named.
    """

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class RunError(RuntimeError):
    """The run or the check failed: divergence, a full disk, a wrong gradient (exit status 1)."""


class LoaderError(RunError):
    """Data that was there at the start can no longer be loaded."""


class ShapeError(ValueError):
    """An op was given inputs whose shapes, dtypes or devices do not fit it."""


class DeviceUnavailableError(UserError):
    """The device that was asked for cannot be used; the message says why."""


class OutOfMemoryError(RunError, MemoryError):
    """A device could not allocate what was asked for."""


class HostReadError(RuntimeError):
    """Python asked for a tensor's value while a step was being recorded."""


def diagnose(error: BaseException) -> tuple[int, str]:
    """The exit status and the message."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "interrupted"
    if isinstance(error, UserError | ShapeError | NotImplementedError):
        return WRONG_INPUT, str(error)
    if isinstance(error, RunError):
        return FAILED, str(error)
    if isinstance(error, MemoryError):
        asked = f" ({error})" if str(error) else ""
        return (
            FAILED,
            f"out of memory{asked}: raise train.accumulate to run each batch in micro-batches, or use a smaller model",
        )
    if isinstance(error, OSError):
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += "; free some space, or choose another disk with --out"
        wrong_path = isinstance(error, _WRONG_PATH) or error.errno == errno.ENAMETOOLONG
        return WRONG_INPUT if wrong_path else FAILED, message
    last = traceback.extract_tb(error.__traceback__)[-1]
    return FAILED, f"{type(error).__name__}: {error}\n  at {last.filename}:{last.lineno}; --debug shows the traceback"
