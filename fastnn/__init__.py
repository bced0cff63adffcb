"""fastnn: train CNNs and transformers from a short YAML file, or from Python with PyTorch's names."""

from fastnn import cuda, nn, optim
from fastnn.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from fastnn.core.dtypes import boolean as bool
from fastnn.core.modes import autocast, enable_grad, no_grad
from fastnn.core.random import manual_seed
from fastnn.core.tensor import Tensor, tensor
from fastnn.ops.shape import cat

__version__ = "0.1.0"

__all__ = [
    "Tensor",
    "autocast",
    "bfloat16",
    "bool",
    "cat",
    "cuda",
    "enable_grad",
    "float16",
    "float32",
    "float64",
    "int32",
    "int64",
    "manual_seed",
    "nn",
    "no_grad",
    "optim",
    "tensor",
    "uint8",
]
