"""Adam; AdamW, which decays the weights apart from the gradient; and RAdam, which needs no warm-up."""

import math

import numpy as np

from fastnn.ops.update import Rule
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import Group, Parameters, require_within

States = list[np.ndarray]


def _follow_moments(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float) -> np.ndarray:
    """Update both averages and decay the weights. Returns the root of the second average, in `g`'s memory."""
    (mean, square), (rate1, rate2, _, _, _, l2, decay) = states, settings
    if l2:
        g += l2 * value
    mean += rate1 * (g - mean)
    square += rate2 * (np.square(g, out=g) - square)
    if decay:
        value *= 1 - lr * decay
    return np.sqrt(square, out=g)


def adam(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, updates: float) -> None:
    log_beta1, log_beta2, eps = settings[2:5]
    correction1, correction2 = -math.expm1(updates * log_beta1), math.sqrt(-math.expm1(updates * log_beta2))
    step = _follow_moments(value, g, states, settings, lr)
    step += eps * correction2
    np.divide(states[0], step, out=step)
    step *= lr * correction2 / correction1
    value -= step


def _radam(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, updates: float) -> None:
    log_beta1, log_beta2, eps = settings[2:5]
    root = _follow_moments(value, g, states, settings, lr)
    step, correction2 = lr / -math.expm1(updates * log_beta1), -math.expm1(updates * log_beta2)
    longest = -2 / math.expm1(log_beta2) - 1
    length = longest - 2 * updates * (1 - correction2) / correction2
    if length > 5:  # the second average has seen enough gradients to be trusted
        trust = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        value -= step * math.sqrt(correction2 * trust) * states[0] / (root + eps)
    else:
        value -= step * states[0]


def adam_settings(betas: tuple[float, float], eps: float, weight_decay: float, decoupled: bool) -> list[float]:
    # 1 - beta and log(beta) keep their digits in float32, where beta itself does not.
    first, second = (require_within("each of betas", beta, below=1) for beta in betas)
    logs = [math.log(beta) if beta else -math.inf for beta in (first, second)]
    decay = require_within("weight_decay", weight_decay)
    return [1 - first, 1 - second, *logs, require_within("eps", eps), *((0, decay) if decoupled else (decay, 0))]


class Adam(FusedOptimizer):
    rule = Rule("Adam", ("exp_avg", "exp_avg_sq"), adam)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        **others: object,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "decoupled_weight_decay": decoupled_weight_decay}, **others)

    def settings_of(self, group: Group) -> list[float]:
        return adam_settings(group["betas"], group["eps"], group["weight_decay"], group["decoupled_weight_decay"])


class AdamW(Adam):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **others: object,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decoupled_weight_decay=True, **others)


class RAdam(Adam):
    rule = Rule("RAdam", ("exp_avg", "exp_avg_sq"), _radam)
