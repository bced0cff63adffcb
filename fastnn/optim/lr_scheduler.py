"""Schedules for plain loops. Each sets the rates from the number of its steps, so two cannot share an optimizer."""

import bisect
from collections.abc import Callable, Mapping, Sequence

from fastnn.optim.curves import half_cosine, straight_line
from fastnn.optim.optimizer import Optimizer


class LRScheduler:
    """`rate(base_lr, step)` is a group's learning rate after `step` calls of `step()`."""

    def __init__(self, optimizer: Optimizer, rate: Callable[[float, int], float]) -> None:
        if any(group.get("initial_lr", group["lr"]) != group["lr"] for group in optimizer.param_groups):
            raise NotImplementedError("a schedule has changed these rates already: join the two in one LambdaLR")
        self.optimizer, self._rate = optimizer, rate
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.load_state_dict({"last_epoch": 0})

    def step(self) -> None:
        self.load_state_dict({"last_epoch": self.last_epoch + 1})

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, int]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.last_epoch: int = state_dict["last_epoch"]
        for group, base_lr in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = self._rate(base_lr, self.last_epoch)


class LambdaLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        super().__init__(optimizer, lambda lr, step: lr * lr_lambda(step))


class StepLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, lambda step: gamma ** (step // step_size))


class MultiStepLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, milestones: Sequence[int], gamma: float = 0.1) -> None:
        super().__init__(optimizer, lambda step: gamma ** bisect.bisect_right(sorted(milestones), step))


class ExponentialLR(LambdaLR):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, lambda step: gamma**step)


class LinearLR(LambdaLR):
    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        super().__init__(optimizer, lambda step: straight_line(start_factor, end_factor, min(1, step / total_iters)))


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        super().__init__(optimizer, lambda lr, step: half_cosine(lr, eta_min, step / T_max))
