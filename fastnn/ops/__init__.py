"""Every op, one file a family. Importing this package fills the registry."""

from fastnn.ops import (  # noqa: F401
    attention,
    batch_norm,
    conv,
    convert,
    cross_entropy,
    dropout,
    embedding,
    layer_norm,
    matmul,
    pointwise,
    pool,
    reduce,
    shape,
    softmax,
)
