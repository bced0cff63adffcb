"""Layers without weights. Each is a function of `nn.functional` with its settings filled in."""

import inspect
from collections.abc import Callable
from typing import Any

from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn.module import Module


def layer_of(function: Callable[..., Tensor], name: str, inputs: int = 1) -> Any:
    """A module class that takes `function`'s arguments, but for its first `inputs` and `training`.

    It accepts `inplace`, which ported models pass as a hint about memory: its input is left as it was.
    """
    parameters = list(inspect.signature(function).parameters.values())[inputs:]
    signature = inspect.Signature([each for each in parameters if each.name != "training"])
    follows_mode = len(signature.parameters) < len(parameters)
    passed = [setting for setting in signature.parameters if setting != "inplace"]

    def __init__(self: Module, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for setting, value in bound.arguments.items():
            if isinstance(value, Tensor):  # such as class weights, which must move with the module
                self.register_buffer(setting, value)
            else:
                setattr(self, setting, value)

    def forward(self: Module, *tensors: Tensor) -> Tensor:
        settings = {setting: getattr(self, setting) for setting in passed}
        return function(*tensors, **settings, **({"training": self.training} if follows_mode else {}))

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
MaxPool2d = layer_of(F.max_pool2d, "MaxPool2d")
AvgPool2d = layer_of(F.avg_pool2d, "AvgPool2d")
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
MaxPool1d = layer_of(F.max_pool1d, "MaxPool1d")
AvgPool1d = layer_of(F.avg_pool1d, "AvgPool1d")
AdaptiveAvgPool1d = layer_of(F.adaptive_avg_pool1d, "AdaptiveAvgPool1d")
Upsample = layer_of(F.interpolate, "Upsample")
