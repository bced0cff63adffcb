"""Normalisation."""

import numpy as np

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import Size
from fastnn.ops.batch_norm import BatchNorm
from fastnn.ops.group_norm import GroupNorm
from fastnn.ops.layer_norm import LayerNorm


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return apply(BatchNorm(training, momentum, eps), input, weight, bias, running_mean, running_var)


def layer_norm(
    input: Tensor,
    normalized_shape: Size,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _normalize(LayerNorm(eps), input, normalized_shape, weight, bias)


def rms_norm(input: Tensor, normalized_shape: Size, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    eps = float(np.finfo(dtypes.accumulator(input.dtype)).eps) if eps is None else eps
    return _normalize(LayerNorm(eps, centered=False), input, normalized_shape, weight, None)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return apply(GroupNorm(num_groups, eps), input, weight, bias)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Scale vectors to length 1."""
    wide = input.to(dtypes.accumulator(input.dtype))  # eps is zero in float16
    return (wide / wide.norm(p, dim, keepdim=True).clamp(min=eps)).to(input.dtype)


def _normalize(op: LayerNorm, x: Tensor, normalized_shape: Size, *affine: Tensor | None) -> Tensor:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if x.shape[-len(shape) :] != shape:
        raise ShapeError(f"layer_norm: an input of shape {x.shape} does not end in {shape}")
    flat = [None if each is None else each.flatten() for each in affine]
    return apply(op, x.flatten(-len(shape)), *flat).reshape(x.shape)
