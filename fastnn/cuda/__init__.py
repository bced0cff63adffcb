"""The CUDA backend. Importing this package loads nothing; CuPy is loaded when a GPU is first asked about."""

import ctypes
import functools
import importlib.util
import sys

from fastnn.core import dtypes
from fastnn.core.backend import Backend, get_backend
from fastnn.core.random import manual_seed
from fastnn.cuda import amp
from fastnn.cuda.generations import choose_kernels_for
from fastnn.errors import DeviceUnavailableError

__all__ = [
    "amp",
    "choose_kernels_for",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_name",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "reset_peak_memory_stats",
    "set_device",
    "synchronize",
]

_OLDEST_CAPABILITY = 75  # NVRTC 13 compiles for nothing older

_selected = 0


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. It is asked directly: CuPy may be missing, and is slow to import."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


@functools.cache
def probe() -> tuple[int, str]:
    """The number of usable GPUs and, if that is 0, why."""
    for module, package in [
        ("cupy", "CuPy"),
        ("nvmath", "nvmath-python"),
        ("cudnn", "nvidia-cudnn-frontend"),
    ]:
        if importlib.util.find_spec(module) is None:
            return 0, f"{package} is not installed (the `cuda` extra brings it)"
    if driver_version() is None:
        return 0, "no NVIDIA driver is installed"
    from fastnn.cuda.runtime import count_devices

    return count_devices()


def open_backend(index: int) -> Backend:
    count, problem = probe()
    if index >= count:
        problem = problem or f"this machine has {count} GPU(s), numbered from 0"
        raise DeviceUnavailableError(f"cannot use cuda:{index}: {problem}; see `fastnn doctor`", ("device",))
    from fastnn.cuda.backend import CudaBackend
    from fastnn.cuda.runtime import Runtime

    runtime = Runtime(index)
    if runtime.capability < _OLDEST_CAPABILITY:
        raise DeviceUnavailableError(
            f"cannot use cuda:{index}: the {runtime.name} has compute capability {runtime.capability / 10}, and "
            f"fastnn needs {_OLDEST_CAPABILITY / 10} (Turing) or newer; set device=cpu",
            ("device",),
        )
    return CudaBackend(runtime)


def device_count() -> int:
    return probe()[0]


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    """The GPU that the device name `cuda` stands for."""
    return _selected


def set_device(device: int | str) -> None:
    global _selected
    _selected = int(_backend(device).device.removeprefix("cuda:"))


def _backend(device: int | str | None) -> Backend:
    return get_backend("cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device)


def get_device_name(device: int | str | None = None) -> str:
    return _backend(device).describe()["name"]


def synchronize(device: int | str | None = None) -> None:
    _backend(device).synchronize()


def mem_get_info(device: int | str | None = None) -> tuple[int, int]:
    """Free and total bytes."""
    return _backend(device).memory_info()[:2]


def memory_allocated(device: int | str | None = None) -> int:
    return _backend(device).memory_info().in_use


def max_memory_allocated(device: int | str | None = None) -> int:
    return _backend(device).memory_info().peak


def reset_peak_memory_stats(device: int | str | None = None) -> None:
    _backend(device).reset_peak_memory()


manual_seed_all = manual_seed  # one seed serves every device


def is_bf16_supported() -> bool:
    return is_available() and _backend(None).fastest_dtype == dtypes.bfloat16


def empty_cache() -> None:
    """Ported scripts call this. The pool hands its free blocks back by itself, when an allocation would fail."""
