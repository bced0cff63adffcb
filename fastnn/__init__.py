"""fastnn: train CNNs and transformers from a short YAML file, or from Python with PyTorch's names."""

import typing as _typing

from fastnn import cuda, nn, optim
from fastnn.core.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from fastnn.core.dtypes import boolean as bool
from fastnn.core.modes import autocast, enable_grad, no_grad
from fastnn.core.random import manual_seed
from fastnn.core.tensor import Tensor, tensor
from fastnn.nn.loss_registry import register_loss
from fastnn.nn.registry import register_layer
from fastnn.nn.storage import load, save
from fastnn.ops.constructors import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_dlpack,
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
from fastnn.ops.custom import register_op
from fastnn.ops.functions import METHODS as _METHODS
from fastnn.ops.functions import allclose, device, einsum, equal, is_tensor, multinomial, outer, pow, stack, where
from fastnn.ops.shape import cat

__version__ = "0.1.0"

half, float, double, long = float16, float32, float64, int64

# fmt: off
__all__ = [
    "Tensor", "allclose", "arange", "as_tensor", "autocast", "bfloat16", "bool", "cat", "cuda", "device", "double",
    "einsum", "empty", "empty_like", "enable_grad", "equal", "eye", "float", "float16", "float32", "float64",
    "from_dlpack", "from_numpy", "full", "full_like", "half", "int32", "int64", "is_tensor", "linspace", "load", "long",
    "manual_seed", "multinomial", "nn", "no_grad", "ones", "ones_like", "optim", "outer", "pow", "rand", "rand_like",
    "randint", "randn", "randn_like", "randperm", "register_layer", "register_loss", "register_op", "save", "stack",
    "tensor", "train", "uint8", "where", "zeros", "zeros_like",
]
# fmt: on


def __getattr__(name: str) -> _typing.Any:
    """`fastnn.exp(x)` and its kin, which are a tensor's methods."""
    if name in _METHODS:
        return getattr(Tensor, name)
    raise AttributeError(f"fastnn has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_METHODS]


def train(*arguments: _typing.Any, **options: _typing.Any) -> _typing.Any:
    """Train from a YAML file, a recipe's name or a mapping. `fastnn.trainer.train` lists the options."""
    from fastnn import trainer  # it loads the whole product, which a plain loop does not need

    return trainer.train(*arguments, **options)
