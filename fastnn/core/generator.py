"""A stream of random numbers apart from the one that `manual_seed` starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from fastnn.core import random
from fastnn.core.backend import get_backend
from fastnn.core.modes import modes
from fastnn.errors import HostReadError


class Generator:
    """It gives the same numbers on every device."""

    def __init__(self, device: str = "cpu") -> None:
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> Self:
        self.seed, self.next_site = seed % 2**63, 0
        return self

    def initial_seed(self) -> int:
        return self.seed


@contextmanager
def drawing_from(generator: Generator | None, device: str | None) -> Iterator[None]:
    if generator is None:
        yield
        return
    if modes.recorder or modes.kernel_recorder:
        raise HostReadError("it draws from a Generator of its own, which counts its draws in Python")
    backend = get_backend(device or "cpu")
    with random.keyed(backend, backend.upload(np.array([generator.seed, 0], np.int64)), generator.next_site):
        yield
        generator.next_site = random.next_site()
