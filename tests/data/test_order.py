import numpy as np
import pytest

from fastnn.data.base import Shard
from fastnn.data.order import Drawn, InTurn, Shuffled, split
from fastnn.errors import UserError


def test_each_epoch_is_a_new_permutation_and_a_function_of_the_seed():
    epochs = Shuffled(10, 2, 0, Shard()).ids(0, 15).reshape(3, 10)
    assert (np.sort(epochs) == np.arange(10)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert not np.array_equal(Shuffled(10, 2, 1, Shard()).ids(0, 5).ravel(), epochs[0])


@pytest.mark.parametrize("kind", [Shuffled, Drawn])
@pytest.mark.parametrize("stop", [3, 5, 255, 256])
def test_a_resumed_run_has_the_order_of_an_unbroken_one(kind, stop):
    np.testing.assert_array_equal(
        kind(10, 2, 7, Shard()).ids(stop, 300), kind(10, 2, 7, Shard()).ids(0, 600)[stop:][:300]
    )


def test_no_batch_is_short_and_no_sample_is_always_left_out():
    batches = Shuffled(17, 16, 0, Shard()).ids(0, 6)
    assert {len(set(batch)) for batch in batches} == {16}
    assert set(batches.ravel()) == set(range(17))


def test_too_few_samples_and_uneven_ranks_are_refused():
    with pytest.raises(UserError, match=r"set train\.batch_size to 5 or less"):
        Shuffled(5, 8, 0, Shard())
    with pytest.raises(UserError, match="evenly among 3 ranks"):
        Shuffled(50, 8, 0, Shard(0, 3))


@pytest.mark.parametrize(("samples", "ranks"), [(5, 1), (8, 1), (13, 3), (2, 4)])
def test_validation_gives_each_sample_once(samples, ranks):
    orders = [InTurn(samples, 4, Shard(rank, ranks)) for rank in range(ranks)]
    ids = np.concatenate([order.ids(0, order.steps).ravel() for order in orders])
    assert ids[ids < samples].tolist() == list(range(samples))


def test_a_split_is_stratified_seeded_and_keeps_every_class_in_training():
    classes = np.repeat([0, 1, 2, 3], [100, 30, 2, 1])
    train, val = split(classes, 0.1, 0)
    assert np.bincount(classes[val], minlength=4).tolist() == [10, 3, 1, 0]
    assert sorted([*train, *val]) == list(range(133))
    assert np.array_equal(val, split(classes, 0.1, 0)[1]) and not np.array_equal(val, split(classes, 0.1, 1)[1])
    with pytest.raises(UserError, match="no sample can be held out"):
        split(np.arange(3), 0.1, 0)
