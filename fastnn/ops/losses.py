"""Losses that need an entry of their own, because a composition would lose digits or a gradient."""

import numpy as np

from fastnn.core.cases import Floats
from fastnn.core.expression import sigmoid
from fastnn.ops.pointwise import define

_CHANCES = Floats((3, 8), between=(0.1, 0.9))

define(  # `boost` is the weight of the positive term
    "binary_cross_entropy_with_logits",
    lambda x, y, boost: (1 - y) * np.logaddexp(x, 0) + boost * y * np.logaddexp(-x, 0),
    lambda g, x, y, boost: g * ((1 - y) * sigmoid(x) - boost * y * sigmoid(-x)),
    lambda g, x, boost: g * (boost * np.logaddexp(-x, 0) - np.logaddexp(x, 0)),
    lambda g, x, y: g * y * np.logaddexp(-x, 0),
    samples=[[Floats((3, 8), scale=3), _CHANCES, Floats((8,), between=(0.5, 2))]],
)
define(  # as in PyTorch, the logarithms stop at -100
    "binary_cross_entropy",
    lambda x, y: (y - 1) * np.maximum(np.log1p(-x), -100) - y * np.maximum(np.log(x), -100),
    lambda g, x, y: g * (x - y) / np.maximum(x * (1 - x), 1e-12),
    lambda g, x: g * (np.log1p(-x) - np.log(x)),
    samples=[[_CHANCES, _CHANCES]],
)
define(
    "huber",
    lambda x, delta: np.where(np.abs(x) < delta, x * x / 2, delta * (np.abs(x) - delta / 2)),
    lambda g, x, delta: g * np.clip(x, -delta, delta),
    samples=[[(4, 8), 0.7]],
)
