"""Which samples are held out for validation: a share of them or one of k folds, alone or in groups."""

import numpy as np

from fastnn.data import order
from fastnn.data.settings import SplitSettings
from fastnn.errors import UserError

_FOLDS = 3  # a stream of the seed, after those of `order`


def split(
    settings: SplitSettings, seed: int, strata: np.ndarray, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation sample numbers, in rising order.

    `strata` is each sample's class, or all zeros; every stratum gives its share. Samples with the same number in
    `groups` stay together.
    """
    if settings.val_fraction == 1:
        return np.arange(0), np.arange(len(strata))
    seed = seed if settings.split_seed is None else settings.split_seed
    if groups is None:
        is_held = _held(settings, seed, strata, "samples")
    else:
        groups = np.unique(groups, return_inverse=True)[1]
        if not groups.any():
            raise UserError("all samples are in one group, so none can be held out for validation", ("data", "group"))
        is_held = _held(settings, seed, _strata_of_groups(strata, groups), "groups")[groups]
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def refuse_folds(settings: SplitSettings, validation_set: object) -> None:
    """For data that brings its own validation set."""
    if settings.folds is not None and settings.val_fraction != 1:
        raise UserError(f"{validation_set} is the validation set, so there are no folds: remove one", ("data", "folds"))


def _held(settings: SplitSettings, seed: int, strata: np.ndarray, units: str) -> np.ndarray:
    is_held = np.zeros(len(strata), bool)
    if settings.folds is None:
        is_held[order.split(strata, settings.val_fraction, seed)[1]] = True
        return is_held
    if settings.folds > len(strata):
        raise UserError(f"{len(strata):,} {units} cannot fill {settings.folds} folds", ("data", "folds"))
    shuffled = np.random.default_rng([_FOLDS, 0, seed % 2**63]).permutation(len(strata))
    dealt = shuffled[np.argsort(strata[shuffled], kind="stable")]  # one stratum after another, like a pack of cards
    is_held[dealt[settings.fold or 0 :: settings.folds]] = True
    return is_held


def _strata_of_groups(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A group counts for the rarest class in it, so that a rare class reaches both sides."""
    _, classes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    rarity = np.argsort(np.argsort(counts, kind="stable"))
    rarest = np.full(groups.max() + 1, len(counts))
    np.minimum.at(rarest, groups, rarity[classes])
    return rarest if len(np.unique(rarest)) < len(rarest) else np.zeros_like(rarest)
