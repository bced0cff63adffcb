"""Noise must pass for independent uniform numbers, along every axis that its key has."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastnn.core import arrays, random
from fastnn.core.backend import get_backend
from fastnn.core.random import Noise

COUNT = 1 << 18
SIGMAS = 5  # the keys are fixed, so a statistic beyond this is a flaw and not bad luck


def draw(seed=0, step=0, site=0, first=0, count=COUNT):
    return Noise(np.array([seed, step]), site, first, (count,)).to_numpy()


def assert_even(*coordinates, bins):
    """Pearson's test, both ways: counts that are too even are a flaw too."""
    cells = np.ravel_multi_index([(each * bins).astype(int) for each in coordinates], (bins,) * len(coordinates))
    counts = np.bincount(cells, minlength=bins ** len(coordinates))
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert abs(statistic - freedom) < SIGMAS * math.sqrt(2 * freedom)


@pytest.mark.parametrize("seed", [0, 1, 2**63 - 1])
def test_high_bits_and_low_bits_are_uniform(seed):
    values = draw(seed)
    assert values.dtype == np.float32 and values.min() >= 0 and values.max() < 1
    assert_even(values, bins=4096)
    assert_even(values * 4096 % 1, bins=4096)


@pytest.mark.parametrize("lag", [1, 2, 3, 64, 384, 768, 1024, 65536, 2**20, 2**24, 2**31])
def test_neighbours_along_any_axis_of_a_tensor_are_independent(lag):
    assert_even(draw(), draw(first=lag), bins=64)


def test_the_numbers_do_not_come_round_again_after_32_bits_of_positions():
    assert (draw() == draw(first=2**32)).mean() < 1e-4


def test_three_in_a_row_are_independent():
    assert_even(*draw(count=3 * COUNT).reshape(-1, 3).T, bins=16)


@pytest.mark.parametrize("other", [{"seed": 1}, {"step": 1}, {"site": 1}, {"site": 2**32}, {"step": 2**32}])
def test_neighbouring_keys_are_independent(other):
    assert_even(draw(), draw(**other), bins=64)


def test_seed_step_and_site_cannot_stand_for_one_another():
    keys = list(np.ndindex(6, 6, 6))
    assert len({draw(*key, count=4).tobytes() for key in keys}) == len(keys)


def test_one_element_is_uniform_and_independent_over_the_steps():
    values = np.array([draw(step=step, count=1)[0] for step in range(4000)])
    assert_even(values, bins=100)
    assert_even(values[::2], values[1::2], bins=10)


def test_the_rows_of_a_mask_vary_as_a_binomial_does():
    kept = (draw(count=4096 * 384).reshape(4096, 384) >= 0.2).sum(1)
    assert abs(kept.var() / (384 * 0.2 * 0.8) - 1) < SIGMAS * math.sqrt(2 / 4096)


@pytest.mark.parametrize("first", [0, 2**32 - 50_000])
def test_a_number_depends_on_its_position_and_not_on_the_micro_batch_that_it_is_in(first):
    whole = draw(first=first, count=100_000)
    micro_batches = [draw(first=first + start, count=10_000) for start in range(0, 100_000, 10_000)]
    np.testing.assert_array_equal(np.concatenate(micro_batches), whole)


def test_the_numbers_never_change(device):
    """Runs that were saved earlier resume with them."""
    backend = get_backend(device)
    noise = Noise(backend.upload(np.array([7, 1000])), 3, 2**32 - 2, (4,))
    values = arrays.pointwise(arrays.IDENTITY, noise, out=backend.empty((4,), np.dtype(np.float32)))
    assert (backend.download(values) * 2**24).tolist() == [1833310, 3374364, 463134, 508990]


def test_drawing_again_in_one_thread_does_not_rewind_another():
    first = random.next_site()
    with random.from_site(first), ThreadPoolExecutor(1) as pool:
        assert (pool.submit(random.next_site).result(), random.next_site()) == (first + 1, first)
    assert random.next_site() == first + 2
