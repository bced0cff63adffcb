"""How a step computes: its precision and its kernel forms."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from fastnn.core import dtypes
from fastnn.core.backend import Backend
from fastnn.core.modes import using
from fastnn.errors import UserError

Precision = Literal["fp32", "tf32", "bf16", "fp16", "fp8"]
_HALVES = {"bf16": dtypes.bfloat16, "fp16": dtypes.float16, "fp8": dtypes.bfloat16}


@dataclass(frozen=True)
class Compute:
    precision: Precision = "fp32"
    deterministic: bool = True
    explicit_convolution: bool = False
    explicit_attention: bool = False
    fusion: bool = True
    replay: bool = True
    recompute: bool = False

    @property
    def half(self) -> dtypes.DType | None:
        return _HALVES.get(self.precision)

    def active(self) -> AbstractContextManager[None]:
        return using(
            half=self.half,
            tf32=self.precision == "tf32",
            deterministic=self.deterministic,
            explicit_convolution=self.explicit_convolution,
            explicit_attention=self.explicit_attention,
        )


def choose_precision(wanted: Precision | Literal["auto"], backend: Backend) -> Precision:
    """Resolve `auto`, and refuse what the device cannot do."""
    offered: list[Precision] = ["fp32"]
    if backend.fastest_dtype in dtypes.HALVES:
        offered.append("fp16")
    if backend.fastest_dtype == dtypes.bfloat16:  # tf32 came with the same cards
        offered += ["tf32", "bf16"]
    if wanted == "auto":
        return offered[-1]
    if backend.has_fp8:
        offered.append("fp8")
    if wanted not in offered:
        needs = ", which needs a GPU from Ada or Hopper on (compute capability 8.9)" * (wanted == "fp8")
        raise UserError(f"{backend.device} has no {wanted}{needs}: use auto or {', '.join(offered)}", ("precision",))
    return wanted
