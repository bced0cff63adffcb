"""The optimizer's update as one pass. A rule's NumPy form is run on stand-ins at each step, which gives an expression
for each array that it changes. Its numbers become arguments, so the kernel is compiled once."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.compiler.memory import address_of
from fastnn.core.dtypes import DType
from fastnn.core.expression import Expr, Traced, argument
from fastnn.cpu import jit, launch, primitives
from fastnn.cpu.ir import Function, Value, kind_of
from fastnn.cpu.launch import Job, NativeKernel
from fastnn.ops import update
from fastnn.ops.update import Control, Rule, Segments

_TASK = 1 << 13  # elements


def _in_place(ufunc: np.ufunc) -> Callable[["_Changing", object], Any]:
    return lambda self, other: ufunc(self, other, out=self)


class _Changing(Traced):
    """Stands in for an array that is changed in place."""

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, (np.add, np.subtract, np.multiply, np.divide))

    def __setitem__(self, everything: object, value: Traced) -> None:
        self.expr = value.expr

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, out: tuple[Traced, ...] = ()) -> Traced:
        result = super().__array_ufunc__(ufunc, method, *operands)
        for each in out:
            each.expr = result.expr
        return out[0] if out else result


def _without_numbers(expr: Expr, numbers: list[float], done: dict[int, Expr]) -> Expr:
    if id(expr) not in done:
        numbers += [float(expr.value or 0)] if expr.op == "constant" else []
        operands = tuple(_without_numbers(each, numbers, done) for each in expr.operands)
        done[id(expr)] = Expr(expr.op, operands, len(numbers) - 1 if expr.op == "constant" else expr.value)
    return done[id(expr)]


@functools.cache
def _kernel(results: tuple[Expr, ...], numbers: int, dtype: DType) -> NativeKernel:
    """Its arrays are those of `results`, and then the gradients. Their length is a multiple of any vector's."""
    code, kind, lanes = Function(), kind_of(dtype), jit.processor().vector_bytes // dtype.itemsize
    size, arrays = code.argument(), [code.array(kind) for _ in range(len(results) + 1)]
    constants = [code.argument("double").to(kind) for _ in range(numbers)]
    with code.loop(code.task * _TASK, (code.task * _TASK + _TASK).at_most(size), lanes) as at:

        @functools.cache
        def value(expr: Expr) -> Value:
            if expr.value is not None:
                return (
                    constants[int(expr.value)] if expr.op == "constant" else (arrays[int(expr.value)] + at).load(lanes)
                )
            return primitives.FORMS[expr.op](*map(value, expr.operands))

        for array, result in zip(arrays, [value(each) for each in results], strict=False):
            (array + at).store(result)
    return NativeKernel(code)


@update.apply_update.llvm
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
    if not control[Control.APPLIED]:
        return
    multiplier, rate, updates = control[[Control.MULTIPLIER, Control.RATE, Control.UPDATES]].tolist()
    addresses = [address_of(each) for each in (values, *states, gradients)]

    @functools.cache
    def traced(group: int) -> tuple[NativeKernel, list[float]]:
        lr, *own = settings[group].tolist()
        stand_ins: list[Any] = [_Changing(argument(str(place))) for place in range(len(addresses))]
        value, *own_states, gradient = stand_ins
        gradient *= multiplier
        rule.numpy(value, gradient, own_states, own, lr * rate, updates)
        numbers: list[float] = []
        done: dict[int, Expr] = {}
        results = tuple(_without_numbers(each.expr, numbers, done) for each in (value, *own_states))
        return _kernel(results, len(numbers), values.dtype), numbers

    jobs = []
    for start, end, group in segments.stretches:
        kernel, numbers = traced(group)
        starts = [each + start * values.itemsize for each in addresses]
        jobs.append(Job(kernel, -(-(end - start) // _TASK), [end - start, *starts, *numbers]))
    launch.run(jobs)
