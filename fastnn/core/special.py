"""The NumPy forms of the primitives that NumPy lacks. Formulas take them from `core/expression.py`."""

import math

import numpy as np

from fastnn.core.blocks import blockwise


def rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[np.result_type(x)])(x)


@blockwise
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


@blockwise
def normal_pdf(x: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


@blockwise
def normal_cdf(x: np.ndarray) -> np.ndarray:
    if np.result_type(x) == np.float64:
        return 0.5 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
    # Abramowitz and Stegun 7.1.26: within 1e-7, which is float32's own rounding.
    t = 1 / (1 + (0.3275911 / math.sqrt(2)) * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)
