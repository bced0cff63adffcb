"""Layers, with the names, argument order and defaults of `torch.nn`."""

from fastnn.nn import functional, init, utils
from fastnn.nn.attention import MultiheadAttention
from fastnn.nn.containers import ModuleDict, ModuleList, Residual, Sequential
from fastnn.nn.conv import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, PatchEmbedding
from fastnn.nn.linear import Embedding, Flatten, Identity, Linear, PReLU, SwiGLU, Unflatten
from fastnn.nn.loss import (
    BCELoss,
    BCEWithLogitsLoss,
    ContrastiveLoss,
    CosineEmbeddingLoss,
    CrossEntropyLoss,
    DiceLoss,
    FocalLoss,
    GaussianNLLLoss,
    HuberLoss,
    InfoNCELoss,
    KLDivLoss,
    L1Loss,
    MarginRankingLoss,
    MSELoss,
    NLLLoss,
    PoissonNLLLoss,
    SmoothL1Loss,
    TripletMarginLoss,
)
from fastnn.nn.module import Module, Parameter
from fastnn.nn.norm import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from fastnn.nn.positions import LearnedPositions, RotaryPositions, SinusoidalPositions
from fastnn.nn.recurrent import GRU, LSTM, RNN
from fastnn.nn.stateless import (
    ELU,
    GELU,
    GLU,
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    Dropout,
    Dropout2d,
    Fold,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSoftmax,
    MaxPool1d,
    MaxPool2d,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    StochasticDepth,
    Tanh,
    Unfold,
    Upsample,
)
from fastnn.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

# fmt: off
__all__ = [
    "ELU", "GELU", "GLU", "GRU", "LSTM", "RNN", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d",
    "BCELoss", "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "ContrastiveLoss", "Conv1d", "Conv2d",
    "ConvTranspose1d", "ConvTranspose2d", "CosineEmbeddingLoss", "CrossEntropyLoss", "DiceLoss", "Dropout",
    "Dropout2d", "Embedding", "Flatten", "FocalLoss", "Fold", "GaussianNLLLoss", "GroupNorm", "Hardsigmoid",
    "Hardswish", "Hardtanh", "HuberLoss", "Identity", "InfoNCELoss", "KLDivLoss", "L1Loss", "LayerNorm", "LeakyReLU",
    "LearnedPositions", "Linear", "LogSoftmax", "MSELoss", "MarginRankingLoss", "MaxPool1d", "MaxPool2d", "Mish",
    "Module", "ModuleDict", "ModuleList", "MultiheadAttention", "NLLLoss", "PReLU", "Parameter", "PatchEmbedding",
    "PoissonNLLLoss", "RMSNorm", "ReLU", "ReLU6", "Residual", "RotaryPositions", "Sequential", "SiLU", "Sigmoid",
    "SinusoidalPositions", "SmoothL1Loss", "Softmax", "Softplus", "StochasticDepth", "SwiGLU", "Tanh", "Transformer",
    "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder", "TransformerEncoderLayer",
    "TripletMarginLoss", "Unflatten", "Unfold", "Upsample", "functional", "init", "utils",
]
# fmt: on
