"""What the core asks of the two recorders in `modes`, which layers above it implement."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from fastnn.core.backend import Array, Kernel, R
from fastnn.core.dtypes import DType
from fastnn.core.op import Op
from fastnn.core.tensor import Tensor


class OpRecording(Protocol):
    """`step.trace.Recorder`."""

    @property
    def nodes(self) -> list[Any]: ...
    def add(self, op: Op, inputs: Sequence[object], outputs: Sequence[Tensor]) -> None: ...
    def flush(self) -> None: ...


class KernelRecording(Protocol):
    """`compiler.record.KernelRecorder`."""

    before_each_run: list[Callable[[], None]]

    def call(self, kernel: Kernel[..., R], arguments: dict[str, object]) -> R: ...
    def empty(self, shape: Sequence[int], dtype: DType) -> Array: ...
    def side_stream(self) -> AbstractContextManager[None]: ...
    def notify(self, callback: Callable[[], None], after: Array) -> None: ...
