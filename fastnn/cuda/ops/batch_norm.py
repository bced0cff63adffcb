from typing import Any, NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.cuda.launch import aligned, launch, real_vector, vector_width
from fastnn.cuda.ops.window import count_cells, sizes_for, sliding
from fastnn.cuda.tiling import mapping_columns, summing_columns, tile_partial_sums
from fastnn.ops import batch_norm
from fastnn.ops.batch_norm import BatchNorm, FusedBatchNorm
from fastnn.ops.pool import winner_dtype
from fastnn.ops.window import Window

_GRADIENT_BLOCKS = 3  # as in the launch bounds of `channel_gradient_sums`


class _Kept(NamedTuple):
    active: Any = None
    winners: Any = None
    winning_x: Any = None


def _matrix(x: Any) -> tuple[int, int, int]:
    """Rows, channels and vector width. The width must not vary with alignment: the ReLU's bits depend on it."""
    return x.size // x.shape[-1], x.shape[-1], vector_width(x.shape[-1])


@batch_norm.channel_coefficients.cuda
def channel_coefficients(x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, op: BatchNorm) -> Any:
    x, real = aligned(x), dtypes.accumulator(x.dtype)
    rows, channels, vector = _matrix(x)
    sums, parts = None, 0
    if op.training:
        tiles = summing_columns(x, rows, channels // vector)
        sums, parts = arrays.empty(x, (tiles.parts, 2, channels), real), tiles.parts
        launch("batch_norm.channel_moments", [x.dtype, vector], *tiles, x, sums, rows, channels)
    coefficients = arrays.empty(x, (4, channels), real)
    vectors = [real_vector(each, x) for each in (weight, bias, running_mean, running_var)]
    tiles = tile_partial_sums(parts, channels)
    arguments = (
        x[(slice(1),) * (x.ndim - 1)],
        sums,
        *vectors,
        coefficients,
        parts,
        rows,
        channels,
        op.momentum,
        op.eps,
    )
    launch("batch_norm.channel_coefficients", [x.dtype], *tiles, *arguments)
    for original, updated in zip((running_mean, running_var), vectors[2:], strict=True):
        if op.training and updated is not original:
            arrays.assign(original, updated)
    return coefficients


@batch_norm.normalize_channels.cuda
def normalize_channels(x: Any, coefficients: Any, residual: Any, relu: bool, pool: Window | None) -> tuple[Any, Any]:
    x = aligned(x)
    rows, channels, vector = _matrix(x)
    if pool:
        sizes = sizes_for(pool, x.shape)
        out = arrays.empty(x, (len(x), sizes.out_height, sizes.out_width, channels))
        kept = _Kept(None, arrays.empty(x, out.shape, winner_dtype(pool)), arrays.empty(x, out.shape))
        pixels = out.size // channels
        template = [x.dtype, vector, relu, sliding(pool), kept.winners.dtype]
        tiles = mapping_columns(x, pixels, channels // vector, depth=1)
        arguments: tuple[Any, ...] = (x, coefficients, out, kept.winners, kept.winning_x, sizes, pixels, channels)
        launch("batch_norm.normalize_and_pool", template, *tiles, *arguments)
        return out, kept
    added = residual is not None
    out = arrays.empty(x, x.shape)
    active = arrays.empty(x, (x.size // vector,), dtypes.uint8) if added and relu else None
    tiles = mapping_columns(x, rows, channels // vector)
    arguments = (x, aligned(residual) if added else None, coefficients, out, active, rows, channels)
    launch("batch_norm.normalize_channels", [x.dtype, vector, added, relu], *tiles, *arguments)
    return out, _Kept(active)


def _gradient_sums(x: Any, terms: list[Any], coefficients: Any, active: Any, gate: str, gated: Any) -> Any:
    rows, channels, vector = _matrix(x)
    tiles = summing_columns(x, rows, channels // vector, _GRADIENT_BLOCKS)
    parts = arrays.empty(coefficients, (tiles.parts, 2, channels))
    template = [x.dtype, vector, gate, len(terms), gated is not None]
    arguments = (x, *(*terms, None)[:2], active, coefficients, gated, parts, rows, channels)
    launch("batch_norm.channel_gradient_sums", template, *tiles, *arguments)
    return arrays.reduce(parts, "sum", (0,))[0]


@batch_norm.normalize_channels_backward.cuda
def normalize_channels_backward(
    x: Any, terms: tuple[Any, ...], coefficients: Any, kept: _Kept, op: FusedBatchNorm
) -> tuple[Any, Any, Any]:
    x, gradients = aligned(x), [aligned(term) for term in terms]
    rows, channels, vector = _matrix(x)
    gate = "OPEN" if not op.relu else "STORED" if op.residual else "RECOMPUTED"
    gated = arrays.empty(x, x.shape) if gate == "STORED" or len(terms) > 1 else None
    sums = _gradient_sums(kept.winning_x if op.pool else x, gradients, coefficients, kept.active, gate, gated)

    g, gate = (gradients[0], gate) if gated is None else (gated, "OPEN")
    count, depth = (count_cells(op.pool, x.shape), 1) if op.pool else (rows, 4)
    out, tiles = arrays.empty(x, x.shape), mapping_columns(x, count, channels // vector, depth)
    extent = (count, channels, 1 / rows if op.training else 0.0)
    if op.pool:
        template = [x.dtype, vector, sliding(op.pool), kept.winners.dtype]
        arguments = (x, g, kept.winners, coefficients, sums, out, sizes_for(op.pool, x.shape))
        launch("batch_norm.pooled_input_gradient", template, *tiles, *arguments, *extent)
    else:
        template = [x.dtype, vector, gate]
        launch("batch_norm.channel_input_gradient", template, *tiles, x, g, coefficients, sums, out, *extent)
    return out, g, sums
