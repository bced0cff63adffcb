"""The optimizer's two passes over its flat buffers: measure the gradient, then update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fastnn.core.backend import Array, writing
from fastnn.core.blocks import BLOCK

ALIGNMENT = 128  # elements: 256 bytes in a 16-bit copy
SKIPPED = -1  # the group of a parameter that got no gradient


class Control(IntEnum):
    """Places in the optimizer's small array of device-side numbers. `kernels/update.cu` has the same list."""

    RATE = 0  # multiplies every group's learning rate
    LOSS_SCALE = 1
    UPDATES = 2  # that were applied
    GOOD_STEPS = 3  # since the loss scale last changed
    MULTIPLIER = 4  # for the gradients: undoes the loss scale, and clips
    APPLIED = 5  # 1, or 0 if this step's update is skipped
    GRAD_NORM = 6
    LOSS = 7


class Segment(NamedTuple):
    start: int
    end: int
    group: int


class Segments(NamedTuple):
    """Which parameter group each stretch of a flat buffer belongs to."""

    stretches: Sequence[Segment]
    group_of_chunk: Array  # int16, one for every ALIGNMENT elements


@dataclass(frozen=True)
class Rule:
    """One optimizer's arithmetic: `numpy` here, and the struct `name` in `kernels/update_rules.cuh`.

    `numpy(value, gradient, states, settings, lr, updates)` changes `value` and `states` in place, and may
    overwrite `gradient`. `updates` counts this one.
    """

    name: str
    states: tuple[str, ...]
    numpy: Callable[[np.ndarray, np.ndarray, list[np.ndarray], list[float], float, float], None]


@dataclass(frozen=True)
class GradScaling:
    """How a training step guards its update."""

    nominal_weight: float  # the backward pass was seeded with loss scale / this
    clip_norm: float = math.inf
    growth_interval: int = 0  # good steps after which the loss scale doubles; 0 keeps it fixed


@writing("control")
def unscale_and_clip(gradients: np.ndarray, totals: np.ndarray, control: np.ndarray, grad_scaling: GradScaling) -> None:
    """From the gradients and `totals` (summed loss, summed weight), decide whether and how far to move."""
    chunks = np.array_split(gradients, max(1, len(gradients) // BLOCK))
    unscale = grad_scaling.nominal_weight / (totals[1] * control[Control.LOSS_SCALE])
    norm = math.sqrt(sum(float(chunk @ chunk) for chunk in chunks)) * unscale
    loss = totals[0] / totals[1]
    applied = math.isfinite(norm) and math.isfinite(loss)
    control[Control.MULTIPLIER] = unscale * min(1, grad_scaling.clip_norm / (float(norm) + 1e-6))
    control[[Control.APPLIED, Control.GRAD_NORM, Control.LOSS]] = applied, norm, loss
    control[Control.UPDATES] += applied
    if grad_scaling.growth_interval:
        good = control[Control.GOOD_STEPS] + 1 if applied else 0
        control[Control.LOSS_SCALE] *= 0.5 if not applied else 2 if good == grad_scaling.growth_interval else 1
        control[Control.GOOD_STEPS] = good % grad_scaling.growth_interval


@writing("values", "half_values", "states")
def apply_update(
    values: np.ndarray,
    half_values: np.ndarray | None,
    gradients: np.ndarray,
    states: np.ndarray,
    segments: Segments,
    settings: np.ndarray,
    control: np.ndarray,
    rule: Rule,
) -> None:
    """`states` has a row for each of the rule's, and `settings` one for each group: its rate comes first."""
    if not control[Control.APPLIED]:
        return
    for start, end, group in segments.stretches:
        lr, *own = settings[group].tolist()
        for first in range(start, end, BLOCK):
            part = slice(first, min(first + BLOCK, end))
            gradient = gradients[part] * control[Control.MULTIPLIER]
            rate, updates = lr * float(control[Control.RATE]), float(control[Control.UPDATES])
            rule.numpy(values[part], gradient, list(states[:, part]), own, rate, updates)
