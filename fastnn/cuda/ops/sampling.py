from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch, vector_width
from fastnn.ops.sampling import Sampling, choose_tokens

_THREADS, _RUN = 1024, 8  # as in `kernels/sampling.cu`
_TINY, _HUGE = 1e-30, 1e30  # the kernel works in float32


@choose_tokens.cuda
def _choose_tokens(
    logits: DeviceArray, sampling: Sampling, draw: DeviceArray, seen: Destination[DeviceArray]
) -> DeviceArray:
    logits, (rows, vocabulary) = arrays.contiguous(logits), seen.array.shape
    padded, tokens = arrays.round_up(vocabulary, _RUN), arrays.empty(logits, (rows,), dtypes.int64)
    scores = arrays.empty(logits, (rows, padded), dtypes.float32) if sampling.temperature else None
    penalty, temperature, top_p = (
        min(max(each, _TINY), _HUGE) for each in (sampling.repetition_penalty, sampling.temperature, sampling.top_p)
    )
    launch(
        "sampling.choose_tokens",
        [logits.dtype, vector_width(logits.shape[1], logits)],
        rows,
        _THREADS,
        *(logits, draw, seen.array, scores, tokens, logits.shape[1], vocabulary, padded),
        *(penalty, temperature, min(sampling.top_k or vocabulary, vocabulary), top_p),
    )
    return tokens
