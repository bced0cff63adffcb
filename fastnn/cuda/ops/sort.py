from fastnn.core import arrays, dtypes
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch_flat
from fastnn.ops import sort

_FIRST_RUN = 128  # keys that are ranked by counting; longer rows are merged from such runs


def sort_rows(keys: DeviceArray, descending: bool = False) -> tuple[DeviceArray, DeviceArray]:
    """Each row's keys in order, and the columns that they came from."""
    (_, length), template = keys.shape, [keys.dtype, descending]

    def sorted_by(kernel: str, run: int, *inputs: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        outputs = arrays.empty(keys, keys.shape), arrays.empty(keys, keys.shape, dtypes.int64)
        launch_flat(f"sort.{kernel}", template, keys.size, *inputs, *outputs, keys.size, length, run)
        return outputs

    run = _FIRST_RUN
    result = sorted_by("sort_runs", run, arrays.contiguous(keys))
    while run < length:
        result = sorted_by("merge_runs", run, *result)
        run *= 2
    return result


@sort.argsort_rows.cuda
def argsort_rows(keys: DeviceArray, descending: bool = False) -> DeviceArray:
    return sort_rows(keys, descending)[1]
