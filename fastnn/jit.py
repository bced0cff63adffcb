"""So that code which is marked up for TorchScript runs as plain Python. `fastnn.compile` does the fusing."""

from typing import Final, TypeVar

__all__ = ["Final", "export", "ignore", "is_scripting", "is_tracing", "script", "unused"]

T = TypeVar("T")


def script(obj: T) -> T:
    return obj


export = ignore = unused = script


def is_scripting() -> bool:
    return False


is_tracing = is_scripting
