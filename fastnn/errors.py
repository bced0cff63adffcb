"""The errors that the command line reports without a traceback."""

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


class ShapeError(ValueError):
    """An op was given inputs whose shapes, dtypes or devices do not fit it."""


class DeviceUnavailableError(UserError):
    """The device that was asked for cannot be used; the message says why."""


class OutOfMemoryError(RunError, MemoryError):
    """A device could not allocate what was asked for."""


class HostReadError(RuntimeError):
    """Python asked for a tensor's value while a step was being recorded."""
