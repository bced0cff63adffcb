"""RMSprop, Adagrad, Adadelta and Lion."""

import numpy as np

from fastnn.ops.update import Rule
from fastnn.optim.adam import States
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import Group, Parameters, require_within


def _checked(group: Group, *keys: str) -> list[float]:
    return [require_within(key, group[key]) for key in keys]


def _rmsprop(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, _: float) -> None:
    (square, velocity, mean), (rate, eps, weight_decay, momentum, centered) = states, settings
    g += weight_decay * value
    square += rate * (g * g - square)
    if centered:
        mean += rate * (g - mean)
    velocity *= momentum
    velocity += g / (np.sqrt(np.maximum(square - mean * mean, 0)) + eps)
    value -= lr * velocity


class RMSprop(FusedOptimizer):
    rule = Rule("RMSprop", ("square_avg", "momentum_buffer", "grad_avg"), _rmsprop)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        **others: object,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "momentum": momentum, "centered": centered}, **others)

    def settings_of(self, group: Group) -> list[float]:
        rate = 1 - require_within("alpha", group["alpha"], below=1)
        return [rate, *_checked(group, "eps", "weight_decay", "momentum", "centered")]


def _adagrad(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, count: float) -> None:
    (total,), (lr_decay, weight_decay, initial, eps) = states, settings
    g += weight_decay * value
    total += g * g
    value -= lr / (1 + (count - 1) * lr_decay) * g / (np.sqrt(total + initial) + eps)


class Adagrad(FusedOptimizer):
    rule = Rule("Adagrad", ("sum",), _adagrad)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        **others: object,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, {**defaults, "initial_accumulator_value": initial_accumulator_value}, **others)

    def settings_of(self, group: Group) -> list[float]:
        return _checked(group, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")


def _adadelta(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, _: float) -> None:
    (square, moved), (rate, eps, weight_decay) = states, settings
    g += weight_decay * value
    square += rate * (g * g - square)
    delta = g * np.sqrt((moved + eps) / (square + eps))
    moved += rate * (delta * delta - moved)
    value -= lr * delta


class Adadelta(FusedOptimizer):
    rule = Rule("Adadelta", ("square_avg", "acc_delta"), _adadelta)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        **others: object,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}, **others)

    def settings_of(self, group: Group) -> list[float]:
        return [1 - require_within("rho", group["rho"], below=1), *_checked(group, "eps", "weight_decay")]


def _lion(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, _: float) -> None:
    (mean,), (rate1, rate2, weight_decay) = states, settings
    g -= mean
    value *= 1 - lr * weight_decay
    value -= lr * np.sign(mean + rate1 * g)
    mean += rate2 * g


class Lion(FusedOptimizer):
    """Every weight moves by the learning rate, in the direction of a blend of its gradient and their average."""

    rule = Rule("Lion", ("exp_avg",), _lion)

    def __init__(
        self, params: Parameters, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def settings_of(self, group: Group) -> list[float]:
        first, second = (require_within("each of betas", beta, below=1) for beta in group["betas"])
        return [1 - first, 1 - second, *_checked(group, "weight_decay")]
