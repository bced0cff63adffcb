"""Functions that NumPy lacks. `kernels/special.cuh` has the same ones under the same names."""

import math

import numpy as np

from fastnn.core.blocks import blockwise

_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


@blockwise
def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


@blockwise
def silu_slope(x: np.ndarray) -> np.ndarray:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


@blockwise
def normal_cdf(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:
        return 0.5 * np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2))
    # Abramowitz and Stegun 7.1.26: within 1e-7, which is float32's own rounding.
    t = 1 / (1 + (0.3275911 / math.sqrt(2)) * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * np.exp(-0.5 * x * x)
    return np.where(x < 0, tail, 1 - tail)


@blockwise
def gelu_slope(x: np.ndarray) -> np.ndarray:
    return normal_cdf(x) + x * np.exp(-0.5 * x * x) * (0.5 * _ROOT_2_OVER_PI)


def _gelu_gate(x: np.ndarray, square: np.ndarray) -> np.ndarray:
    """(1 + tanh(u)) / 2, as the sigmoid of 2u: without AVX-512, NumPy's exp is twice as fast as its tanh."""
    gate = np.asarray(square * (-2 * _ROOT_2_OVER_PI * _CUBIC))
    gate -= 2 * _ROOT_2_OVER_PI
    gate *= x
    np.exp(gate, out=gate)
    gate += 1
    return np.divide(1, gate, out=gate)


@blockwise
def gelu_tanh(x: np.ndarray) -> np.ndarray:
    result = _gelu_gate(x, x * x)
    result *= x
    return result


@blockwise
def gelu_tanh_slope(x: np.ndarray) -> np.ndarray:
    slope = x * x
    gate = _gelu_gate(x, slope)
    slope *= 6 * _ROOT_2_OVER_PI * _CUBIC
    slope += 2 * _ROOT_2_OVER_PI
    slope *= gate
    slope *= 1 - gate
    slope *= x
    slope += gate
    return slope
