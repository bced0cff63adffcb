"""What `import fastnn` offers."""

import typing as _typing
from math import e, inf, nan, pi

from numpy import broadcast_shapes, dtype, newaxis

from fastnn import cuda, nn, optim
from fastnn.backends import (
    get_default_dtype,
    set_float32_matmul_precision,
    set_num_threads,
    use_deterministic_algorithms,
)
from fastnn.core.device import Device as device
from fastnn.core.device import MemoryFormat as memory_format
from fastnn.core.dtypes import bfloat16, finfo, float16, float32, float64, iinfo, int8, int16, int32, int64, uint8
from fastnn.core.dtypes import boolean as bool
from fastnn.core.generator import Generator
from fastnn.core.modes import (
    autocast,
    enable_grad,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from fastnn.core.random import manual_seed
from fastnn.core.tensor import Tensor, tensor
from fastnn.nn.functional import cosine_similarity
from fastnn.nn.loss_registry import register_loss
from fastnn.nn.registry import register_layer
from fastnn.nn.storage import load, save
from fastnn.ops import functions as _functions
from fastnn.ops.constructors import TensorType as _TensorType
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
    logspace,
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    zeros,
    zeros_like,
)
from fastnn.ops.custom import register_op
from fastnn.ops.einsum import einsum, tensordot
from fastnn.ops.functions import (
    allclose,
    atleast_1d,
    atleast_2d,
    block_diag,
    broadcast_tensors,
    cartesian_prod,
    cdist,
    column_stack,
    dstack,
    equal,
    hstack,
    is_tensor,
    kron,
    meshgrid,
    multinomial,
    outer,
    pow,
    stack,
    std_mean,
    tril_indices,
    triu_indices,
    var_mean,
    vstack,
    where,
)
from fastnn.ops.shape import cat
from fastnn.step.function import compile

half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
FloatTensor, DoubleTensor, IntTensor, LongTensor = map(_TensorType, (float32, float64, int32, int64))
ByteTensor, BoolTensor = map(_TensorType, (uint8, bool))
contiguous_format, channels_last, preserve_format = memory_format
concat = concatenate = cat
Size = tuple

# fmt: off
__all__ = [
    "BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "Generator", "IntTensor", "LongTensor", "Size", "Tensor",
    "allclose", "arange", "as_tensor", "atleast_1d", "atleast_2d", "autocast", "bfloat16", "block_diag", "bool",
    "broadcast_shapes", "broadcast_tensors", "cartesian_prod", "cat", "cdist", "channels_last", "column_stack",
    "compile", "concat", "concatenate", "contiguous_format", "cosine_similarity", "cuda", "device", "double", "dstack",
    "dtype", "e", "einsum", "empty", "empty_like", "enable_grad", "equal", "eye", "finfo", "float", "float16",
    "float32", "float64", "from_dlpack", "from_numpy", "full", "full_like", "get_default_dtype", "half", "hstack",
    "iinfo", "inf", "inference_mode", "int8", "int16", "int32", "int64", "is_autocast_enabled", "is_grad_enabled",
    "is_tensor", "kron", "linspace", "load", "logspace", "long", "manual_seed", "memory_format", "meshgrid",
    "multinomial", "nan", "newaxis", "nn", "no_grad", "normal", "ones", "ones_like", "optim", "outer", "pi", "pow",
    "preserve_format", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like", "randperm",
    "register_layer", "register_loss", "register_op", "save", "set_float32_matmul_precision", "set_grad_enabled",
    "set_num_threads", "short", "stack", "std_mean", "tensor", "tensordot", "train", "tril_indices", "triu_indices",
    "uint8", "use_deterministic_algorithms", "var_mean", "vstack", "where", "zeros", "zeros_like",
]
# fmt: on


def __getattr__(name: str) -> _typing.Any:
    """`fastnn.exp(x)` and its kin, which are a tensor's methods."""
    if name == "Task":  # it needs much that a plain loop does not
        from fastnn.tasks import Task

        return Task
    if name in _functions.METHODS:
        return _functions.as_function(name)
    if name.startswith("_foreach_"):
        return _functions.for_each(name.removeprefix("_foreach_"))
    raise AttributeError(f"fastnn has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_functions.METHODS, "Task"]


def train(*arguments: _typing.Any, **options: _typing.Any) -> _typing.Any:
    """Train from a YAML file, a recipe's name or a mapping. `fastnn.trainer.train` lists the options."""
    from fastnn import trainer  # it loads nearly all of fastnn, which a plain loop does not need

    return trainer.train(*arguments, **options)
