"""The switches that PyTorch scripts set at their start.

fastnn is deterministic and never picks a kernel by timing, so only those for TF32 change anything.
"""

from types import SimpleNamespace

from threadpoolctl import threadpool_limits

from fastnn.core import dtypes
from fastnn.core.modes import modes


class _Matmul:
    @property
    def allow_tf32(self) -> bool:
        return modes.tf32

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        modes.tf32 = allowed


cuda = SimpleNamespace(matmul=_Matmul())
cudnn = SimpleNamespace(benchmark=False, deterministic=True, enabled=True, allow_tf32=False)
mps = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)


def set_float32_matmul_precision(precision: str) -> None:
    """`high` and `medium` let float32 matmuls and convolutions use TF32."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"precision must be highest, high or medium, not {precision!r}")
    modes.tf32 = precision != "highest"


def get_default_dtype() -> dtypes.DType:
    return dtypes.float32


def set_num_threads(count: int) -> None:
    """For BLAS and for compiled kernels, on the CPU."""
    threadpool_limits(count)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """True is the default here. False allows cuDNN's faster backward passes, which do not repeat bit for bit."""
    modes.deterministic = mode
