"""Several conversations in a row of fixed length."""

import bisect
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn.data.base import IGNORED
from fastnn.data.resident import Samples

Rows = list[list[int]]  # for each row, the numbers of its conversations


class Tokenized(NamedTuple):
    place: str  # in the user's files
    ids: np.ndarray
    trained: np.ndarray  # for each token, whether the loss covers its prediction


def packed(lengths: Sequence[int], context: int) -> Rows:
    """Best fit, longest first: each goes into the fullest row that still has room for it."""
    rows: Rows = []
    with_room: dict[int, list[list[int]]] = collections.defaultdict(list)
    rooms: list[int] = []  # the keys of `with_room` that have rows, in order
    shuffled = np.random.default_rng(0).permutation(len(lengths)).tolist()  # neighbours in a file tend to be alike
    for number in sorted(shuffled, key=lambda number: -lengths[number]):
        if (place := bisect.bisect_left(rooms, lengths[number])) < len(rooms):
            row = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del rooms[place]
        else:
            rows.append(row := [])
            room = context
        row.append(number)
        if not with_room[left := room - lengths[number]]:
            bisect.insort(rooms, left)
        with_room[left].append(row)
    return rows


def spread(rows: Rows, batch_size: int) -> Rows:
    """Halve the most crowded rows until they make whole batches, so that an epoch leaves no conversation out."""
    rows = rows.copy()
    while len(rows) % batch_size and len(crowded := max(rows, key=len)) > 1:
        rows[rows.index(crowded)] = crowded[::2]
        rows.append(crowded[1::2])
    return rows


def as_samples(conversations: Sequence[Tokenized], rows: Rows, context: int, keep_apart: bool) -> Samples:
    """The padding at a row's end is one more document."""
    inputs, targets = np.zeros((len(rows), context), np.int32), np.full((len(rows), context), IGNORED, np.int32)
    starts = np.zeros((len(rows), context + 1), bool)
    for row, numbers in enumerate(rows):
        end = 0
        for _, ids, trained in map(conversations.__getitem__, numbers):
            start, end = end, end + len(ids)
            inputs[row, start:end] = ids
            targets[row, start : end - 1] = np.where(trained[1:], inputs[row, start + 1 : end], IGNORED)
            starts[row, end] = True
    if not keep_apart:
        return Samples(inputs, targets)
    places = np.arange(context, dtype=np.int32)
    positions = places - np.maximum.accumulate(places * starts[:, :-1], axis=1)
    return Samples(inputs, targets, {"positions": positions, "documents": starts[:, :-1].cumsum(1, np.int32)})
