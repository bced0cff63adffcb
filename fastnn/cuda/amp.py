"""The older spelling of `fastnn.amp`."""

import functools
from contextlib import AbstractContextManager

from fastnn import amp
from fastnn.core import dtypes

GradScaler = functools.partial(amp.GradScaler, "cuda")


def autocast(enabled: bool = True, dtype: dtypes.DType = dtypes.float16) -> AbstractContextManager[None]:
    return amp.autocast("cuda", dtype, enabled)
