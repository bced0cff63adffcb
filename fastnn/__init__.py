"""fastnn: train CNNs and transformers from a short YAML file, or from Python with PyTorch's names."""

from typing import Any

from fastnn import cuda, nn, optim
from fastnn.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from fastnn.core.dtypes import boolean as bool
from fastnn.core.modes import autocast, enable_grad, no_grad
from fastnn.core.random import manual_seed
from fastnn.core.tensor import Tensor, tensor
from fastnn.ops import elementwise, index, losses  # noqa: F401
from fastnn.ops.constructors import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    zeros,
    zeros_like,
)
from fastnn.ops.shape import cat

__version__ = "0.1.0"

__all__ = [
    "Tensor",
    "arange",
    "as_tensor",
    "autocast",
    "bfloat16",
    "bool",
    "cat",
    "cuda",
    "empty",
    "empty_like",
    "enable_grad",
    "eye",
    "float16",
    "float32",
    "float64",
    "from_numpy",
    "full",
    "full_like",
    "int32",
    "int64",
    "linspace",
    "manual_seed",
    "nn",
    "no_grad",
    "ones",
    "ones_like",
    "optim",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "tensor",
    "train",
    "uint8",
    "zeros",
    "zeros_like",
]


def train(*arguments: Any, **options: Any) -> Any:
    """Train from a YAML file, a recipe's name or a mapping. See `fastnn.trainer.train` for the options."""
    from fastnn import trainer  # it loads the whole product, which a plain loop does not need

    return trainer.train(*arguments, **options)
