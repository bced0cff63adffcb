"""Stateless functions, with the names, argument order and defaults of `torch.nn.functional`."""

from fastnn.nn.functional.activation import (
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    swiglu,
    tanh,
)
from fastnn.nn.functional.attention import rotary, scaled_dot_product_attention
from fastnn.nn.functional.conv import conv1d, conv2d, conv_transpose1d, conv_transpose2d, fold, unfold
from fastnn.nn.functional.distance import (
    contrastive_loss,
    cosine_embedding_loss,
    cosine_similarity,
    info_nce_loss,
    margin_ranking_loss,
    pairwise_distance,
    triplet_margin_loss,
)
from fastnn.nn.functional.dropout import dropout, dropout2d, stochastic_depth
from fastnn.nn.functional.linear import embedding, linear, one_hot
from fastnn.nn.functional.loss import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    dice_loss,
    focal_loss,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    poisson_nll_loss,
    smooth_l1_loss,
)
from fastnn.nn.functional.norm import batch_norm, group_norm, layer_norm, normalize, rms_norm
from fastnn.nn.functional.pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from fastnn.nn.functional.resize import interpolate, pad

# fmt: off
__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "contrastive_loss", "conv1d", "conv2d", "conv_transpose1d",
    "conv_transpose2d", "cosine_embedding_loss", "cosine_similarity", "cross_entropy", "dice_loss", "dropout",
    "dropout2d", "elu", "embedding", "focal_loss", "fold", "gaussian_nll_loss", "gelu", "glu", "group_norm",
    "hardsigmoid", "hardswish", "hardtanh", "huber_loss", "info_nce_loss", "interpolate", "kl_div", "l1_loss",
    "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "margin_ranking_loss", "max_pool1d",
    "max_pool2d", "mish", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "pairwise_distance",
    "poisson_nll_loss", "prelu", "relu", "relu6", "rms_norm", "rotary", "scaled_dot_product_attention", "sigmoid",
    "silu", "smooth_l1_loss", "softmax", "softplus", "stochastic_depth", "swiglu", "tanh", "triplet_margin_loss",
    "unfold",
]
# fmt: on
