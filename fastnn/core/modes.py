"""Switches that hold for a block of code: gradients, precision, kernel forms and recording."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastnn.core import dtypes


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


def no_grad() -> Any:
    """Context manager and decorator: ops inside keep nothing for a backward pass."""
    return using(grad_enabled=False)


def enable_grad() -> Any:
    return using(grad_enabled=True)


def autocast(device_type: str = "cuda", dtype: dtypes.DType = dtypes.bfloat16, enabled: bool = True) -> Any:
    """Run matrix products, convolutions, attention and what follows from them in a 16-bit type."""
    if enabled and (device_type != "cuda" or dtype not in dtypes.HALVES):
        raise NotImplementedError("autocast needs device_type 'cuda' and dtype float16 or bfloat16")
    return using(half=dtype if enabled else None)
