"""A function of tensors that runs as a fused op list where it can be recorded, and as it is where not."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError
from fastnn.step.fuse import fuse
from fastnn.step.trace import Program, trace

logger = logging.getLogger("fastnn")


class Compiled:
    """Records once for each set of input shapes. Modes (train or eval, autocast, no_grad) are fixed then."""

    def __init__(self, function: Callable[..., Any], fusion: bool = True) -> None:
        self.function, self.fusion = function, fusion
        self.programs: dict[tuple[Any, ...], Program] = {}
        self.recordable = True

    def record(self, *examples: Tensor) -> Program | None:
        """The op list for inputs like these, or None if the function cannot be recorded."""
        signature = tuple((example.shape, example.dtype) for example in examples)
        if self.recordable and signature not in self.programs:
            try:
                program = trace(self.function, *examples)
            except HostReadError as reason:
                logger.warning("The model runs eagerly, without fusion or graph replay: %s.", reason)
                self.recordable = False
            else:
                self.programs[signature] = fuse(program) if self.fusion else program
        return self.programs[signature] if self.recordable else None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = (self.record(*inputs) or self.function)(*inputs)
        return tuple(outputs) if isinstance(outputs, Sequence) else (outputs,)
