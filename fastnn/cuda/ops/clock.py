from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch_flat
from fastnn.ops import clock


@clock.read_step_row.cuda
def read_step_row(table: DeviceArray, key: DeviceArray, out: DeviceArray) -> DeviceArray:
    launch_flat("clock.read_step_row", [table.dtype], out.size, table[:1], key, out, len(table), out.size)
    return out


@clock.write_step_row.cuda
def write_step_row(table: DeviceArray, key: DeviceArray, values: DeviceArray) -> None:
    launch_flat("clock.write_step_row", [table.dtype], values.size, table[:1], key, values, len(table), values.size)
