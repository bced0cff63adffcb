"""A model's head: the last layer with weights, which has a row for each output."""

from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.zoo.shapes import symbolic_input, symbolically


def head_parameters(model: nn.Module, info: DataInfo) -> list[nn.Parameter]:
    """From the order in which the model uses its layers; or, if that cannot be recorded, in which it declares them."""
    layers = [[each for each in vars(module).values() if isinstance(each, nn.Parameter)] for module in model.modules()]
    device = next((parameter.device for parameter in model.parameters()), "cpu")
    try:
        with symbolically(model) as recorder:
            model(symbolic_input(info, device=device))
        used = {
            value: at
            for at, node in enumerate(recorder.nodes)
            for value in node.inputs
            if isinstance(value, nn.Parameter)
        }
        layers.sort(key=lambda own: max((used.get(each, -1) for each in own), default=-1))
    except Exception:  # it reads values, or takes other arguments
        pass
    for own in reversed(layers):
        if any(each.ndim > 1 and each.shape[0] == info.outputs for each in own):
            return [each for each in own if each.shape[:1] == (info.outputs,)]
    return []
