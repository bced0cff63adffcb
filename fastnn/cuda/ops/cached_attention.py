from fastnn.core import arrays
from fastnn.core.arrays import Destination
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import Strided, aligned, blocks_for, is_aligned, launch, vector_width
from fastnn.ops import cached_attention

_THREADS = 512  # as in `kernels/cached_attention.cu`


def _with_dense_rows(array: DeviceArray) -> DeviceArray:
    """Rows may lie apart, as the parts of one projection do."""
    fits = arrays.is_contiguous(array[:1]) and is_aligned(array) and array.element_strides[0] % 8 == 0
    return array if fits else aligned(array)


@cached_attention.attend_to_cache.cuda
def attend_to_cache(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, positions: DeviceArray, window: int, cache: Destination[DeviceArray]
) -> DeviceArray:
    _, rows, key_heads, length, width = cache.array.shape
    vector = vector_width(width, cache.array)
    lanes = min(32, 1 << (width // vector - 1).bit_length())
    new, out = [_with_dense_rows(each) for each in (q, k, v)], arrays.empty(q, q.shape)
    launch(
        "cached_attention.attend_to_cache",
        [q.dtype, vector, lanes, blocks_for(width // vector, lanes)],
        (q.shape[1], rows),
        _THREADS,
        *(*map(Strided, new), arrays.contiguous(positions), cache.array, out),
        *(each.element_strides[0] for each in new),
        *(key_heads, length, width, window),
    )
    return out
