from typing import Any

from fastnn.cuda.launch import launch_flat
from fastnn.ops import clock


@clock.read_step_row.cuda
def read_step_row(table: Any, key: Any, out: Any) -> Any:
    launch_flat("clock.read_step_row", [table.dtype], out.size, table[:1], key, out, len(table), out.size)
    return out


@clock.write_step_row.cuda
def write_step_row(table: Any, key: Any, values: Any) -> None:
    launch_flat("clock.write_step_row", [table.dtype], values.size, table[:1], key, values, len(table), values.size)
