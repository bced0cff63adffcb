"""Layers, with the names, argument order and defaults of `torch.nn`."""

from fastnn.nn import functional, init
from fastnn.nn.attention import MultiheadAttention
from fastnn.nn.containers import ModuleDict, ModuleList, Residual, Sequential
from fastnn.nn.conv import Conv2d
from fastnn.nn.linear import Embedding, Flatten, Identity, Linear
from fastnn.nn.module import Module, Parameter
from fastnn.nn.norm import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from fastnn.nn.stateless import (
    GELU,
    AdaptiveAvgPool2d,
    AvgPool2d,
    Dropout,
    Fold,
    LeakyReLU,
    LogSoftmax,
    MaxPool2d,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
    Unfold,
)

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "Flatten",
    "Fold",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Unfold",
    "functional",
    "init",
]
