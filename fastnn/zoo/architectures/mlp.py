"""A multilayer perceptron."""

import math

from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.zoo.architectures.base import ACTIVATIONS, Activation, Architecture, Count, Probability


class MLPSettings(Architecture):
    input_kinds = ("features", "image")

    hidden: tuple[Count, ...] = (256, 256)
    """The width of each hidden layer. With none, the model is linear."""
    activation: Activation = "relu"
    """What follows each hidden layer."""
    dropout: Probability = 0.0
    """After each activation."""

    def build(self, info: DataInfo) -> nn.Module:
        model, width = nn.Sequential(nn.Flatten()), math.prod(info.input_shape)
        for size in self.hidden:
            model.extend([nn.Linear(width, size), ACTIVATIONS[self.activation](), nn.Dropout(self.dropout)])
            width = size
        return model.append(nn.Linear(width, info.outputs))
