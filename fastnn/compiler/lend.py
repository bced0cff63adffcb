"""Activations live in the gradient buffer until backward comes to write each gradient.

The last layers' activations die first, and the first layers' gradients are written last. So nearly all of that buffer
can be lent, and a step needs no more memory than if gradients were allocated as they are made.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fastnn.compiler import memory
from fastnn.compiler.graph import Buffer, Memory, Node, whole
from fastnn.compiler.plan import is_external
from fastnn.compiler.steps import CallStep, LoopStep, Step
from fastnn.core.arrays import gemm
from fastnn.core.backend import Array

_ALIGNMENT = 256  # bytes
_LEAST = 1 << 16  # bytes, of a buffer that is worth a place


@dataclass
class _Room:
    """Of the gradient buffer: free before the step `until`."""

    memory: Memory
    array: Array
    start: int
    end: int
    until: int


def lend(steps: Sequence[Step], bits: Collection[Node]) -> dict[Buffer, Array]:
    """Homes for some of the buffers that forward saves for backward. Call it after `plan`."""
    turn = next((place for place, step in enumerate(steps) if step.is_backward), 0)
    last_use = {buffer: place for place, step in enumerate(steps) for buffer in step.buffers}
    for step in reversed(steps):
        last_use.update((old, last_use[new]) for new, old in step.takes_over.items())
    made = [buffer for step in steps[:turn] for buffer in step.allocates if buffer not in bits]
    saved = sorted(
        (each for each in made if last_use[each] >= turn and each.nbytes >= _LEAST), key=last_use.__getitem__
    )
    rooms, homes = _rooms(steps), {}
    for buffer in saved:
        if (address := _place(rooms, buffer.nbytes, last_use[buffer])) is not None:
            room = next(
                each for each in rooms if each.memory.address <= address < each.memory.address + each.memory.nbytes
            )
            homes[buffer] = memory.reinterpreted(room.array, address - room.memory.address, buffer.size, buffer.dtype)
    for step in steps:
        step.allocates = [buffer for buffer in step.allocates if buffer not in homes]
    return homes


def _rooms(steps: Sequence[Step]) -> list[_Room]:
    """What is first touched by a write of all of it on the side stream, which comes after all earlier steps."""
    rooms: list[_Room] = []
    touched: dict[int, list[tuple[int, int]]] = {}
    for place, step in enumerate(steps):
        for buffer in filter(is_external, step.buffers):
            assert isinstance(buffer, Memory)
            start, end, earlier = buffer.address, buffer.address + buffer.nbytes, touched.setdefault(buffer.owner, [])
            if (
                buffer.array is not None
                and step.side
                and _overwrites(step, buffer)
                and not any(start < other_end and other < end for other, other_end in earlier)
            ):
                rooms.append(_Room(buffer, buffer.array, start, end, place))
            earlier.append((start, end))
    return sorted(rooms, key=lambda room: -room.start)


def _overwrites(step: Step, buffer: Buffer) -> bool:
    if isinstance(step, CallStep):
        if step.call.function is not gemm or (out := step.call.arguments.get("out")) is None:
            return False
        is_read = sum(source.buffer is buffer for source in step.sources) > 1
        return not is_read and not out.add and out.array.read == whole(buffer)
    is_read = any(source.buffer is buffer for source in step.sources)
    return isinstance(step, LoopStep) and not is_read and whole(buffer) in step.targets


def _place(rooms: list[_Room], size: int, last_use: int) -> int | None:
    """Takes `size` bytes from the top of a run of neighbouring rooms that all stay free past `last_use`."""
    run: list[_Room] = []
    for room in rooms:
        is_next = run and room.end == run[-1].start and room.memory.owner == run[-1].memory.owner
        run = [] if room.until <= last_use or room.start == room.end else [*run, room] if is_next else [room]
        if run and (address := (run[0].end - size) // _ALIGNMENT * _ALIGNMENT) >= room.start:
            for each in run:
                each.end = max(each.start, address) if each is room else each.start
            return address
    return None
