"""The `schedule:` block: what multiplies the learning rate at each step."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from fastnn.config.base import Settings
from fastnn.errors import UserError
from fastnn.optim.curves import half_cosine, straight_line


class _Schedule(Settings):
    alternatives = (("warmup_steps", "warmup_fraction"),)

    warmup_steps: int | None = Field(default=None, ge=0)
    """Steps over which the rate first climbs in a straight line from zero."""
    warmup_fraction: float | None = Field(default=None, ge=0, le=1)
    """The warm-up's length as a share of the run."""

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        """At `step` of the `steps` that follow the warm-up."""
        raise NotImplementedError


class _Falling(_Schedule):
    min_lr: float = Field(default=0.0, ge=0)
    """The rate at the end of the run."""

    def floor(self, base_lr: float) -> float:
        if self.min_lr > base_lr:
            problem = f"min_lr ({self.min_lr:g}) is above optimizer.lr ({base_lr:g}): lower schedule.min_lr"
            raise UserError(problem, ("schedule", "min_lr"))
        return self.min_lr / base_lr if base_lr else 0.0


class ConstantSchedule(_Schedule):
    """The rate stays as it is."""

    type: Literal["constant"] = "constant"

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        return 1.0


class CosineSchedule(_Falling):
    """The rate falls along half a cosine wave."""

    type: Literal["cosine"] = "cosine"

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        return half_cosine(1, self.floor(base_lr), step / steps)


class LinearSchedule(_Falling):
    """The rate falls in a straight line."""

    type: Literal["linear"] = "linear"

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        return straight_line(1, self.floor(base_lr), step / steps)


class StableDecaySchedule(_Falling):
    """Warm-up, stable, decay: the rate holds, then falls in a straight line at the end."""

    type: Literal["wsd"] = "wsd"
    decay_fraction: float = Field(default=0.2, gt=0, le=1)
    """The share of the steps after the warm-up over which the rate falls."""

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        return straight_line(self.floor(base_lr), 1, min(1, (steps - step) / (steps * self.decay_fraction)))


class StepSchedule(_Schedule):
    """The rate is cut at even intervals."""

    type: Literal["step"] = "step"
    step_size: int = Field(ge=1)
    """Steps between cuts, counted from the end of the warm-up."""
    gamma: float = Field(default=0.1, gt=0, le=1)
    """What each cut multiplies the rate by."""

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        return self.gamma ** (step // self.step_size)


class OneCycleSchedule(_Schedule):
    """The rate climbs to `optimizer.lr`, then falls to almost nothing. Momentum stays as it is."""

    type: Literal["one_cycle"] = "one_cycle"
    pct_start: float = Field(default=0.3, ge=0, le=1)
    """The share of the cycle spent climbing."""
    anneal_strategy: Literal["cos", "linear"] = "cos"
    """The shape of the climb and of the fall."""
    div_factor: float = Field(default=25.0, gt=0)
    """The peak rate over the first."""
    final_div_factor: float = Field(default=1e4, gt=0)
    """The first rate over the last."""

    def multiplier(self, step: int, steps: int, base_lr: float) -> float:
        curve = half_cosine if self.anneal_strategy == "cos" else straight_line
        first, peak, last = 1 / self.div_factor, self.pct_start * steps - 1, steps - 1
        if min(step, last) <= peak:
            return curve(first, 1, min(step, last) / peak) if peak else 1.0
        return curve(1, first / self.final_div_factor, min(1, (step - peak) / (last - peak)))


ScheduleSettings = Annotated[
    ConstantSchedule | CosineSchedule | LinearSchedule | StableDecaySchedule | StepSchedule | OneCycleSchedule,
    Field(discriminator="type"),
]


def rate_function(schedule: ScheduleSettings, base_lr: float, total_steps: int) -> Callable[[int], float]:
    """The multiplier of the learning rate at each step. Steps count from 0; past the end it holds still."""
    warmup = schedule.warmup_steps or round((schedule.warmup_fraction or 0) * total_steps)
    steps = max(1, total_steps - warmup)
    first = schedule.multiplier(0, steps, base_lr)

    def rate(step: int) -> float:
        if step < warmup:
            return first * (step + 1) / warmup
        return schedule.multiplier(min(step - warmup, steps), steps, base_lr)

    return rate
