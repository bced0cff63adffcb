"""Switches that hold for a block of code: gradients, precision, kernel forms and recording."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from fastnn.core import dtypes

Function = TypeVar("Function", bound=Callable[..., Any])


class Modes(threading.local):
    grad_enabled = True
    half: dtypes.DType | None = None  # the 16-bit type of `autocast`
    tf32 = False
    deterministic = True
    explicit_convolution = False
    explicit_attention = False
    shapes_only = False  # new parameters get a shape and no memory
    recorder: Any = None  # a `step.trace.Recorder`: ops are listed, not run
    kernel_recorder: Any = None  # a `compiler.record.KernelRecorder`: kernel calls are listed, not run
    observer: Callable[[str, tuple[Any, ...]], None] | None = None  # sees each op's name and results
    running_op = ""  # for profiles
    source_line = ""  # of the model, which called that op


modes = Modes()


@contextmanager
def using(**switches: Any) -> Iterator[None]:
    before = {name: getattr(modes, name) for name in switches}
    vars(modes).update(switches)
    try:
        yield
    finally:
        vars(modes).update(before)


def no_grad(function: Callable[..., Any] | None = None) -> Any:
    """Context manager and decorator: ops inside keep nothing for a backward pass."""
    return using(grad_enabled=False)(function) if function else using(grad_enabled=False)


def enable_grad(function: Callable[..., Any] | None = None) -> Any:
    return using(grad_enabled=True)(function) if function else using(grad_enabled=True)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """`no_grad`, which costs no more here."""
    return no_grad(mode) if callable(mode) else using(grad_enabled=not mode)


def is_grad_enabled() -> bool:
    return modes.grad_enabled


class set_grad_enabled:
    """As a plain call it holds until the next; as a context manager or decorator, for the block."""

    def __init__(self, mode: bool) -> None:
        self.mode, self.before = bool(mode), modes.grad_enabled
        modes.grad_enabled = self.mode

    def __enter__(self) -> None:
        modes.grad_enabled = self.mode

    def __exit__(self, *exception: object) -> None:
        modes.grad_enabled = self.before

    def __call__(self, function: Function) -> Function:
        self.__exit__()
        return using(grad_enabled=self.mode)(function)


def autocast(device_type: str = "cuda", dtype: dtypes.DType | None = dtypes.bfloat16, enabled: bool = True) -> Any:
    """Run matmuls, convolutions, attention and what follows from them in a 16-bit type."""
    dtype = dtypes.bfloat16 if dtype is None else dtype
    if enabled and dtype != dtypes.float32 and device_type == "cpu":
        warnings.warn("the CPU has no 16-bit floats, so this autocast block runs in float32", stacklevel=2)
    if not enabled or dtype == dtypes.float32 or device_type == "cpu":
        return using(half=None)
    if device_type.partition(":")[0] != "cuda" or dtype not in dtypes.HALVES:
        raise NotImplementedError("autocast needs device_type 'cuda' and dtype float16 or bfloat16")
    return using(half=dtype)
