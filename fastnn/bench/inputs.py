"""Large random inputs, drawn on the device: the host would take longer over them than the timing does."""

import math

import numpy as np

from fastnn.core import arrays, random
from fastnn.core.arrays import Formula
from fastnn.core.backend import Array, Backend, inverse
from fastnn.core.cases import Floats, Integers
from fastnn.core.dtypes import DType

_SPREAD = Formula(lambda noise, low, span: low + noise * span)
_UNIT_VARIANCE = (-math.sqrt(3), math.sqrt(3))


def random_array(backend: Backend, wanted: Floats | Integers, dtype: DType) -> Array:
    """Floats are uniform, with the variance that `wanted` asks for. A GPU runs faster on zeros, so none is left."""
    if isinstance(wanted, Integers):
        return backend.upload(wanted.draw(np.random.default_rng(0)))
    order = wanted.order or tuple(range(len(wanted.shape)))
    array = backend.empty([wanted.shape[axis] for axis in order], dtype)
    low, high = (wanted.scale * end for end in wanted.between or _UNIT_VARIANCE)
    noise = random.noise(backend, random.next_site(), array.shape, shared=True)
    return arrays.pointwise(_SPREAD, noise, float(low), float(high - low), out=array).transpose(inverse(order))
