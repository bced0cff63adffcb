"""The step compiler's CPU target: machine code from LLVM, on our own threads. Importing it registers its kernels."""

from fastnn.cpu import attention, cross_entropy, decoding, fused, gemm, update, windows
from fastnn.cpu.batches import batched
from fastnn.cpu.threads import own_threads

__all__ = ["attention", "batched", "cross_entropy", "decoding", "fused", "gemm", "own_threads", "update", "windows"]
