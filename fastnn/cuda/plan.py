"""Work for the GPU comes as a `Launchable`, which is built once into a `Plan` that can be run many times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from fastnn.cuda.runtime import Runtime


class Event(Protocol):
    done: bool

    def synchronize(self) -> None: ...


class Stream(Protocol):
    ptr: int

    def record(self, event: Event) -> Event: ...
    def wait_event(self, event: Event) -> None: ...
    def synchronize(self) -> None: ...


@dataclass(frozen=True)
class Plan:
    """`run(arguments, workspace, stream)` queues the work. `workspace` points at `workspace_bytes` of scratch."""

    run: Callable[[Any, int, Stream], None]
    workspace_bytes: int = 0


class Launchable:
    """A frozen dataclass that says all there is to know before the pointers: a kernel, a GEMM, a convolution."""

    @property
    def label(self) -> str:
        """Its name in a profile."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        return 0

    def build(self, runtime: Runtime) -> Plan:
        """Compile or look up. It may take a second, and runs in a worker thread."""
        raise NotImplementedError
