"""Normalisation layers."""

from typing import ClassVar

from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn import init
from fastnn.nn.arguments import Size, optional_batch, refuse
from fastnn.nn.module import Module, Parameter, blank


def _filled(shape: tuple[int, ...], value: float, wanted: bool) -> Parameter | None:
    if not wanted:
        return None
    parameter = Parameter(init.constant_(blank(shape), value))
    parameter.role = "norm"
    return parameter


class _BatchNorm(Module):
    dimensions: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        refuse(type(self).__name__, momentum=momentum is None)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats, shape = affine, track_running_stats, (num_features,)
        self.weight, self.bias = _filled(shape, 1.0, affine), _filled(shape, 0.0, affine)
        self.register_buffer("running_mean", init.zeros_(blank(shape)) if track_running_stats else None)
        self.register_buffer("running_var", init.ones_(blank(shape)) if track_running_stats else None)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in self.dimensions:
            wanted = " or ".join(map(str, self.dimensions))
            raise ShapeError(f"{type(self).__name__} needs {wanted} dimensions, and got shape {x.shape}")
        training = self.training or self.running_mean is None
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, training, self.momentum, self.eps
        )


class BatchNorm1d(_BatchNorm):
    dimensions = (2, 3)


class BatchNorm2d(_BatchNorm):
    dimensions = (4,)


class BatchNorm3d(_BatchNorm):
    dimensions = (5,)


class _InstanceNorm(Module):
    ndim: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        refuse(type(self).__name__, track_running_stats=track_running_stats)
        self.num_features, self.eps = num_features, eps
        self.weight, self.bias = _filled((num_features,), 1.0, affine), _filled((num_features,), 0.0, affine)

    def forward(self, x: Tensor) -> Tensor:
        return optional_batch(self.ndim)(F.instance_norm)(x, weight=self.weight, bias=self.bias, eps=self.eps)


class InstanceNorm1d(_InstanceNorm):
    ndim = 3


class InstanceNorm2d(_InstanceNorm):
    ndim = 4


class InstanceNorm3d(_InstanceNorm):
    ndim = 5


class GroupNorm(Module):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ShapeError(f"{num_channels} channels cannot be split into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _filled((num_channels,), 1.0, affine), _filled((num_channels,), 0.0, affine)

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


def _shape(normalized_shape: Size) -> tuple[int, ...]:
    return (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)


class LayerNorm(Module):
    def __init__(
        self, normalized_shape: Size, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _shape(normalized_shape), eps
        self.weight = _filled(self.normalized_shape, 1.0, elementwise_affine)
        self.bias = _filled(self.normalized_shape, 0.0, elementwise_affine and bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(self, normalized_shape: Size, eps: float | None = None, elementwise_affine: bool = True) -> None:
        self.normalized_shape, self.eps = _shape(normalized_shape), eps
        self.weight = _filled(self.normalized_shape, 1.0, elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
