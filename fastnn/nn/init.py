"""Initialisers. They fill a tensor in place, with the same values on every device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from fastnn.core import random
from fastnn.core.backend import Array
from fastnn.core.modes import modes, no_grad, using
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
_UNIT_GAIN = ("linear", "sigmoid", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")


Deferred = tuple[Array, Callable[[], object]]  # an array, and what would fill it


@contextmanager
def deferred(enabled: bool = True) -> Iterator[list[Deferred]]:
    """List the initialisers instead of running them. Weights that are loaded then cost no draws, and no memory."""
    listed: list[Deferred] = []
    with using(deferred=listed if enabled else None):
        yield listed


def _set(tensor: Tensor, values: Callable[[], Tensor | float]) -> Tensor:
    def write() -> Tensor:
        with no_grad():
            return tensor.copy_(values())

    if (listed := modes.deferred) is None or isinstance(tensor.array, Spec):
        return write()
    listed.append((tensor.array, write))
    return tensor


def _fill(tensor: Tensor, fill: Callable[[np.random.Generator, np.ndarray], None]) -> Tensor:
    if isinstance(tensor.array, Spec):
        return tensor
    return _set(tensor, lambda: Tensor(random.host_values(tensor.shape, fill)))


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
    return _set(tensor, lambda: val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0.0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1.0)


def eye_(tensor: Tensor) -> Tensor:
    with no_grad():
        return tensor.copy_(Tensor(np.eye(*tensor.shape, dtype=np.float32)))


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """A normal distribution cut to the values from `a` to `b`, which are not in units of `std`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_ needs a below b and std above 0, not a={a}, b={b}, std={std}")
    low, high = (a - mean) / std, (b - mean) / std
    likeliest = min(max(0.0, low), high)
    # Draw again until all are accepted: from the normal if the range holds much of it, else from the range,
    # cut where the density has fallen to e^-20 of its peak.
    wide = math.erf(high / math.sqrt(2)) - math.erf(low / math.sqrt(2)) > 0.6
    reach = math.sqrt(likeliest**2 + 40)

    def propose(generator: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        if wide:
            draws = generator.standard_normal(count, np.float32)
            return draws, (draws >= low) & (draws <= high)
        spread = generator.uniform(max(low, -reach), min(high, reach), count)
        return spread, generator.random(count) <= np.exp((likeliest**2 - spread**2) / 2)

    def fill(generator: np.random.Generator, chunk: np.ndarray) -> None:
        chunk[:], accepted = propose(generator, len(chunk))
        pending = np.flatnonzero(~accepted)
        while len(pending):
            chunk[pending], accepted = propose(generator, len(pending))
            pending = pending[~accepted]
        np.clip(chunk * std + mean, a, b, out=chunk)

    return _fill(tensor, fill)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in (*_GAINS, *_UNIT_GAIN):
        raise ValueError(f"unknown nonlinearity {nonlinearity!r}: use leaky_relu, {', '.join([*_GAINS, *_UNIT_GAIN])}")
    return _GAINS.get(nonlinearity, 1.0)


def _fans(tensor: Tensor) -> dict[str, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"a tensor of shape {tensor.shape} has no fan-in and fan-out: it needs two dimensions")
    taps = math.prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * taps, "fan_out": tensor.shape[0] * taps}


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Private in PyTorch too, and copied from its `Linear` into many models."""
    fans = _fans(tensor)
    return fans["fan_in"], fans["fan_out"]


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be fan_in or fan_out, not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(tensor)[mode])


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity))


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_fans(tensor).values())))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    shape = tensor.shape[0], _fans(tensor)["fan_in"]
    if isinstance(tensor.array, Spec):
        return tensor
    draws = normal_(Tensor(np.empty((max(shape), min(shape)), np.float64))).array
    q, r = np.linalg.qr(np.asarray(draws))
    q *= gain * np.sign(np.diag(r))
    with no_grad():
        return tensor.copy_((q if q.shape == shape else q.T).reshape(tensor.shape))
