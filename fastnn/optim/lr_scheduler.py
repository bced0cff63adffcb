"""Schedules for plain loops, with the names, defaults and rates of `torch.optim.lr_scheduler`."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat, TypeVar

from fastnn.optim.curves import half_cosine, straight_line
from fastnn.optim.optimizer import Optimizer, StateDict

T = TypeVar("T")


def _for_each_group(optimizer: Optimizer, value: T | Sequence[T]) -> list[T]:
    values = list(value) if isinstance(value, Sequence) else [value] * len(optimizer.param_groups)
    if len(values) != len(optimizer.param_groups):
        raise ValueError(f"the optimizer has {len(optimizer.param_groups)} groups, and got {len(values)} values")
    return values


class _Schedule:
    optimizer: Optimizer

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def state_dict(self) -> StateDict:
        """The rates, and the attributes that are numbers or lists of them."""
        listed = {name: value if isinstance(value, list) else [value] for name, value in vars(self).items()}
        plain = {name for name, values in listed.items() if all(isinstance(each, int | float) for each in values)}
        return {name: vars(self)[name] for name in sorted(plain)} | {"rates": self.get_last_lr()}

    def load_state_dict(self, state_dict: StateDict) -> None:
        vars(self).update({name: value for name, value in state_dict.items() if name != "rates"})
        self._set_rates(state_dict["rates"])


class LRScheduler(_Schedule):
    """`rate(base_lr, step)` is a group's learning rate after `step` calls of `step()`.

    A subclass in PyTorch's style has `get_lr` instead, and may pass its `last_epoch` in the place of `rate`.
    """

    def __init__(
        self, optimizer: Optimizer, rate: Callable[[float, int], float] | int = -1, last_epoch: int = -1
    ) -> None:
        self.optimizer = optimizer
        if callable(rate):
            self._rate = rate
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch if callable(rate) else max(rate, last_epoch)
        self.step(None if self.last_epoch < 0 else self.last_epoch + 1)

    def get_lr(self) -> list[float]:
        return [self._rate(base_lr, self.last_epoch) for base_lr in self.base_lrs]

    def _next_rates(self) -> list[float]:
        return self.get_lr()

    def step(self, epoch: Any = None) -> None:
        """With `epoch`, jump there."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self._next_rates() if epoch is None else self.get_lr())

    def load_state_dict(self, state_dict: StateDict) -> None:
        if "rates" in state_dict:
            super().load_state_dict(state_dict)
        else:  # saved by version 0.1.0
            self.step(state_dict["last_epoch"])


_LRScheduler = LRScheduler


class LambdaLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _for_each_group(optimizer, lr_lambda)
        super().__init__(optimizer, last_epoch=last_epoch)

    def get_lr(self) -> list[float]:
        return [lr * factor(self.last_epoch) for lr, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class _Chainable(LambdaLR):
    """It scales the rate that it finds, so it keeps a change that another schedule, or the user, has made."""

    floor = 0.0

    def _at(self, step: int) -> list[float]:
        return [self.floor + (lr - self.floor) * self.lr_lambdas[0](step) for lr in self.base_lrs]

    def get_lr(self) -> list[float]:
        return self._at(self.last_epoch)

    def _next_rates(self) -> list[float]:
        left = self._at(self.last_epoch - 1) if self.last_epoch else self.base_lrs
        return [
            rate
            if before in (found, self.floor)
            else self.floor + (rate - self.floor) * (found - self.floor) / (before - self.floor)
            for rate, found, before in zip(self.get_lr(), self.get_last_lr(), left, strict=True)
        ]


class StepLR(_Chainable):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        super().__init__(optimizer, lambda step: gamma ** (step // step_size), last_epoch)


class MultiStepLR(_Chainable):
    def __init__(
        self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, lambda step: gamma ** bisect.bisect_right(sorted(milestones), step), last_epoch)


class ExponentialLR(_Chainable):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, lambda step: gamma**step, last_epoch)


class ConstantLR(_Chainable):
    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        super().__init__(optimizer, lambda step: factor if step < total_iters else 1, last_epoch)


class LinearLR(_Chainable):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        super().__init__(
            optimizer, lambda step: straight_line(start_factor, end_factor, min(1, step / total_iters)), last_epoch
        )


class PolynomialLR(_Chainable):
    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        super().__init__(optimizer, lambda step: (1 - min(1, step / total_iters)) ** power, last_epoch)


class CosineAnnealingLR(_Chainable):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.floor = eta_min
        super().__init__(optimizer, lambda step: half_cosine(1, 0, step / T_max), last_epoch)


class CosineAnnealingWarmRestarts(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if T_0 < 1 or T_mult < 1:
            raise ValueError(f"T_0 and T_mult must be 1 or more, not {T_0} and {T_mult}")

        def rate(lr: float, step: int) -> float:
            period = T_0
            while T_mult > 1 and step >= period:
                step, period = step - period, period * T_mult
            return half_cosine(lr, eta_min, step % period / period)

        super().__init__(optimizer, rate, last_epoch)


class OneCycleLR(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        *,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1 or anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                "OneCycleLR needs total_steps, or epochs and steps_per_epoch; and a strategy of cos or linear"
            )
        self._peak, self._curve = (
            pct_start * self.total_steps - 1,
            half_cosine if anneal_strategy == "cos" else straight_line,
        )
        self._momenta = (max_momentum, base_momentum, max_momentum) if cycle_momentum else None
        for group, peak in zip(optimizer.param_groups, _for_each_group(optimizer, max_lr), strict=True):
            group["initial_lr"] = peak / div_factor
        super().__init__(
            optimizer, lambda lr, step: self._along(lr, lr * div_factor, lr / final_div_factor), last_epoch
        )

    def _along(self, start: float, peak: float, end: float) -> float:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"OneCycleLR was made for {self.total_steps} steps, and this is step {self.last_epoch}")
        if self.last_epoch < self._peak:
            return self._curve(start, peak, self.last_epoch / self._peak)
        return self._curve(peak, end, (self.last_epoch - self._peak) / max(self.total_steps - 1 - self._peak, 1e-9))

    def _set_rates(self, rates: Sequence[float]) -> None:
        super()._set_rates(rates)
        if self._momenta:
            momentum = self._along(*self._momenta)
            for group in self.optimizer.param_groups:
                group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})


class ChainedScheduler(_Schedule):
    """Steps all of `schedulers`."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self.optimizer, self.schedulers = optimizer or schedulers[0].optimizer, tuple(schedulers)

    def step(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()

    def state_dict(self) -> StateDict:
        return {**super().state_dict(), "parts": [each.state_dict() for each in self.schedulers]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        for scheduler, state in zip(self.schedulers, state_dict["parts"], strict=True):
            scheduler.load_state_dict(state)
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "parts"})


class SequentialLR(ChainedScheduler):
    """At each milestone, the next of `schedulers` starts from its beginning."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"{len(schedulers)} schedulers need one milestone fewer, not {len(milestones)}")
        super().__init__(schedulers, optimizer)
        self.milestones, self.last_epoch = list(milestones), -1
        self.step()

    def step(self) -> None:
        self.last_epoch += 1
        current = self.schedulers[bisect.bisect_right(self.milestones, self.last_epoch)]
        current.step(0 if self.last_epoch in (0, *self.milestones) else None)


class ReduceLROnPlateau(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or factor >= 1:
            raise ValueError(
                "ReduceLROnPlateau needs a mode of min or max, a threshold_mode of rel or abs, and factor below 1"
            )
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode, self.cooldown, self.eps = threshold, threshold_mode, cooldown, eps
        self.min_lrs, self.best = _for_each_group(optimizer, min_lr), math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = self.last_epoch = 0

    def _is_better(self, value: float) -> bool:
        margin = self.threshold * (self.best if self.threshold_mode == "rel" and math.isfinite(self.best) else 1)
        return value < self.best - margin if self.mode == "min" else value > self.best + margin

    def step(self, metrics: SupportsFloat) -> None:
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._is_better(value := float(metrics)):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            pairs = [(lr, max(lr * self.factor, low)) for lr, low in zip(self.get_last_lr(), self.min_lrs, strict=True)]
            self._set_rates([lowered if lr - lowered > self.eps else lr for lr, lowered in pairs])
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
