"""Switches that hold for a block of code, in one thread: gradients, precision, kernel forms and recording.

Each must reach an op through a user's `forward`, which passes nothing on. Whatever can be an argument is one.
"""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar, cast, overload

from fastnn.core import dtypes

if TYPE_CHECKING:
    from fastnn.core.backend import Array
    from fastnn.core.random import Stream
    from fastnn.core.recorders import KernelRecording, OpRecording

Function = TypeVar("Function", bound=Callable[..., object])


class Modes(threading.local):
    grad_enabled = True
    half: dtypes.DType | None = None  # the 16-bit type of `autocast`
    tf32 = False
    deterministic = True
    explicit_convolution = False
    explicit_attention = False
    llvm = False  # the CPU runs kernels in their compiled forms, where they have one
    rounds_every_op = False  # fused or not, so that no result depends on what the compiler chooses to store
    shapes_only = False  # new parameters get a shape and no memory
    deferred: list[tuple[Array, Callable[[], object]]] | None = None  # initialisers are listed here, not run
    recorder: OpRecording | None = None  # ops are listed, not run
    kernel_recorder: KernelRecording | None = None  # kernel calls are listed, not run
    watching = False  # an enclosing call looks for Python state that the recording would freeze
    random_stream: Stream | None = None  # in the place of the one that `manual_seed` starts
    replaying = False  # a step is running on the CPU, which must refuse what a GPU's graph would
    observer: Callable[[str, tuple[object, ...]], None] | None = None  # sees each op's name and results
    running_op = ""  # for profiles
    source_line = ""  # of the model, which called that op


modes = Modes()


class using:
    """Sets modes for a `with` block, or for each call of the function that it decorates. It may be used again."""

    def __init__(self, **switches: object) -> None:
        self.switches = switches
        self._before: dict[int, list[dict[str, object]]] = {}  # by thread, since several may enter one object

    def __enter__(self) -> None:
        before = {name: getattr(modes, name) for name in self.switches}
        self._before.setdefault(threading.get_ident(), []).append(before)
        vars(modes).update(self.switches)

    def __exit__(self, *exception: object) -> None:
        vars(modes).update(self._before[threading.get_ident()].pop())

    def __call__(self, function: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            with using(**self.switches):  # one of its own, since any thread may call
                return function(*args, **kwargs)

        def generate(*args: object, **kwargs: object) -> Iterator[object]:
            """The modes hold while the generator runs, and not while its caller does."""
            items, end = function(*args, **kwargs), object()
            while (item := self(next)(cast(Iterator[object], items), end)) is not end:
                yield item

        return cast(Function, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call))


class _GradMode(Protocol):
    """A context manager and decorator, with or without its parentheses."""

    @overload
    def __call__(self) -> using: ...
    @overload
    def __call__(self, function: Function) -> Function: ...


def _grad_mode(enabled: bool) -> _GradMode:
    def switch(function: Function | None = None) -> using | Function:
        return using(grad_enabled=enabled)(function) if function else using(grad_enabled=enabled)

    return cast(_GradMode, switch)


no_grad, enable_grad = _grad_mode(False), _grad_mode(True)


def inference_mode(mode: bool | Function = True) -> using | Function:
    """`no_grad`, which costs no more here."""
    return no_grad(mode) if callable(mode) else using(grad_enabled=not mode)


def is_grad_enabled() -> bool:
    return modes.grad_enabled


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return modes.half is not None and device_type != "cpu"


class set_grad_enabled(using):
    """As a plain call it holds until the next; as a context manager or decorator, for the block."""

    def __init__(self, mode: bool) -> None:
        super().__init__(grad_enabled=bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self._before.get(threading.get_ident()):
            super().__enter__()

    def __call__(self, function: Function) -> Function:
        self.__exit__()
        return using(**self.switches)(function)


def autocast(device_type: str = "cuda", dtype: dtypes.DType | None = dtypes.bfloat16, enabled: bool = True) -> using:
    """Run matmuls, convolutions, attention and what follows from them in a 16-bit type."""
    dtype = dtypes.bfloat16 if dtype is None else dtype
    if enabled and dtype != dtypes.float32 and device_type == "cpu":
        warnings.warn("the CPU has no 16-bit floats, so this autocast block runs in float32", stacklevel=2)
    if not enabled or dtype == dtypes.float32 or device_type == "cpu":
        return using(half=None)
    if device_type.partition(":")[0] != "cuda" or dtype not in dtypes.HALVES:
        raise NotImplementedError("autocast needs device_type 'cuda' and dtype float16 or bfloat16")
    return using(half=dtype)
