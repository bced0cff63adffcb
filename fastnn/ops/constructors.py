"""`zeros`, `arange`, `randn` and their kin. They fill on the device, so they can be part of a replayed step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnn.core import dtypes, random
from fastnn.core.arrays import Scalar
from fastnn.core.backend import Shape, get_backend
from fastnn.core.device import MemoryFormat
from fastnn.core.dtypes import DTypeLike
from fastnn.core.generator import Generator, drawing_from
from fastnn.core.methods import Sizes, sizes_of
from fastnn.core.tensor import Tensor, anchor, apply, check_dtype, tensor
from fastnn.ops.create import Arange, Create, Full, Rand

_DLPACK_CUDA = 2


def _make(op: Create, device: str | None, requires_grad: bool = False) -> Tensor:
    return apply(op, anchor(device or "cpu")).requires_grad_(requires_grad)


def _dtype(given: DTypeLike, *numbers: Scalar) -> dtypes.DType:
    """`given`, or the type that PyTorch chooses for these Python numbers."""
    if given is not None:
        return np.dtype(given)
    return np.asarray(numbers).dtype if np.asarray(numbers).dtype.kind in "bi" else dtypes.float32


def full(
    size: Sequence[int],
    fill_value: Scalar,
    *,
    dtype: DTypeLike = None,
    device: str | None = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    value = np.asarray(fill_value).item()
    return _make(Full(sizes_of([size]), _dtype(dtype, value), value), device, requires_grad)


def zeros(
    *sizes: Sizes, size: Sizes = (), dtype: DTypeLike = None, device: str | None = "cpu", requires_grad: bool = False
) -> Tensor:
    return full(sizes_of(sizes or [size]), 0.0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    *sizes: Sizes, size: Sizes = (), dtype: DTypeLike = None, device: str | None = "cpu", requires_grad: bool = False
) -> Tensor:
    return full(sizes_of(sizes or [size]), 1.0, dtype=dtype, device=device, requires_grad=requires_grad)


empty = zeros  # unset memory would make a run unrepeatable


def _drawn(sites: int, shape: Shape, dtype: DTypeLike, device: str | None, generator: Generator | None) -> Tensor:
    with drawing_from(generator, device):
        return _make(Rand(shape, _dtype(dtype), tuple(random.next_site() for _ in range(sites))), device)


def rand(
    *sizes: Sizes,
    size: Sizes = (),
    generator: Generator | None = None,
    dtype: DTypeLike = None,
    device: str | None = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    """Uniform in [0, 1). In a training step, each step draws anew."""
    return _drawn(1, sizes_of(sizes or [size]), dtype, device, generator).requires_grad_(requires_grad)


def randn(
    *sizes: Sizes,
    size: Sizes = (),
    generator: Generator | None = None,
    dtype: DTypeLike = None,
    device: str | None = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    """Standard normal. In a training step, each step draws anew."""
    return _drawn(2, sizes_of(sizes or [size]), dtype, device, generator).requires_grad_(requires_grad)


def normal(mean: Tensor | float = 0.0, std: Tensor | float = 1.0, size: Sizes | None = None, **options: Any) -> Tensor:
    """`options` are those of `randn`. No gradient reaches `mean` or `std`."""
    mean, std = (each.detach() if isinstance(each, Tensor) else each for each in (mean, std))
    if tensors := [each for each in (mean, std) if isinstance(each, Tensor)]:
        size = np.broadcast_shapes(*(each.shape for each in tensors))
        options = {"dtype": tensors[0].dtype, "device": tensors[0].device, **options}
    if size is None:
        raise TypeError("normal needs a size, unless mean or std is a tensor")
    wanted = options.pop("requires_grad", False)
    return (randn(size, **options) * std + mean).requires_grad_(wanted)


def randint(
    low: int = 0,
    high: Any = None,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike = dtypes.int64,
    device: str | None = "cpu",
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`."""
    if size is None or high is None:
        low, high, size = 0, low, high if size is None else size
    if high <= low:
        raise ValueError(f"randint: high ({high}) must be above low ({low})")
    coarse, fine = (_drawn(1, sizes_of([size]), dtypes.float64, device, generator) for _ in range(2))  # 24 bits each
    return (((coarse + fine * 2.0**-24) * (high - low)).long() + low).to(dtype)


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Any) -> Tensor:
    return randint(low, high, input.shape, **{"dtype": input.dtype, "device": input.device, **options})


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DTypeLike = dtypes.int64, device: str | None = "cpu"
) -> Tensor:
    return randint(2**48, (n,), generator=generator, device=device).argsort().to(dtype)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike = None,
    device: str | None = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    start, end, step = (np.asarray(each).item() for each in ((0, start, step) if end is None else (start, end, step)))
    if not step or (end - start) * step < 0:
        raise ValueError(f"arange: steps of {step} do not lead from {start} to {end}")
    op = Arange((math.ceil((end - start) / step),), _dtype(dtype, start, end, step), start, step)
    return _make(op, device, requires_grad)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: DTypeLike = None,
    device: str | None = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    op = Arange((steps,), _dtype(dtype), float(start), float(end - start) / max(steps - 1, 1))
    return _make(op, device, requires_grad)


def logspace(start: float, end: float, steps: int, base: float = 10.0, **options: Any) -> Tensor:
    return float(base) ** linspace(start, end, steps, **options)


def eye(
    n: int, m: int | None = None, *, dtype: DTypeLike = None, device: str | None = "cpu", requires_grad: bool = False
) -> Tensor:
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


def as_tensor(data: ArrayLike, dtype: DTypeLike = None, device: str | None = None) -> Tensor:
    return data.to(device, dtype) if isinstance(data, Tensor) else tensor(data, dtype, device or "cpu")


class TensorType:
    """`FloatTensor` and its kin: each makes tensors of one dtype on the CPU, from values or from sizes."""

    def __init__(self, dtype: dtypes.DType) -> None:
        self.dtype = dtype

    def __call__(self, data: ArrayLike = (), *sizes: int) -> Tensor:
        return tensor(np.zeros((data, *sizes)) if isinstance(data, int) else data, self.dtype)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype == self.dtype


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make_like(
        input: Tensor,
        *value: Scalar,
        dtype: DTypeLike = None,
        device: str | None = None,
        memory_format: MemoryFormat | None = None,
        **rest: object,
    ) -> Tensor:
        dtype = input.dtype if dtype is None else dtype
        return make(input.shape, *value, dtype=dtype, device=device or input.device, **rest)

    return make_like


zeros_like = empty_like = _like(zeros)
ones_like = _like(ones)
full_like = _like(full)
rand_like = _like(rand)
randn_like = _like(randn)
