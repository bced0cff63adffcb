"""Layers without weights. Each is a function of `nn.functional` with its settings filled in."""

import inspect
from collections.abc import Callable
from typing import Any

from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn.arguments import PerAxis, Size, spread
from fastnn.nn.module import Module

_WINDOW = ("kernel_size", "stride", "padding", "dilation")


def layer_of(function: Callable[..., object], name: str, inputs: int = 1, axes: int = 0) -> Any:
    """A module class that takes `function`'s arguments, but for its first `inputs` and `training`.

    It accepts `inplace`, which ported models pass as a hint about memory: its input is left as it was. `axes` are
    those of a pooling window.
    """
    parameters = list(inspect.signature(function).parameters.values())[inputs:]
    signature = inspect.Signature([each for each in parameters if each.name not in ("training", "dtype")])
    follows_mode = any(each.name == "training" for each in parameters)
    passed = [setting for setting in signature.parameters if setting != "inplace"]

    def __init__(self: Module, *args: object, **kwargs: object) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if axes and bound.arguments["stride"] is None:
            bound.arguments["stride"] = bound.arguments["kernel_size"]
        for setting, value in bound.arguments.items():
            if isinstance(value, Tensor):  # such as class weights, which must move with the module
                self.register_buffer(setting, value)
            else:
                setattr(self, setting, PerAxis.of(value, axes) if axes and setting in _WINDOW else value)

    def forward(self: Module, *tensors: Tensor, **given: object) -> object:
        settings = {setting: getattr(self, setting) for setting in passed}
        return function(*tensors, **(settings | given), **({"training": self.training} if follows_mode else {}))

    members = {
        "__init__": __init__,
        "forward": forward,
        "__signature__": signature,
        "__doc__": function.__doc__,
    }
    return type(name, (Module,), {**members, "__module__": "fastnn.nn"})


ReLU = layer_of(F.relu, "ReLU")
LeakyReLU = layer_of(F.leaky_relu, "LeakyReLU")
GELU = layer_of(F.gelu, "GELU")
SiLU = layer_of(F.silu, "SiLU")
Sigmoid = layer_of(F.sigmoid, "Sigmoid")
Tanh = layer_of(F.tanh, "Tanh")
Softmax = layer_of(F.softmax, "Softmax")
LogSoftmax = layer_of(F.log_softmax, "LogSoftmax")
Dropout = layer_of(F.dropout, "Dropout")
MaxPool2d = layer_of(F.max_pool2d, "MaxPool2d", axes=2)
AvgPool2d = layer_of(F.avg_pool2d, "AvgPool2d", axes=2)
AdaptiveAvgPool2d = layer_of(F.adaptive_avg_pool2d, "AdaptiveAvgPool2d")
Unfold = layer_of(F.unfold, "Unfold")
Fold = layer_of(F.fold, "Fold")
ReLU6 = layer_of(F.relu6, "ReLU6")
ELU = layer_of(F.elu, "ELU")
Softplus = layer_of(F.softplus, "Softplus")
Hardtanh = layer_of(F.hardtanh, "Hardtanh")
Hardsigmoid = layer_of(F.hardsigmoid, "Hardsigmoid")
Hardswish = layer_of(F.hardswish, "Hardswish")
Mish = layer_of(F.mish, "Mish")
GLU = layer_of(F.glu, "GLU")
Dropout2d = layer_of(F.dropout2d, "Dropout2d")
StochasticDepth = layer_of(F.stochastic_depth, "StochasticDepth")
MaxPool1d = layer_of(F.max_pool1d, "MaxPool1d", axes=1)
AvgPool1d = layer_of(F.avg_pool1d, "AvgPool1d", axes=1)
AdaptiveAvgPool1d = layer_of(F.adaptive_avg_pool1d, "AdaptiveAvgPool1d")
Upsample = layer_of(F.interpolate, "Upsample")
CELU = layer_of(F.celu, "CELU")
SELU = layer_of(F.selu, "SELU")
Threshold = layer_of(F.threshold, "Threshold")
Softsign = layer_of(F.softsign, "Softsign")
Softshrink = layer_of(F.softshrink, "Softshrink")
Tanhshrink = layer_of(F.tanhshrink, "Tanhshrink")
LogSigmoid = layer_of(F.logsigmoid, "LogSigmoid")
Softmin = layer_of(F.softmin, "Softmin")
Dropout1d = layer_of(F.dropout1d, "Dropout1d")
Dropout3d = layer_of(F.dropout3d, "Dropout3d")
MaxPool3d = layer_of(F.max_pool3d, "MaxPool3d", axes=3)
AvgPool3d = layer_of(F.avg_pool3d, "AvgPool3d", axes=3)
AdaptiveAvgPool3d = layer_of(F.adaptive_avg_pool3d, "AdaptiveAvgPool3d")
AdaptiveMaxPool1d = layer_of(F.adaptive_max_pool1d, "AdaptiveMaxPool1d")
AdaptiveMaxPool2d = layer_of(F.adaptive_max_pool2d, "AdaptiveMaxPool2d")
MaxUnpool2d = layer_of(F.max_unpool2d, "MaxUnpool2d", inputs=2)
PixelShuffle = layer_of(F.pixel_shuffle, "PixelShuffle")
PixelUnshuffle = layer_of(F.pixel_unshuffle, "PixelUnshuffle")
CosineSimilarity = layer_of(F.cosine_similarity, "CosineSimilarity", inputs=2)
PairwiseDistance = layer_of(F.pairwise_distance, "PairwiseDistance", inputs=2)


def _upsampling(name: str, mode: str, align_corners: bool | None) -> Any:
    def upsample(input: Tensor, size: Size | None = None, scale_factor: float | None = None) -> Tensor:
        return F.interpolate(input, size, scale_factor, mode, align_corners)

    return layer_of(upsample, name)


UpsamplingNearest2d = _upsampling("UpsamplingNearest2d", "nearest", None)
UpsamplingBilinear2d = _upsampling("UpsamplingBilinear2d", "bilinear", True)


def _padding(kind: str, mode: str) -> list[Any]:
    """The layers for one and for two dimensions."""

    def layer(dimensions: int) -> Any:
        def pad(input: Tensor, padding: Size, value: float = 0.0) -> Tensor:
            return F.pad(input, spread(padding, 2 * dimensions), mode, value)

        return layer_of(pad, f"{kind}Pad{dimensions}d")

    return [layer(1), layer(2)]


ZeroPad1d, ZeroPad2d = _padding("Zero", "constant")
ConstantPad1d, ConstantPad2d = _padding("Constant", "constant")
ReflectionPad1d, ReflectionPad2d = _padding("Reflection", "reflect")
ReplicationPad1d, ReplicationPad2d = _padding("Replication", "replicate")
