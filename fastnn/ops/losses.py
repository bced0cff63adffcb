"""Losses that need an entry of their own, because a composition would lose digits or a gradient."""

import numpy as np

from fastnn.core.arrays import Formula
from fastnn.core.cases import Floats
from fastnn.ops import special
from fastnn.ops.pointwise import define

_CHANCES = Floats((3, 8), between=(0.1, 0.9))

define(  # `boost` is the weight of the positive term
    "binary_cross_entropy_with_logits",
    Formula(
        lambda x, y, boost: (1 - y) * np.logaddexp(x, 0) + boost * y * np.logaddexp(-x, 0),
        "(1 - y + boost * y) * log1p(exp(-fabs(x))) + (x > 0 ? (1 - y) * x : -boost * y * x)",
    ),
    Formula(
        lambda g, x, y, boost: g * ((1 - y) * special.sigmoid(x) - boost * y * special.sigmoid(-x)),
        "g * ((1 - y) * sigmoid(x) - boost * y * sigmoid(-x))",
    ),
    Formula(
        lambda g, x, boost: g * (boost * np.logaddexp(-x, 0) - np.logaddexp(x, 0)),
        "g * ((boost - 1) * log1p(exp(-fabs(x))) - (x > 0 ? x : boost * x))",
    ),
    Formula(
        lambda g, x, y: g * y * np.logaddexp(-x, 0),
        "g * y * (log1p(exp(-fabs(x))) - minimum(x, real(0)))",
    ),
    samples=[[Floats((3, 8), scale=3), _CHANCES, Floats((8,), between=(0.5, 2))]],
)
define(  # as in PyTorch, the logarithms stop at -100
    "binary_cross_entropy",
    Formula(
        lambda x, y: (y - 1) * np.maximum(np.log1p(-x), -100) - y * np.maximum(np.log(x), -100),
        "(y - 1) * maximum(log1p(-x), real(-100)) - y * maximum(log(x), real(-100))",
    ),
    Formula(
        lambda g, x, y: g * (x - y) / np.maximum(x * (1 - x), 1e-12), "g * (x - y) / maximum(x * (1 - x), real(1e-12))"
    ),
    Formula(lambda g, x: g * (np.log1p(-x) - np.log(x)), "g * (log1p(-x) - log(x))"),
    samples=[[_CHANCES, _CHANCES]],
)
define(
    "huber",
    Formula(
        lambda x, delta: np.where(np.abs(x) < delta, x * x / 2, delta * (np.abs(x) - delta / 2)),
        "fabs(x) < delta ? x * x / 2 : delta * (fabs(x) - delta / 2)",
    ),
    Formula(lambda g, x, delta: g * np.clip(x, -delta, delta), "g * minimum(maximum(x, -delta), delta)"),
    samples=[[(4, 8), 0.7]],
)
