"""The algebra of indices, against NumPy's own views."""

import math
import random

import numpy as np
import pytest

from fastnn.compiler import index as indices


def random_view(choices, size):
    """Of `size` elements: a reshape, a permutation, then a slice of each axis."""
    shape = []
    while size > 1:
        shape.append(choices.choice([each for each in range(2, size + 1) if size % each == 0]))
        size //= shape[-1]
    view = np.arange(math.prod(shape)).reshape(shape).transpose(choices.sample(range(len(shape)), len(shape)))
    cuts = [slice(None)] * 4 + [slice(1, None), slice(None, None, 2), slice(None, None, -1)]
    return view[(*(choices.choice(cuts) for _ in shape), ...)]


def index_of(view):
    return indices.strided(view.shape, tuple(stride // 8 for stride in view.strides), int(view.flat[0]))


@pytest.mark.parametrize("seed", range(10))
def test_composed_views_read_the_same_elements(seed):
    choices = random.Random(seed)
    for _ in range(100):
        view = random_view(choices, choices.choice([48, 120, 360, 512]))
        index, expected = index_of(view), view.ravel()
        for _ in range(3):
            view = random_view(choices, expected.size)
            index, expected = indices.compose(index, index_of(view)), expected[view.ravel()]
            for form in (index, indices.canonical(index)):
                assert form.at(np.arange(expected.size)).tolist() == expected.tolist()
                assert form.bounds[0] <= expected.min() and expected.max() <= form.bounds[1]


def test_a_permutation_and_its_inverse_cancel():
    there, back = indices.strided((4, 6, 10), (10, 40, 1)), indices.strided((6, 4, 10), (10, 60, 1))
    assert indices.compose(there, back) == indices.identity(240)
