"""The step compiler's CPU target: machine code from LLVM, on our own threads. Importing it registers its kernels."""

from fastnn.cpu import attention, augment, cross_entropy, decoding, fused, gemm, update, windows
from fastnn.cpu.batches import batched
from fastnn.cpu.threads import own_threads

__all__ = [
    "attention",
    "augment",
    "batched",
    "cross_entropy",
    "decoding",
    "fused",
    "gemm",
    "own_threads",
    "update",
    "windows",
]
