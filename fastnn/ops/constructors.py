"""`zeros`, `arange`, `randn` and their kin. They fill on the device, so they can be part of a replayed step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnn.core import dtypes, random
from fastnn.core.arrays import Scalar
from fastnn.core.backend import get_backend
from fastnn.core.methods import sizes_of
from fastnn.core.tensor import Tensor, anchor, apply, check_dtype, tensor
from fastnn.ops.create import Arange, Create, Full, Rand

_DLPACK_CUDA = 2


def _make(op: Create, device: str | None, requires_grad: bool = False) -> Tensor:
    return apply(op, anchor(device or "cpu")).requires_grad_(requires_grad)


def _dtype(given: Any, *numbers: Scalar) -> dtypes.DType:
    """`given`, or the type that PyTorch chooses for these Python numbers."""
    if given is not None:
        return np.dtype(given)
    return np.asarray(numbers).dtype if np.asarray(numbers).dtype.kind in "bi" else dtypes.float32


def full(
    size: Sequence[int], fill_value: Scalar, *, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    value = np.asarray(fill_value).item()
    return _make(Full(sizes_of([size]), _dtype(dtype, value), value), device, requires_grad)


def zeros(*size: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    return full(sizes_of(size), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(*size: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    return full(sizes_of(size), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


empty = zeros  # unset memory would make a run unrepeatable


def rand(*size: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """Uniform in [0, 1). In a training step, each step draws anew."""
    return _make(Rand(sizes_of(size), _dtype(dtype), (random.next_site(),)), device, requires_grad)


def randn(*size: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """Standard normal. In a training step, each step draws anew."""
    sites = random.next_site(), random.next_site()
    return _make(Rand(sizes_of(size), _dtype(dtype), sites), device, requires_grad)


def randint(low: int, high: Any, size: Any = None, *, dtype: Any = dtypes.int64, device: str = "cpu") -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    if high <= low:
        raise ValueError(f"randint: high ({high}) must be above low ({low})")
    coarse, fine = (rand(size, dtype=dtypes.float64, device=device) for _ in range(2))  # 24 bits each
    return (((coarse + fine * 2.0**-24) * (high - low)).long() + low).to(dtype)


def randperm(n: int, *, dtype: Any = dtypes.int64, device: str = "cpu") -> Tensor:
    """Shuffled on the host, so it is for plain loops and not for a model's `forward`."""
    draws = randint(2**48, (n,)).numpy()
    return tensor(np.argsort(draws, kind="stable"), dtype, device)


def arange(
    start: float,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: str = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    start, end, step = (np.asarray(each).item() for each in ((0, start, step) if end is None else (start, end, step)))
    if not step or (end - start) * step < 0:
        raise ValueError(f"arange: steps of {step} do not lead from {start} to {end}")
    op = Arange((math.ceil((end - start) / step),), _dtype(dtype, start, end, step), start, step)
    return _make(op, device, requires_grad)


def linspace(
    start: float, end: float, steps: int, *, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    op = Arange((steps,), _dtype(dtype), float(start), float(end - start) / max(steps - 1, 1))
    return _make(op, device, requires_grad)


def eye(n: int, m: int | None = None, *, dtype: Any = None, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    diagonal = arange(n, device=device).unsqueeze(1) == arange(n if m is None else m, device=device)
    return diagonal.to(_dtype(dtype)).requires_grad_(requires_grad)


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor on the CPU that shares `array`'s memory."""
    check_dtype(array.dtype, get_backend("cpu"))
    return Tensor(np.asarray(array))


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of an array of NumPy, PyTorch, CuPy, JAX or the like."""
    kind, number = ext_tensor.__dlpack_device__()
    if kind == _DLPACK_CUDA:
        backend: Any = get_backend(f"cuda:{number}")
        return Tensor(backend.from_dlpack(ext_tensor))
    return from_numpy(np.from_dlpack(ext_tensor))


def as_tensor(data: Any, dtype: Any = None, device: str | None = None) -> Tensor:
    return data.to(device, dtype) if isinstance(data, Tensor) else tensor(data, dtype, device or "cpu")


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make_like(input: Tensor, *value: Scalar, dtype: Any = None, device: str | None = None, **rest: Any) -> Tensor:
        dtype = input.dtype if dtype is None else dtype
        return make(input.shape, *value, dtype=dtype, device=device or input.device, **rest)

    return make_like


zeros_like = empty_like = _like(zeros)
ones_like = _like(ones)
full_like = _like(full)
rand_like = _like(rand)
randn_like = _like(randn)
