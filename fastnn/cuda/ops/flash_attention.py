"""Our flash attention, which takes any mask: see `kernels/flash_attention.cu`."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.heads import Heads, as_heads, as_mask_view, unexpanded
from fastnn.cuda.launch import blocks_for, c_name, launch
from fastnn.cuda.ops.dropout import Mask, in_kernel
from fastnn.cuda.tensor_map import SPARE_BYTES, TensorMap, is_hopper, tensor_map
from fastnn.ops.explicit_attention import Attended, Gradients, Scoring

_SIDE = 64  # of a tile
_NOTES_BYTES = 3 * _SIDE * 4
_LONGEST_WITH_THIN_END = 1100  # from there on, it saves too little to be worth a kernel of its own
_ONE_PASS_TILES = 4  # the most of queries
_ONE_PASS_FILL = 0.6  # of its warpgroups' time, from which it beats two passes


class Sight(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("own_length", "their_length", "before", "after")),
        ("states", ctypes.c_void_p),
        ("mask", ctypes.c_void_p),
        ("mask_strides", ctypes.c_int32 * 4),
        ("documents", ctypes.c_void_p),
        ("documents_stride", ctypes.c_int32),
    )


class Operand(ctypes.Structure):
    _fields_ = (("map", TensorMap), ("heads", Heads), ("length", ctypes.c_int32), ("padding", ctypes.c_uint8 * 28))


class Params(ctypes.Structure):
    _fields_ = (
        *((name, Operand) for name in ("q", "k", "v", "result", "g", "grad_a", "grad_b")),
        ("sight", Sight),
        ("dropout", Mask),
        *((name, ctypes.c_int32) for name in ("samples", "heads", "group")),
        ("scale", ctypes.c_float),
        ("swath", ctypes.c_uint32),
        ("padding", ctypes.c_uint8 * 4),  # to a tensor map's alignment
    )


class _Block(NamedTuple):
    """How a pass divides its work."""

    warpgroups: int
    stages: int
    resident: int  # blocks on a multiprocessor, which caps the registers
    shared_bytes: int
    helpers: int = 0  # further warpgroups, which own other tiles


def _tiles(length: int) -> int:
    return blocks_for(length, _SIDE)


def _operand(array: DeviceArray) -> Operand:
    described = tensor_map(array, (1, 1, _SIDE, 64)) if is_hopper(array) else TensorMap()
    return Operand(described, as_heads(array), array.shape[2])


def _tile_bytes(array: DeviceArray) -> int:
    return _SIDE * arrays.round_up(array.shape[3], 64) * 2


def _occupancy(kind: str, q: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray]) -> tuple[int, int]:
    """Warpgroups in a block, and blocks on a multiprocessor.

    Blocks hide each other's waits better than a deeper pipeline does, so as many run as can without spilling registers.
    """
    width, hopper = max(q.shape[3], v.shape[3]), is_hopper(q)
    if width > 64:  # forward, two warpgroups share the loads, which would otherwise saturate the L2 cache
        return (2, 2 if hopper and width <= 128 else 1) if kind == "forward" else (1, 2)
    if kind == "forward":
        extras = (scoring.mask is not None or scoring.documents is not None) + (scoring.dropout is not None)
        return 1, max(4 + hopper - extras, 3)
    return 1, 4 if kind == "queries" and hopper else 3


def _block(kind: str, q: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray]) -> _Block | None:
    """None if the heads are too wide for the card's shared memory."""
    pair, (warpgroups, resident) = _tile_bytes(q) + _tile_bytes(v), _occupancy(kind, q, v, scoring)
    for groups, stages in [(warpgroups, 2), (1, 2), (1, 1)]:
        own = {"forward": groups * _tile_bytes(q), "bias": stages * pair}.get(kind, groups * pair)
        size = SPARE_BYTES + own + stages * (pair + _NOTES_BYTES * (kind != "forward"))
        if size <= q.backend.runtime.generation.shared_bytes:
            return _Block(groups, stages, resident, size)
    return None


def fits(q: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray]) -> bool:
    return max(q.shape[3], v.shape[3]) <= 256 and _block("keys", q, v, scoring) is not None


def _swath(own: DeviceArray, theirs: DeviceArray) -> int:
    """How many heads' blocks run side by side. A block streams two arrays the size of `theirs`."""
    swaths = blocks_for(2 * theirs.nbytes, own.backend.runtime.l2_bytes * 2 // 3)
    return blocks_for(own.shape[0] * own.shape[1], swaths)


class _Pass:
    """What the kernels share that own queries, or else keys."""

    def __init__(self, operands: list[DeviceArray], scoring: Scoring[DeviceArray], keys: bool = False) -> None:
        q, k, v = operands[:3]
        self.q, self.v, self.scoring, self.touched = q, v, scoring, list(operands)
        lengths, band = (q.shape[2], k.shape[2]), scoring.band
        sight = Sight(*lengths[::-1], *band[::-1]) if keys else Sight(*lengths, *band)
        if scoring.mask is not None:
            self._pack_mask(sight, scoring.mask.swapaxes(2, 3) if keys else scoring.mask)
        if scoring.documents is not None:
            self._pack_documents(sight, arrays.contiguous(arrays.cast(scoring.documents, dtypes.int64)))
        views = [*map(_operand, operands), *[Operand()] * (7 - len(operands))]
        sizes = (*q.shape[:2], q.shape[1] // k.shape[1])
        swath = _swath(*((k, q) if keys else (q, k))) if scoring.causal else 1
        self.params = Params(*views, sight, in_kernel(scoring.dropout), *sizes, scoring.scale, swath)
        self.scores = (
            math.prod(q.shape[:2]) * min(band[0] + band[1] + 1, lengths[1] // (1 + scoring.causal)) * lengths[0]
        )

    def _pack_mask(self, sight: Sight, mask: DeviceArray) -> None:
        mask = unexpanded(mask)
        shape = (*mask.shape[:2], *map(_tiles, mask.shape[2:]))
        bits = 1 if mask.dtype == dtypes.boolean else 16
        states = arrays.empty(mask, shape, dtypes.uint8)
        tiles = arrays.empty(mask, (*shape, _SIDE * _SIDE * bits // 8), dtypes.uint8)
        view = as_mask_view(mask)
        launch("flash_masks.pack_mask", [mask.dtype], states.size, 128, view, tiles, states, touched=[mask])
        sight.states, sight.mask = states.pointer, tiles.pointer
        sight.mask_strides = tuple(stride * (size > 1) for size, stride in zip(shape, states.strides, strict=True))
        self.touched += [states, tiles]

    def _pack_documents(self, sight: Sight, ids: DeviceArray) -> None:
        samples, length = ids.shape
        tiles = arrays.empty(ids, (samples * _tiles(length), 2 + _SIDE))
        launch("flash_masks.pack_documents", [], len(tiles), 32, ids, tiles, length)
        sight.documents, sight.documents_stride = tiles.pointer, _tiles(length) * (samples > 1)
        self.touched.append(tiles)

    def block(self, kind: str) -> _Block:
        block = _block(kind, self.q, self.v, self.scoring)
        assert block is not None
        return block

    def grid(self, block: _Block, own: DeviceArray) -> int:
        return math.prod(own.shape[:2]) * blocks_for(own.shape[2], _SIDE * block.warpgroups)

    def launch(
        self,
        name: str,
        flags: Sequence[object],
        block: _Block,
        grid: tuple[int, int],
        *arguments: object,
        gemms: int = 0,
        file: str = "flash_attention",
    ) -> None:
        q, scoring, theirs = self.q, self.scoring, self.params.sight.their_length
        has_thin_end = 0 < theirs % _SIDE <= 16 and theirs < _LONGEST_WITH_THIN_END
        form = [
            "Hopper" if is_hopper(q) else "Ampere",
            *(q.shape[3], self.v.shape[3]),
            "NO_MASK" if scoring.mask is None else "BIAS" if scoring.has_bias else "BOOLEAN_MASK",
            *(scoring.documents is not None, scoring.dropout is not None, has_thin_end, *block[:3]),
        ]
        launch(
            f"{file}.{name}",
            [q.dtype, f"FlashForm<{', '.join(map(c_name, form))}>", *flags],
            grid,
            128 * (block.warpgroups + block.helpers),
            *(Params.from_buffer_copy(self.params), *arguments),
            touched=self.touched,
            shared_bytes=block.shared_bytes,
            flops=gemms * 2 * self.scores * q.shape[3],
        )


def forward(
    q: DeviceArray, k: DeviceArray, v: DeviceArray, scoring: Scoring[DeviceArray], out: Attended[DeviceArray]
) -> None:
    queries = _Pass([q, k, v, out.result], scoring)
    block = queries.block("forward")
    queries.launch("flash_forward", [], block, (queries.grid(block, q), 1), out.logsumexp, gemms=2)


def _suits_one_pass(q: DeviceArray, k: DeviceArray, v: DeviceArray) -> bool:
    heads, key_tiles = math.prod(q.shape[:2]), _tiles(k.shape[2])
    slots = arrays.round_up(heads, q.backend.runtime.multiprocessors) * arrays.round_up(key_tiles, 2)
    return (
        is_hopper(q)
        and q.shape[1] == k.shape[1]
        and max(q.shape[3], v.shape[3]) <= 64
        and _tiles(q.shape[2]) <= _ONE_PASS_TILES
        and key_tiles >= 2
        and heads * key_tiles >= _ONE_PASS_FILL * slots
    )


def _one_pass(keys: _Pass, logsumexp: DeviceArray, out: Gradients[DeviceArray]) -> None:
    """See `kernels/flash_one_pass.cu`."""
    q = keys.q
    tiles, blocks = _tiles(q.shape[2]), min(math.prod(q.shape[:2]), q.backend.runtime.multiprocessors)
    size = SPARE_BYTES + (4 * tiles + 10) * _tile_bytes(q) + 2 * tiles * _NOTES_BYTES
    keys.params.grad_a, keys.params.grad_b = _operand(out.k), _operand(out.v)
    keys.touched += out[:3]
    block, arguments = _Block(1, 2, 1, size, helpers=2), (_operand(out.q), logsumexp)
    keys.launch("flash_one_pass", [tiles], block, (blocks, 1), *arguments, gemms=5, file="flash_one_pass")


def backward(
    g: DeviceArray,
    q: DeviceArray,
    k: DeviceArray,
    v: DeviceArray,
    scoring: Scoring[DeviceArray],
    kept: Attended[DeviceArray],
    out: Gradients[DeviceArray],
) -> None:
    operands = [q, k, v, kept.result, g]
    if out.mask is None and _suits_one_pass(q, k, v):
        _one_pass(_Pass(operands, scoring, keys=True), kept.logsumexp, out)
        return
    notes = arrays.empty(g, (*q.shape[:2], _tiles(q.shape[2]), _NOTES_BYTES), dtypes.uint8)

    def run(side: _Pass, kind: str, a: DeviceArray, b: DeviceArray, wanted: tuple[bool, bool], gemms: int) -> None:
        block, flags = side.block(kind), [kind == "keys", *wanted]
        side.params.grad_a, side.params.grad_b = _operand(a), _operand(b)
        side.launch("flash_backward", flags, block, (side.grid(block, a), 1), kept.logsumexp, notes, gemms=gemms)

    queries, keys = _Pass(operands, scoring), _Pass(operands, scoring, keys=True)
    run(queries, "queries", out.q, out.q, (True, False), 3)  # the two GEMMs that every pass repeats count once
    if _tiles(q.shape[3]) + _tiles(v.shape[3]) <= 4:
        run(keys, "keys", out.k, out.v, (True, True), 2)
    else:
        run(keys, "keys", out.k, out.v, (True, False), 1)
        run(keys, "keys", out.k, out.v, (False, True), 1)
    if out.mask is not None:
        _bias_gradient(queries, notes, out.mask)


def _bias_gradient(queries: _Pass, notes: DeviceArray, out: DeviceArray) -> None:
    (samples, heads, rows, keys), q = out.shape, queries.q
    if keys == 1:  # a softmax is blind to what all of a row's scores share
        arrays.assign(out, 0)
        return
    rows = rows if rows > 1 else min(q.shape[2], _SIDE)
    blocks = samples * heads * _tiles(rows) * _tiles(keys)
    sharers = math.prod(q.shape[:2]) * _tiles(q.shape[2]) * _tiles(keys) // blocks
    splits = max(min(sharers, 4 * q.backend.runtime.multiprocessors // blocks), 1)
    direct = (splits, rows) == (1, out.shape[2]) and arrays.is_contiguous(out)
    parts = out if direct else arrays.empty(out, (splits, samples, heads, rows, keys))
    arguments = (notes, parts, samples, heads, rows)
    queries.launch("flash_bias_gradient", [parts.dtype], queries.block("bias"), (blocks, splits), *arguments)
    if not direct:
        arrays.sum_to_shape(parts, out.shape, Destination(out))
