"""Recording: while a `KernelRecorder` is in force, arrays have layouts and no memory, and kernel calls become nodes.

Every op's forward and backward end in kernel calls, so this sees both directions, with no second autograd.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from fastnn.compiler import index as indices
from fastnn.compiler import memory, reductions
from fastnn.compiler.graph import (
    Buffer,
    Call,
    Concat,
    Draw,
    Graph,
    Map,
    Memory,
    Node,
    Operand,
    Origin,
    Pause,
    Read,
    Region,
    Span,
    Store,
    View,
    whole,
)
from fastnn.compiler.index import Index
from fastnn.compiler.probe import probe
from fastnn.core import arrays, dtypes, random, trees
from fastnn.core.arrays import IDENTITY, Destination, Reduction
from fastnn.core.backend import Array, Backend, Kernel, R, Shape, backend_of, memory_order
from fastnn.core.dtypes import DType
from fastnn.core.expression import Formula
from fastnn.core.modes import modes, using
from fastnn.core.random import Noise
from fastnn.core.strided import Slot, StridedArray
from fastnn.errors import HostReadError

_FIRST_ADDRESS = 1 << 40  # of the made-up ones: far from any real array's
_UNROLLED = 4  # the longest reduction that becomes a formula
_KERNEL_MODES = ("tf32", "deterministic", "explicit_convolution", "explicit_attention")

N = TypeVar("N", bound=Node)


class KernelRecorder:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.nodes: list[Node] = []

        self._contents: dict[Slot, Buffer] = {}
        self._externals: dict[tuple[int, int, DType], Memory] = {}
        self.before_each_run: list[Callable[[], None]] = []  # what the host must do, outside any graph
        self._on_side = False
        self._slots: set[Slot] = set()
        self._next_address = _FIRST_ADDRESS
        self._pause = self.add(Pause(None))

    def add(self, node: N) -> N:
        node.origin = Origin(modes.running_op, modes.source_line)
        node.side = self._on_side
        self.nodes.append(node)
        return node

    def empty(self, shape: Sequence[int], dtype: DType, misalignment: int = 0) -> StridedArray:
        shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
        slot = Slot(self._next_address + misalignment, math.prod(shape), dtype)
        self._next_address += arrays.round_up(slot.size * dtype.itemsize + 16, 512)
        self._slots.add(slot)
        return self.backend.array_type(self.backend, slot, slot.address, shape, dtype)

    def input(self, layout: memory.Layout) -> Array:
        """A stand-in for an array that each run is given, at the start or after the last `pause`."""
        offset, size = layout.extent
        flat = self.empty((size,), layout.dtype, (layout.misalignment - offset * layout.dtype.itemsize) % 16)
        buffer = self.add(Memory(size, layout.dtype, True, None, flat.pointer, flat.pointer))
        self._contents[_slot_of(flat)] = buffer
        self._pause.inputs.append(buffer)
        return memory.viewed(flat, offset, layout.shape, layout.strides)

    def pause(self, outputs: object) -> None:
        self._pause = self.add(Pause(trees.mapped(self.view, outputs, memory.ARRAYS)))

    def finish(self, outputs: object) -> Graph:
        self.pause(outputs)
        return Graph(self.backend, self.nodes)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        before, self._on_side = self._on_side, True
        try:
            yield
        finally:
            self._on_side = before

    def notify(self, callback: Callable[[], None], after: Array) -> None:
        """Have each run call `callback` once all that writes the array `after` is queued."""
        self.add(Call(Notice(callback), {"after": self.view(after)}))

    def call(self, kernel: Kernel[..., Any], arguments: dict[str, Any]) -> Any:
        if backend_of(next(iter(arguments.values()))) is not self.backend:
            raise HostReadError("it computes on two devices: make each tensor with device=x.device")
        if kernel is arrays.map_elements:
            return self._pointwise(**arguments)
        if kernel is arrays.reduce:
            return self._reduce(**arguments)
        if kernel is arrays.positions:
            return self._positions(**arguments)
        if kernel is arrays.gemm:  # what it returns is known without a probe
            a, b = arguments["a"], arguments["b"]
            out = arguments.get("out") or Destination(self.empty((*a.shape[:-1], b.shape[-1]), a.dtype))
            self._record_call(kernel, {**arguments, "out": out}, ("out",), {})
            return out.array
        if self.backend.device == "cpu" and "composite" in kernel.forms:
            result = kernel.forms["composite"](**arguments)
            if result is not NotImplemented:
                return result
        return self._opaque(kernel, arguments)

    # Arrays, as views of buffers.

    def view(self, array: Array) -> View:
        layout = memory.layout_of(array)
        if isinstance(slot := memory.owner_of(array), Slot):
            if slot not in self._slots:
                raise HostReadError("it keeps a tensor from one call for the next: use a buffer and copy_")
            if slot not in self._contents:
                self._give_memory(slot)
            return View(self._contents[slot], slot.offset_of(array), *layout[:2])
        offset, size = layout.extent
        key = (memory.address_of(array) - offset * array.dtype.itemsize, size, array.dtype)
        if key not in self._externals:
            flat = memory.flattened(array, offset, size)
            self._externals[key] = self.add(Memory(size, array.dtype, True, flat, id(slot), key[0]))
        return View(self._externals[key], offset, *layout[:2])

    def has_used(self, array: Array) -> bool:
        return any(each.owner == id(memory.owner_of(array)) for each in self._externals.values())

    def _give_memory(self, slot: Slot) -> None:
        """Make what `slot` holds writable in place."""
        value = self._contents.get(slot)
        if not isinstance(value, Memory):
            home = self._contents[slot] = self.add(Memory(slot.size, slot.dtype, owner=slot.address))
            if value is not None:
                self.add(Store(slot.size, whole(home), whole(value)))

    def _write(self, out: Array, at: Index, value: Buffer) -> None:
        """Put `value`, in its order, into the elements `at` of the memory that `out` is a view of."""
        slot = memory.owner_of(out)
        if isinstance(slot, Slot):
            old = self._contents.get(slot)
            if at == indices.identity(slot.size) and not (isinstance(old, Memory) and old.external):
                self._contents[slot] = value
                return
            if not isinstance(old, Memory) and (box := _box_of(at, slot.size)):
                self._contents[slot] = self.add(_overlaid(old, Region(box, whole(value)), slot))
                return
            self._give_memory(slot)
        self.add(Store(value.size, Read(self.view(out).buffer, at), whole(value)))

    def _offset_of(self, out: Array) -> int:
        slot = memory.owner_of(out)
        return slot.offset_of(out) if isinstance(slot, Slot) else memory.layout_of(out).extent[0]

    # The kernels that fuse.

    def _pointwise(
        self, anchor: Array, formula: Formula, operands: Sequence[arrays.Operand], dtype: DType, out: Array | None
    ) -> Array:
        operands = [operand.item() if isinstance(operand, np.generic) else operand for operand in operands]
        if not self.backend.can_fuse(formula):
            given = {"anchor": anchor, "formula": formula, "operands": tuple(operands), "dtype": dtype, "out": out}
            return self._opaque(arrays.map_elements, given)
        if out is None:
            shape, order = arrays.result_layout(operands)
            out = arrays.empty_in_order(anchor, shape, order, dtype)
        if not out.size:
            return out
        walk = _Walk(out)

        def described(operand: arrays.Operand) -> Operand:
            if isinstance(operand, Noise):
                strides = tuple(math.prod(operand.shape[axis + 1 :]) for axis in range(len(operand.shape)))
                return Draw(
                    operand.site, operand.per_sample, walk.index(random.skipped_by(operand), operand.shape, strides)
                )
            if arrays.is_scalar(operand):
                return operand
            view = self.view(operand)
            return Read(view.buffer, walk.index(view.offset, view.shape, view.strides))

        real = arrays.arithmetic_type(operands, out.dtype)
        value = self.add(Map(out.size, out.dtype, formula, tuple(map(described, operands)), real))
        self._write(out, walk.index(self._offset_of(out), *memory.layout_of(out)[:2]), value)
        return out

    def _positions(self, like: Array, count: int) -> Array:
        out = self.empty((count,), dtypes.int64)
        if count:
            self._contents[_slot_of(out)] = self.add(
                Map(count, out.dtype, IDENTITY, (indices.identity(count),), out.dtype)
            )
        return out

    def _reduce(self, x: Array, how: Reduction, axes: Shape, out: Destination | None = None) -> Array:
        for stage in reductions.stages(x.shape, memory_order(x), axes):
            x = self._reduce_once(x, how, stage)
        return x if out is None else arrays.store(out, arrays.reshape(x, out.array.shape))

    def _reduce_once(self, x: Array, how: Reduction, axes: Shape) -> Array:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        dtype = dtypes.accumulator(x.dtype) if how == "sum" else x.dtype
        result = arrays.empty_in_order(x, shape, memory_order(x), dtype)
        if x.size <= result.size:
            return arrays.assign(result, x if x.size else 0)
        if x.size <= _UNROLLED * result.size:  # as a formula, it fuses with whatever is around it
            places = itertools.product(*(range(size) if axis in axes else [None] for axis, size in enumerate(x.shape)))
            terms = [x[tuple(slice(None) if at is None else slice(at, at + 1) for at in place)] for place in places]
            return arrays.pointwise(reductions.unrolled(how, len(terms)), *terms, out=result)
        order, cube = reductions.as_cube(x.shape, memory_order(x), axes)
        source = self.view(x.transpose(order)).read
        self._contents[_slot_of(result)] = reductions.reduced(self.add, how, source, cube, dtype)
        return result

    # All others.

    def _opaque(self, kernel: Kernel[..., Any], arguments: dict[str, Any]) -> Any:
        written = tuple(name for name, value in arguments.items() if _is_written(kernel, name, value))
        with using(kernel_recorder=None):
            result, fresh = (
                (None, {}) if kernel.only_writes else probe(self.backend, kernel, arguments, written, self.empty)
            )
        if written or fresh:
            self._record_call(kernel, arguments, written, fresh)
        return result

    def _record_call(
        self, kernel: Kernel[..., R], arguments: dict[str, object], written: tuple[str, ...], fresh: dict[int, Array]
    ) -> None:
        for array in trees.leaves([arguments[name] for name in written], memory.ARRAYS):
            if isinstance(slot := memory.owner_of(array), Slot):
                self._give_memory(slot)
        results = {place: self.view(array) for place, array in fresh.items()}
        views = trees.mapped(self._argument, arguments, (*memory.ARRAYS, Noise))
        self.add(Call(kernel, views, written, results, {name: getattr(modes, name) for name in _KERNEL_MODES}))

    def _argument(self, value: Array | Noise) -> View | Noise:
        if not isinstance(value, Noise):
            return self.view(value)
        return replace(value, key=cast(Array, None), first=random.skipped_by(value))  # each run gives it a key


def _slot_of(stand_in: Array) -> Slot:
    return cast(Slot, memory.owner_of(stand_in))


def _is_written(kernel: Kernel[..., R], name: str, value: object) -> bool:
    return value is not None and (name == "out" or name in kernel.in_place or isinstance(value, Destination))


class Notice:
    """The function of a `Call` that only tells the host how far a run has come."""

    name = "notice"

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback

    def by_name(self, arguments: dict[str, object]) -> None:
        self.callback()


class _Walk:
    """The order in which a loop visits the elements of an array: forwards through its memory."""

    def __init__(self, out: Array) -> None:
        self.shape, self.order = out.shape, memory_order(out)
        self.backwards = [axis for axis, stride in enumerate(out.strides) if stride < 0]

    def index(self, offset: int, shape: Shape, strides: Shape) -> Index:
        """Of an array that broadcasts to that one."""
        lead = len(self.shape) - len(shape)
        if lead < 0 or any(size not in (1, full) for size, full in zip(shape, self.shape[lead:], strict=True)):
            raise ValueError(f"{shape} does not broadcast to {self.shape}")
        steps = [0] * lead + [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
        for axis in self.backwards:
            offset += (self.shape[axis] - 1) * steps[axis]
            steps[axis] *= -1
        sizes = tuple(self.shape[axis] for axis in self.order)
        return indices.strided(sizes, tuple(steps[axis] for axis in self.order), offset)


def _box_of(at: Index, size: int) -> tuple[Span, ...] | None:
    """The elements `at` as a box in some shape of `size` elements, if there is such a shape."""
    axes = [(stride, digit.size) for stride, digit in at.terms]
    axes = axes if axes and axes[0][0] == 1 else [(1, 1), *axes]
    box = []
    for (stride, extent), (above, _) in zip(axes, [*axes[1:], (arrays.round_up(size, axes[-1][0]), 0)], strict=True):
        span = Span(stride, above // stride, at.offset % above // stride, extent)
        if above % stride or span.start + extent > span.size:
            return None
        box.append(span)
    return tuple(reversed(box))


def _overlaid(old: Buffer | None, region: Region, slot: Slot) -> Concat:
    if isinstance(old, Concat) and all(map(region.avoids, old.regions)):
        concat = Concat(slot.size, slot.dtype, (*old.regions, region), old.background)
    else:
        concat = Concat(slot.size, slot.dtype, (region,), None if old is None else whole(old))
    if concat.is_tiled:
        concat.background = None
    return concat
