"""Pointwise ops that the primitives of a `Formula` cannot express, so each brings its own C."""

import numpy as np

from fastnn.core.arrays import Formula
from fastnn.core.cases import Integers
from fastnn.ops.pointwise import define

_PAIR = [[Integers((3, 8), 1000), Integers((8,), 1000)]]

define(
    "bitwise_and",
    Formula(lambda x, y: np.bitwise_and(x, y), "i64(x) & i64(y)"),
    None,
    None,
    samples=_PAIR,
    result="same",
)
define(
    "bitwise_or", Formula(lambda x, y: np.bitwise_or(x, y), "i64(x) | i64(y)"), None, None, samples=_PAIR, result="same"
)
define(
    "bitwise_xor",
    Formula(lambda x, y: np.bitwise_xor(x, y), "i64(x) ^ i64(y)"),
    None,
    None,
    samples=_PAIR,
    result="same",
)
define(
    "atan2",
    Formula(lambda y, x: np.arctan2(y, x), "atan2(y, x)"),
    Formula(lambda g, y, x: g * x / (x * x + y * y)),
    Formula(lambda g, y, x: -g * y / (x * x + y * y)),
    samples=[[(3, 8), (3, 8)], [(3, 8), 1.0]],
)
