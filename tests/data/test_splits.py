import numpy as np
import pytest

from fastnn.config import validate
from fastnn.data.settings import SplitSettings
from fastnn.data.splits import split
from fastnn.errors import UserError

CLASSES = np.repeat([0, 1, 2], [70, 25, 5])


def held(strata=CLASSES, groups=None, seed=0, **settings):
    train, val = split(validate(SplitSettings, settings, ("data",)), seed, strata, groups)
    assert sorted([*train, *val]) == list(range(len(strata)))
    return val


def test_folds_hold_out_each_sample_once_with_each_class_in_its_share():
    folds = [held(folds=5, fold=fold) for fold in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(100))
    assert [np.bincount(CLASSES[fold]).tolist() for fold in folds] == [[14, 5, 1]] * 5
    assert held(folds=5, seed=1).tolist() != folds[0].tolist() == held(folds=5, seed=1, split_seed=0).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_a_group_is_never_on_both_sides_and_a_rare_class_is(seed):
    groups = 3 * np.random.default_rng(seed).integers(30, size=100)
    folds = [held(groups=groups, seed=seed, folds=2, fold=fold) for fold in range(2)]
    assert sorted(np.concatenate(folds)) == list(range(100))
    for val in (*folds, held(groups=groups, seed=seed, val_fraction=0.2)):
        assert not set(groups[val]) & set(np.delete(groups, val))
        assert set(CLASSES[val]) == set(np.delete(CLASSES, val)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fold": 1}, "set folds"),
        ({"folds": 3, "fold": 3}, "numbered 0 to 2"),
        ({"folds": 3, "val_fraction": 0.3}, "keep only one"),
        ({"folds": 4, "groups": CLASSES}, "3 groups cannot fill 4 folds"),
        ({"groups": np.ones(100, int)}, "in one group"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        held(**arguments)
