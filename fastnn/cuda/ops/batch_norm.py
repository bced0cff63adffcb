from collections.abc import Sequence
from typing import Any, NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.cuda.launch import aligned, launch, real_vector, vector_width
from fastnn.cuda.ops.window import count_cells, sizes_for, sliding
from fastnn.cuda.tiling import mapping_columns, summing_columns, tile_partial_sums
from fastnn.ops import batch_norm, twin_batch_norm
from fastnn.ops.batch_norm import BatchNorm, FusedBatchNorm
from fastnn.ops.pool import winner_dtype
from fastnn.ops.twin_batch_norm import TwinBatchNorm
from fastnn.ops.window import Window

_GRADIENT_BLOCKS = 3  # as in the launch bounds of `channel_gradient_sums`; one fewer with a twin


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


def _normalize_and_pool(x: Any, coefficients: Any, relu: bool, pool: Window) -> tuple[Any, _Kept]:
    sizes, (_, channels, vector) = sizes_for(pool, x.shape), _matrix(x)
    out = arrays.empty(x, (len(x), sizes.out_height, sizes.out_width, channels))
    kept = _Kept(None, arrays.empty(x, out.shape, winner_dtype(pool)), arrays.empty(x, out.shape))
    pixels = out.size // channels
    template = [x.dtype, vector, relu, sliding(pool), kept.winners.dtype]
    tiles = mapping_columns(x, pixels, channels // vector, depth=1)
    arguments = (x, coefficients, out, kept.winners, kept.winning_x, sizes, pixels, channels)
    launch("batch_norm.normalize_and_pool", template, *tiles, *arguments)
    return out, kept


def _normalize(
    x: Any, residual: Any, coefficients: Any, twin_coefficients: Any, op: FusedBatchNorm
) -> tuple[Any, _Kept]:
    (rows, channels, vector), out = _matrix(x), arrays.empty(x, x.shape)
    active = arrays.empty(x, (x.size // vector,), dtypes.uint8) if op.residual and op.relu else None
    template = [x.dtype, vector, op.residual, twin_coefficients is not None, op.relu, op.capped]
    arguments = (x, aligned(residual) if op.residual else None, coefficients, twin_coefficients, out, active)
    tiles = mapping_columns(x, rows, channels // vector)
    launch("batch_norm.normalize_channels", template, *tiles, *arguments, rows, channels)
    return out, _Kept(active)


@batch_norm.normalize_channels.cuda
def normalize_channels(x: Any, coefficients: Any, residual: Any, op: FusedBatchNorm) -> tuple[Any, Any]:
    if op.pool:
        return _normalize_and_pool(aligned(x), coefficients, op.relu, op.pool)
    return _normalize(aligned(x), residual, coefficients, None, op)


@twin_batch_norm.normalize_twins.cuda
def normalize_twins(x: Any, twin: Any, coefficients: Sequence[Any], op: TwinBatchNorm) -> tuple[Any, Any]:
    return _normalize(aligned(x), twin, coefficients[0], coefficients[1], op.norm)


def _gradient_sums(
    x: Any, terms: Sequence[Any], coefficients: Any, active: Any, op: FusedBatchNorm, twin: Sequence[Any] = ()
) -> tuple[Any, Any, str]:
    """The sums, the gradient as one array, and the gate that it has yet to pass. `twin` is (input, coefficients)."""
    (rows, channels, vector), terms = _matrix(x), [aligned(term) for term in terms]
    gate = "OPEN" if not op.relu else "STORED" if op.residual else "RECOMPUTED_CAPPED" if op.capped else "RECOMPUTED"
    gated = arrays.empty(x, x.shape) if gate == "STORED" or len(terms) > 1 else None
    tiles = summing_columns(x, rows, channels // vector, _GRADIENT_BLOCKS - bool(twin))
    parts = arrays.empty(coefficients, (tiles.parts, 4 if twin else 2, channels))
    template = [x.dtype, vector, gate, len(terms), gated is not None, bool(twin)]
    arguments = (x, *(*terms, None)[:2], active, coefficients, *(twin or (None, None)), gated, parts, rows, channels)
    launch("batch_norm.channel_gradient_sums", template, *tiles, *arguments)
    sums = arrays.reduce(parts, "sum", (0,))[0]
    return (sums, terms[0], gate) if gated is None else (sums, gated, "OPEN")


def _input_gradient(x: Any, g: Any, coefficients: Any, sums: Any, gate: str, training: bool) -> Any:
    (rows, channels, vector), out = _matrix(x), arrays.empty(x, x.shape)
    tiles = mapping_columns(x, rows, channels // vector)
    arguments = (x, g, coefficients, sums, out, rows, channels, 1 / rows if training else 0.0)
    launch("batch_norm.channel_input_gradient", [x.dtype, vector, gate], *tiles, *arguments)
    return out


@batch_norm.normalize_channels_backward.cuda
def normalize_channels_backward(
    x: Any, terms: tuple[Any, ...], coefficients: Any, kept: _Kept, op: FusedBatchNorm
) -> tuple[Any, Any, Any]:
    x = aligned(x)
    sums, g, gate = _gradient_sums(kept.winning_x if op.pool else x, terms, coefficients, kept.active, op)
    if not op.pool:
        return _input_gradient(x, g, coefficients, sums, gate, op.training), g, sums
    (rows, channels, vector), out, cells = _matrix(x), arrays.empty(x, x.shape), count_cells(op.pool, x.shape)
    tiles = mapping_columns(x, cells, channels // vector, depth=1)
    template = [x.dtype, vector, sliding(op.pool), kept.winners.dtype]
    arguments = (x, g, kept.winners, coefficients, sums, out, sizes_for(op.pool, x.shape), cells, channels)
    launch("batch_norm.pooled_input_gradient", template, *tiles, *arguments, 1 / rows if op.training else 0.0)
    return out, g, sums


@twin_batch_norm.normalize_twins_backward.cuda
def normalize_twins_backward(
    x: Any, twin: Any, terms: tuple[Any, ...], coefficients: Sequence[Any], kept: _Kept, op: TwinBatchNorm
) -> list[tuple[Any, Any]]:
    x, twin = aligned(x), aligned(twin)
    sums, g, gate = _gradient_sums(x, terms, coefficients[0], kept.active, op.norm, (twin, coefficients[1]))
    return [
        (_input_gradient(x, g, coefficients[0], sums[:2], gate, op.norm.training), sums[:2]),
        (_input_gradient(twin, g, coefficients[1], sums[2:], gate, op.twin.training), sums[2:]),
    ]
