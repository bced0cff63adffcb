"""Stateless functions, with the names, argument order and defaults of `torch.nn.functional`."""

from fastnn.nn.functional.activation import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, tanh
from fastnn.nn.functional.attention import scaled_dot_product_attention
from fastnn.nn.functional.conv import conv2d, fold, unfold
from fastnn.nn.functional.dropout import dropout
from fastnn.nn.functional.linear import embedding, linear
from fastnn.nn.functional.loss import cross_entropy
from fastnn.nn.functional.norm import batch_norm, layer_norm, rms_norm
from fastnn.nn.functional.pool import adaptive_avg_pool2d, avg_pool2d, max_pool2d

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "fold",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "unfold",
]
