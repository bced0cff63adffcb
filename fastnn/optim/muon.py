"""Muon: momentum, orthogonalised matrix by matrix. Whatever is no matrix is left to AdamW."""

import math
from collections import defaultdict

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import MULTIPLY, Destination, Formula, gemm, pointwise
from fastnn.core.backend import Array
from fastnn.core.tensor import Tensor
from fastnn.ops.update import Control, Rule, Segments
from fastnn.optim.adam import States, adam, adam_settings
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.optimizer import Group, Parameters, as_groups, require_within

_NORMALISED = Formula(lambda x, squares, eps: x / np.maximum(np.sqrt(squares), eps))
_MOVED = Formula(
    lambda value, direction, lr, rate, scale, applied: np.where(applied, value - lr * rate * scale * direction, value)
)


def _muon(value: np.ndarray, g: np.ndarray, states: States, settings: list[float], lr: float, updates: float) -> None:
    (mean, direction), (decay, is_matrix, nesterov, rate) = states, settings[6:]
    if not is_matrix:
        adam(value, g, states, settings[:7], lr, updates)
        return
    mean += rate * (g - mean)
    direction[...] = mean + rate * (g - mean) if nesterov else mean
    value *= 1 - lr * decay


def is_matrix(parameter: Tensor) -> bool:
    """A linear layer's weight, or a convolution's with one filter a row; not a table of embeddings."""
    shaped = parameter.ndim > 1 and min(parameter.shape[0], math.prod(parameter.shape[1:])) > 1
    return shaped and getattr(parameter, "role", "weight") == "weight"


def _orthogonalised(x: Array, coefficients: tuple[float, float, float], steps: int) -> Array:
    """Newton-Schulz steps, which push the singular values of each matrix of `x` towards 1."""
    (a, b, c), wide = coefficients, x.shape[1] <= x.shape[2]
    for _ in range(steps):
        gram = gemm(x, x.swapaxes(1, 2)) if wide else gemm(x.swapaxes(1, 2), x)
        factor = gemm(gram, gram, scale=c, out=Destination(pointwise(MULTIPLY, gram, b), add=True))
        result = Destination(pointwise(MULTIPLY, x, a), add=True)
        x = gemm(factor, x, out=result) if wide else gemm(x, factor, out=result)
    return x


def _split(params: Parameters) -> list[Group]:
    groups = []
    for group in as_groups(params):
        for wanted in (True, False):
            members = [each for each in group["params"] if wanted == (is_matrix(each) and group.get("use_muon", True))]
            groups += [{**group, "params": members, "use_muon": wanted}] if members else []
    return groups


class Muon(FusedOptimizer):
    """Each group is split in two: its matrices, and the rest. `"use_muon": False` gives a whole group to AdamW."""

    rule = Rule("Muon", ("exp_avg", "direction_or_exp_avg_sq"), _muon)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(_split(params), {**defaults, "eps": eps, "adamw_betas": adamw_betas, "adamw_eps": adamw_eps})

    def add_param_group(self, param_group: Group) -> None:
        for group in _split([param_group]):
            super().add_param_group(group)

    def settings_of(self, group: Group) -> list[float]:
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn must be original or match_rms_adamw, not {group['adjust_lr_fn']!r}")
        for_adamw = adam_settings(group["adamw_betas"], group["adamw_eps"], group["weight_decay"], decoupled=True)
        rate = 1 - require_within("momentum", group["momentum"], below=1)
        return [*for_adamw, group["use_muon"], group["nesterov"], rate]

    def _apply(self, segments: Segments) -> None:
        super()._apply(segments)
        alike = defaultdict(list)  # matrices of one shape share one batched GEMM
        for index, (parameter, group) in enumerate(zip(self.flat.parameters, self.flat.groups, strict=True)):
            if self.param_groups[group]["use_muon"] and parameter.grad is not None:
                alike[group, parameter.shape].append(index)
        for (group, shape), indices in alike.items():
            self._move(group, shape, indices)
        self.flat.refresh_half_copy()

    def _move(self, number: int, shape: tuple[int, ...], indices: list[int]) -> None:
        flat, group, rows, columns = self.flat, self.param_groups[number], shape[0], math.prod(shape[1:])
        stack = arrays.empty(flat.values, (len(indices), rows, columns))
        for place, index in enumerate(indices):
            arrays.assign(stack[place].reshape(shape), flat.view(flat.states[1], index))
        squares = arrays.reduce(pointwise(MULTIPLY, stack, stack), "sum", (1, 2))
        in_bfloat16 = flat.half_values is not None and flat.half_values.dtype == dtypes.bfloat16
        stack = pointwise(_NORMALISED, stack, squares, group["eps"], dtype=dtypes.bfloat16 if in_bfloat16 else None)
        stack = _orthogonalised(stack, group["ns_coefficients"], group["ns_steps"])
        like_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        scale = 0.2 * math.sqrt(max(rows, columns)) if like_adamw else math.sqrt(max(1, rows / columns))
        controls = self._settings[number, 0, ...], self.slot(Control.RATE), scale, self.slot(Control.APPLIED)
        for place, index in enumerate(indices):
            value = flat.view(flat.values, index)
            pointwise(_MOVED, value, stack[place].reshape(shape), *controls, out=value)
