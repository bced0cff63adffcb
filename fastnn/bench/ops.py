"""`bench --ops`: the kernels of each op's large cases, forward and backward, against the device's ceilings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastnn import config as configs
from fastnn.bench.ceilings import Ceilings, measure_ceilings
from fastnn.bench.inputs import random_array
from fastnn.bench.profile import Row, kernel_rows
from fastnn.bench.workloads import WORKLOADS
from fastnn.core import dtypes
from fastnn.core.autograd import Context, Output
from fastnn.core.backend import Backend, memory_order
from fastnn.core.cases import Case, Floats, Input, Integers
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import UserError
from fastnn.step.options import Compute
from fastnn.trainer.assemble import choose_compute, choose_device
from fastnn.trainer.settings import RunConfig

# The cases fill a GPU. A device under this speed would take minutes over them, so it gets a part of each batch.
_GPU_TFLOPS = 5
_SMALL_DEVICE_DIVISOR = 32
_SETTING_KEYS = ("device", "precision", "deterministic", "compute")


def choose_cases(names: Sequence[str]) -> list[Case]:
    offered = {name: cases for name, op in OPS.items() if (cases := list(op.bench_cases()))}
    for name in names:
        if name not in offered:
            raise UserError(f"--ops has no op {name!r}: choose from {', '.join(sorted(offered))}")
    return [case for name in names or offered for case in offered[name]]


def choose_setting(overrides: Sequence[str]) -> tuple[Backend, Compute]:
    """By a config's own keys and rules."""
    for override in overrides:
        if override.split("=")[0].split(".")[0] not in _SETTING_KEYS:
            raise UserError(f"--ops cannot use {override}: it takes only the keys {', '.join(_SETTING_KEYS)}")
    loaded = configs.load(WORKLOADS["cnn-small"].config, RunConfig, overrides)
    with loaded.located():
        backend = choose_device(loaded.settings)
        return backend, choose_compute(loaded.settings, backend)


def bench_ops(cases: Sequence[Case], backend: Backend, compute: Compute) -> Iterator[Row]:
    dtype = compute.half or dtypes.float32
    with compute.active():
        ceilings = measure_ceilings(backend, dtype)
    for case in cases:
        if ceilings.peak_tflops < _GPU_TFLOPS:
            case = part_of(case, _SMALL_DEVICE_DIVISOR)
        with compute.active():
            rows = case_rows(case, backend, dtype, ceilings)
        for row in rows:
            yield {"case": str(case), "device": backend.device, "dtype": str(dtype), **row, **ceilings._asdict()}


def case_rows(case: Case, backend: Backend, dtype: dtypes.DType, ceilings: Ceilings) -> list[Row]:
    inputs = [
        _input(backend, wanted, dtypes.float32 if position in case.op.float32_inputs else dtype, case)
        for position, wanted in enumerate(case.inputs)
    ]

    def forward() -> list[Tensor]:
        results = apply(case.op, *inputs)
        return list(results) if isinstance(results, tuple) else [results]

    gradients = [
        [random_array(backend, _like(result), result.dtype)] if result.requires_grad else [] for result in forward()
    ]

    def both_ways() -> None:
        if origin := forward()[0].origin:
            list(origin.context.propagate(gradients))

    return kernel_rows(lambda: backend.profile(both_ways), ceilings, repeats=5)


def _like(result: Tensor) -> Floats:
    return Floats(result.shape, order=memory_order(result.array))


def _input(backend: Backend, wanted: Input, dtype: dtypes.DType, case: Case) -> Tensor | Input:
    if not isinstance(wanted, Floats | Integers):
        return wanted
    tensor = Tensor(random_array(backend, wanted, dtype), requires_grad=isinstance(wanted, Floats) and wanted.grad)
    # As if an earlier op had made it: a leaf's gradient would be copied once more, which no step does.
    tensor.origin = Output(Context(case.op, (), ()), 0)
    return tensor


def part_of(case: Case, divisor: int) -> Case:
    """The case with a smaller batch. That is the first axis of the first input, and of those that go with it."""
    first = case.inputs[0]
    assert isinstance(first, Floats | Integers)
    batch = first.shape[0]

    def cut(position: int, wanted: Any) -> Any:
        is_twin = wanted == case.inputs[0] and len(wanted.shape) > 2  # as attention's keys are of its queries
        is_weight = case.op.autocast and position > 0 and isinstance(wanted, Floats) and not is_twin
        if is_weight or getattr(wanted, "shape", ())[:1] != (batch,):
            return wanted
        return replace(wanted, shape=(max(1, batch // divisor), *wanted.shape[1:]))

    return Case(case.op, *(cut(position, wanted) for position, wanted in enumerate(case.inputs)))
