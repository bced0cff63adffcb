"""Whether our GEMM or NVIDIA's is the faster, from shapes alone. Times are in µs, and rates are in docs/compiler.md."""

from collections.abc import Sequence

from fastnn.compiler.gemm_step import Joined
from fastnn.compiler.loop import Access
from fastnn.cuda.gemm_loops import streams_of
from fastnn.cuda.launch import blocks_for
from fastnn.cuda.ops.gemm_operands import DEPTH, SIDE, Operands

_BYTES = 4.0e6  # that a pass over memory moves in a µs
_OUR_BYTES = 3.6e6  # the same, tile by tile
_NVIDIA_FLOPS = 7.4e8  # in a µs
_CUDNN_GRADIENT_FLOPS = 5.9e8
_LAUNCH = 2.0
_FILLING = 4.0  # before our first WGMMA and after our last
_STEP = {1: 0.32, 2: 0.37, 4: 0.66}  # along K, by the boxes of a tile
_STRADDLING_STEP = 0.75  # TMA is slow on rows that straddle lines
_WIDE_TILE = 2.0  # what its epilogue adds
_FED_STEP = (1.4, 2.0)  # with a prologue, and with one that also reads something for each sample
_SPLIT_STEP = 0.35  # in the filters' gradient
_TILE = (1.1, 1.5)  # the least from one tile to the next
_ONE_CONSUMER = 2.5  # times that, beside a prologue


def _bytes(access: Access) -> float:
    return access.at.distinct * (1 / 8 if access.is_bits else access.dtype.itemsize)


def _own_bytes(joined: Joined) -> tuple[float, bool]:
    """What the loop moves besides the array that it shares, and whether it stores that too."""
    loop = joined.loop
    shared = {n for n, each in enumerate(loop.instructions) if each.op == "load" and each.detail.array in joined.places}
    own = [*loop.loads, *(each.access for each in loop.outputs if each.value not in shared)]
    stores = joined.stores or any(each.value in shared for each in loop.outputs)
    return sum(_bytes(each) for each in own if each.array not in joined.places), stores


def _ours(gemm: Operands, least: float, moved: float, fed_step: float = 0) -> float:
    waves = blocks_for(gemm.tiles_down * gemm.tiles_across, gemm.a.backend.runtime.multiprocessors)
    straddling = _STRADDLING_STEP * bool(gemm.inner % DEPTH) * (1 + gemm.is_wide)
    tile = gemm.taps * blocks_for(gemm.inner, DEPTH) * max(_STEP[gemm.boxes], straddling, fed_step)
    return _FILLING + max(waves * max(tile + _WIDE_TILE * gemm.is_wide, least), moved / _OUR_BYTES)


def _least_for_a_tile(gemm: Operands, streams: Sequence[Access]) -> float:
    """Large inputs slow an epilogue down, and most of all the pieces of a cat, which are not fetched ahead."""
    inputs = max((2.7 if each.guards else 1.3 for each in streams), default=1)
    return _TILE[gemm.boxes - 1] * inputs * (1.25 if gemm.band_columns % 64 else 1)


def with_best_tiles(gemm: Operands, has_prologue: bool) -> Operands:
    """Wide tiles load less for each product, which pays at long K unless it leaves a wave half empty."""
    wide = gemm._replace(is_wide=True)
    return wide if gemm.boxes == 2 and not has_prologue and _ours(wide, 0, 0) < _ours(gemm, 0, 0) else gemm


def fusing_pays(gemm: Operands, prologue: Joined | None, epilogues: Sequence[Joined]) -> bool:
    streams = [access for each in epilogues for access in streams_of(each)]
    if gemm.frames:  # it is ours in any case
        return not any(each.guards for each in streams)
    a, b, size = gemm.a.nbytes, gemm.b.nbytes, gemm.a.dtype.itemsize
    result = gemm.rows * gemm.columns * size
    apart = _LAUNCH + max(gemm.flops / _NVIDIA_FLOPS, (a + b + result) / _BYTES)
    after = kept = 0.0
    for each in epilogues:
        (own, stores), read = _own_bytes(each), min(each.loop.space.size * len(each.places) * size, result)
        apart += (_LAUNCH + (read + own) / _BYTES) * (own > 0)
        after, kept = after + own, kept + read * stores
    least, behind = _least_for_a_tile(gemm, streams), b + after + kept
    joined = _ours(with_best_tiles(gemm, False), least, a + behind)
    if prologue is None:
        return joined < apart
    before, keeps_a = _own_bytes(prologue)
    by_sample = any(each.at.distinct > gemm.inner for each in {*prologue.loop.loads} - {*streams_of(prologue)})
    fed = _ours(gemm, _ONE_CONSUMER * least * (after > 0), before + a * keeps_a + behind, _FED_STEP[by_sample])
    return gemm.columns <= gemm.inner and fed < min(joined, apart) + _LAUNCH + (before + a) / _BYTES


def beats_cudnn_gradient(gemm: Operands) -> bool:
    """For the images' gradient, with no loop to fuse. At some widths, such as 384, cuDNN's is at half speed."""
    return _ours(with_best_tiles(gemm, False), _TILE[1], 0) < gemm.flops / _CUDNN_GRADIENT_FLOPS


def split_time(steps: float, partial_sums: int) -> float:
    """Of the filters' gradient. cuDNN leaves it in 16 bits, so there too a second kernel follows."""
    return steps * _SPLIT_STEP + 4 * partial_sums / _OUR_BYTES


def cudnn_gradient_time(pixels: int, patch: int, filters: int) -> float:
    """Fewer filters than its tiles hold are no faster."""
    return 2 * pixels * patch * max(filters, SIDE) / _CUDNN_GRADIENT_FLOPS
