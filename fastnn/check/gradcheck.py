"""Gradients against float64 central differences: the comparison, and its use on every registered op."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import fastnn.ops  # noqa: F401 - it fills OPS
from fastnn import shipped
from fastnn.core import dtypes
from fastnn.core.backend import Backend, memory_order
from fastnn.core.cases import Case, Floats
from fastnn.core.modes import no_grad
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import UserError

TOLERANCE = 1e-5  # as a share of the gradient's largest element
# A difference taken across a kink (ReLU, max-pool) is wrong, so a probe that fails is taken again with a shorter
# step. That loosens nothing: a wrong gradient disagrees at every step.
_STEPS = (1e-5, 1e-6, 1e-7, 1e-8)
_ROUNDINGS = 16  # how many times float64's own rounding the outputs may be off by
_OP_ELEMENTS = 6


@dataclass(frozen=True)
class Verdict:
    """On one op, or on one parameter of a model. With no probes, there was no gradient to check."""

    op: str
    max_error: float = 0.0
    probes: int = 0
    worst: str = ""  # where `max_error` was found

    @property
    def passed(self) -> bool:
        return self.max_error <= TOLERANCE


@dataclass
class Differences:
    """Slopes of the scalar `sum(weights × outputs())`, by moving one input."""

    outputs: Callable[[], Sequence[Tensor]]
    weights: Sequence[np.ndarray]
    generator: np.random.Generator

    def verdict(self, name: str, tensor: Tensor, elements: int) -> Verdict:
        """Compare `tensor.grad` at up to `elements` elements, and along a direction that moves all at once."""
        values = tensor.numpy()
        gradient = np.zeros_like(values) if tensor.grad is None else tensor.grad.numpy()
        probes = dict(self._probes(gradient, elements))
        claimed = {place: float(np.sum(gradient * direction)) for place, direction in probes.items()}
        best: dict[str, tuple[float, float]] = {}
        for step in _STEPS:
            # All are queued before any is read, so a GPU is waited for once.
            queued = {place: self._slope(tensor, values, direction, step) for place, direction in probes.items()}
            for place, read in queued.items():
                slope, size = read()
                unresolved = _ROUNDINGS * np.finfo(np.float64).eps * size / _STEPS[0]
                scale = max(float(np.abs(gradient).max()), abs(slope), unresolved / TOLERANCE, 1e-300)
                error = float(abs(slope - claimed[place]) / scale)
                attempt = (error if math.isfinite(error) else math.inf, slope)
                best[place] = min(attempt, best.get(place, attempt))
            probes = {place: direction for place, direction in probes.items() if best[place][0] > TOLERANCE}
        place = max(best, key=lambda place: best[place][0])
        worst = f"{place}: backward gives {claimed[place]:.8g}, and differences give {best[place][1]:.8g}"
        return Verdict(name, best[place][0], len(best), worst)

    def _probes(self, gradient: np.ndarray, elements: int) -> Iterator[tuple[str, np.ndarray]]:
        drawn = self.generator.choice(gradient.size, min(elements, gradient.size), replace=False).tolist()
        for flat in list(dict.fromkeys([int(np.abs(gradient).argmax()), gradient.size - 1, *drawn]))[:elements]:
            direction = np.zeros(gradient.shape, np.int8)
            direction.flat[flat] = 1
            yield f"element {list(map(int, np.unravel_index(flat, gradient.shape)))}", direction
        yield "a random direction", self.generator.normal(size=gradient.shape) / math.sqrt(gradient.size)

    def _slope(
        self, tensor: Tensor, values: np.ndarray, direction: np.ndarray, step: float
    ) -> Callable[[], tuple[float, float]]:
        """The function returned waits for the slope, and the size of the terms that it is a difference of."""
        original, sides = tensor.array, []
        try:
            for signed in (step, -step):
                moved = np.add(values, signed * direction, out=np.empty_like(values))  # in the same layout
                tensor.array = tensor.backend.upload(moved)
                with no_grad():
                    sides.append([output.backend.download_later(output.array) for output in self.outputs()])
        finally:
            tensor.array = original

        def read() -> tuple[float, float]:
            slope = size = 0.0
            for weight, read_above, read_below in zip(self.weights, *sides, strict=True):
                above, below = read_above(), read_below()
                changed = above != below  # the rest adds nothing, and may be infinite
                slope += float(np.sum(weight[changed] * (above[changed] - below[changed]))) / (2 * step)
                size += float(np.linalg.norm(np.nan_to_num(weight * above, posinf=0, neginf=0)))
            return slope, size

        return read


def choose_ops(names: Sequence[str]) -> list[str]:
    from fastnn.config import likely

    for name in names:
        if name not in OPS:
            guess = likely(name, list(OPS))
            mend = f"did you mean {guess}?" if guess else f"choose from {', '.join(sorted(OPS))}"
            if name in shipped.files("configs") or name.endswith((".yaml", ".yml")):
                mend = f"to check a config's model, write --config {name}"
            raise UserError(f"there is no op {name!r}: {mend}")
    return list(dict.fromkeys(names)) or sorted(OPS)


def check_op(name: str, backend: Backend) -> Verdict:
    """Every case of one op. An op that raises has failed."""
    verdicts = []
    for case in OPS[name].cases():
        try:
            verdicts += [(case, verdict) for verdict in _check_case(case, backend)]
        except Exception as error:
            return Verdict(name, math.inf, 0, f"{case}: {type(error).__name__}: {error}")
    if not verdicts:
        return Verdict(name)
    case, worst = max(verdicts, key=lambda pair: pair[1].max_error)
    probes = sum(verdict.probes for _, verdict in verdicts)
    return Verdict(name, worst.max_error, probes, f"{case}, {worst.op}, {worst.worst}")


def compile_kernels(names: Sequence[str], backend: Backend) -> None:
    """Run every case once as a step is first run, so that a GPU compiles their kernels all at once."""

    def work() -> None:
        for case in (case for name in names for case in OPS[name].cases()):
            with suppress(Exception):  # `check_op` will report it
                _both_ways(case, backend, np.random.default_rng(0))

    backend.replayable(work)()


def _check_case(case: Case, backend: Backend) -> list[Verdict]:
    generator = np.random.default_rng(0)
    inputs, weights = _both_ways(case, backend, generator)

    def tracked_outputs() -> list[Tensor]:
        return [output for position, output in enumerate(_outputs(case, inputs)) if position in weights]

    differences = Differences(tracked_outputs, list(weights.values()), generator)
    return [
        differences.verdict(f"input {position}", value, _OP_ELEMENTS)
        for position, value in enumerate(inputs)
        if weights and isinstance(value, Tensor) and value.requires_grad and value.numel()
    ]


def _outputs(case: Case, inputs: Sequence[object]) -> tuple[Tensor, ...]:
    results = apply(case.op, *inputs)
    return results if isinstance(results, tuple) else (results,)


def _both_ways(case: Case, backend: Backend, generator: np.random.Generator) -> tuple[list[Any], dict[int, np.ndarray]]:
    """The inputs, with their gradients, and the random gradient that each output which takes one was given."""
    inputs = [
        Tensor(backend.upload(value), wanted) if isinstance(value, np.ndarray) else value
        for value, wanted in case.draw(generator)
    ]
    outputs = _outputs(case, inputs)
    terms = [
        [_random_like(output, generator) for _ in range(case.op.gradient_terms)] if output.origin else []
        for output in outputs
    ]
    # The op's own backward pass is called directly, so that no other op's fault can be blamed on it.
    if origin := next((output.origin for output in outputs if output.origin), None):
        given = [list(map(output.backend.upload, each)) for output, each in zip(outputs, terms, strict=True)]
        list(origin.context.propagate(given))
        backend.join()
    return inputs, {position: np.asarray(sum(each)) for position, each in enumerate(terms) if each}


def _random_like(output: Tensor, generator: np.random.Generator) -> np.ndarray:
    if output.dtype != dtypes.float64:
        raise TypeError(f"float64 inputs gave a {output.dtype} result")
    return Floats(output.shape, order=memory_order(output.array)).draw(generator)
