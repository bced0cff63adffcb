"""Where the time goes: kernel launches, timed one at a time and summed by op and kernel."""

import statistics
from collections.abc import Callable
from typing import Any

from fastnn.bench.ceilings import Ceilings
from fastnn.compiler.steps import run_loop
from fastnn.core.backend import Timing

Row = dict[str, Any]

_COPIES = ("reshape", "copy", "cat", "pad", "slice", "expand", "cast", "clone")
_GENERATED = ("fused", run_loop.name)  # how the names of generated kernels start, on a GPU and on the CPU


def kernel_rows(profile: Callable[[], list[Timing]], ceilings: Ceilings, repeats: int = 3) -> list[Row]:
    """A row for each kernel of each op, in the order of their first launches. Times are medians over `repeats`."""
    profile()  # compiles the kernels, and fills the memory pool
    runs: list[dict[tuple[str, str], list[Timing]]] = [{} for _ in range(repeats)]
    for run in runs:
        for timing in profile():
            run.setdefault((timing.op, timing.kernel), []).append(timing)
    rows = []
    for (op, kernel), launches in runs[0].items():
        totals = [sum(timing.seconds for timing in run[op, kernel]) for run in runs if (op, kernel) in run]
        seconds = max(statistics.median(totals), 1e-9)
        size, flops = sum(timing.bytes for timing in launches), sum(timing.flops for timing in launches)
        rows.append(
            {
                "op": op,
                "kernel": kernel,
                "lines": [line for line in dict.fromkeys(timing.line for timing in launches) if line],
                "launches": len(launches),
                "ms": seconds * 1000,
                "gbs": size / seconds / 1e9,
                "tflops": flops / seconds / 1e12,
                "share_of_peak": ceilings.share(seconds, size, flops),
            }
        )
    return rows


def unfused(ops: list[Row], is_compiled: bool) -> list[Row]:
    """Of `by_op`'s rows, the memory-bound kernels that do one op's work alone, each with what kept it unfused."""
    rows = [{"op": row["op"], **kernel} for row in ops if "+" not in row["op"] for kernel in row["kernels"]]
    alone = [row for row in rows if row["lines"] and not row["tflops"] and row["kernel"] != "finish"]
    return sorted(({**row, "why": _why(row, is_compiled)} for row in alone), key=lambda row: -row["ms"])


def _why(row: Row, is_compiled: bool) -> str:
    if not is_compiled:
        return "the step is too small to compile, or compute.fusion is off"
    if not row["kernel"].startswith(_GENERATED):
        return "it has a kernel of its own"
    if row["op"].removesuffix(" backward") in _COPIES:
        return "a copy: the kernel that reads it needs another layout"
    return "its neighbours have kernels of their own, or reduce along another axis"


def by_op(kernels: list[Row]) -> list[Row]:
    """The kernels' rows, merged by op, the slowest first. Each keeps its own under `kernels`."""
    groups: dict[str, list[Row]] = {}
    for row in sorted(kernels, key=lambda row: -row["ms"]):
        groups.setdefault(row["op"], []).append({key: value for key, value in row.items() if key != "op"})
    rows = []
    for op, own in groups.items():
        ms = sum(row["ms"] for row in own)
        rates = {key: sum(row[key] * row["ms"] for row in own) / ms for key in ("gbs", "tflops", "share_of_peak")}
        rows.append({"op": op, "launches": sum(row["launches"] for row in own), "ms": ms, **rates, "kernels": own})
    return sorted(rows, key=lambda row: -row["ms"])
