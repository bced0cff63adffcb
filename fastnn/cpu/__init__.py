"""The step compiler's CPU target: machine code from LLVM, on our own threads. Importing it registers its kernels."""

from fastnn.cpu import attention, augment, cached_attention, cross_entropy, fused, gemm, update, windows
from fastnn.cpu.batches import batched
from fastnn.cpu.threads import own_threads

__all__ = [
    "attention",
    "augment",
    "batched",
    "cached_attention",
    "cross_entropy",
    "fused",
    "gemm",
    "own_threads",
    "update",
    "windows",
]
