"""Initialisers. They fill a tensor in place, with the same values on every device."""

from collections.abc import Callable

import numpy as np

from fastnn.core import random
from fastnn.core.modes import no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor


def _fill(tensor: Tensor, fill: Callable[[np.random.Generator, np.ndarray], None]) -> Tensor:
    if not isinstance(tensor.array, Spec):
        with no_grad():
            tensor.copy_(Tensor(random.host_values(tensor.shape, fill)))
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    def fill(generator: np.random.Generator, chunk: np.ndarray) -> None:
        generator.random(dtype=np.float32, out=chunk)
        chunk *= b - a
        chunk += a

    return _fill(tensor, fill)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    def fill(generator: np.random.Generator, chunk: np.ndarray) -> None:
        generator.standard_normal(dtype=np.float32, out=chunk)
        chunk *= std
        chunk += mean

    return _fill(tensor, fill)


def constant_(tensor: Tensor, val: float) -> Tensor:
    with no_grad():
        return tensor.copy_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0.0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1.0)
