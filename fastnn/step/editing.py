"""A recorded op list as a graph that rules can rewrite."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fastnn.core.modes import using
from fastnn.core.op import Op
from fastnn.core.tensor import Tensor
from fastnn.ops.batch_norm import BatchNorm
from fastnn.ops.convert import Assign
from fastnn.step.trace import Node, Program, Recorder


class OpGraph:
    """It knows who makes and who reads each value."""

    def __init__(self, program: Program) -> None:
        self.program, self.results = program, set(program.outputs)
        self.place = {node: place for place, node in enumerate(program.nodes)}
        self.maker = {value: node for node in program.nodes for value in node.outputs}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in program.nodes:
            for value in node.inputs:
                if isinstance(value, Tensor):
                    self.readers[value].append(node)
        self._writes = [place for node, place in self.place.items() if isinstance(node.op, Assign)]
        self._replacements: dict[Node, list[Node]] = {}

    def is_untouched(self, node: Node) -> bool:
        return node not in self._replacements

    def readers_of(self, value: Tensor) -> list[Node] | None:
        """None if it is a result of the program too."""
        return None if value in self.results else self.readers[value]

    def after(self, node: Node, *kinds: type[Op]) -> Any:
        """The only reader of `node`'s result, if it is one of `kinds`."""
        readers = self.readers_of(node.outputs[0]) or []
        return readers[0] if len(readers) == 1 and type(readers[0].op) in kinds else None

    def before(self, value: object, *kinds: type[Op], readers: int = 1) -> Any:
        """What made `value`, if it is one of `kinds` and `value` has just so many readers."""
        if not isinstance(value, Tensor):
            return None
        node = self.maker.get(value)
        return node if node and type(node.op) in kinds and len(self.readers_of(value) or []) == readers else None

    def can_merge(self, old: Sequence[Node]) -> bool:
        """Not if they ran in different modes, or anything between them writes in place."""
        first, last = min(map(self.place.__getitem__, old)), max(map(self.place.__getitem__, old))
        statistics = {node.inputs[3] for node in old if isinstance(node.op, BatchNorm)} - {None}
        sharing = [reader for value in statistics for reader in self.readers[value] if reader not in old]
        return (
            all(map(self.is_untouched, old))
            and len({(node.grad_enabled, node.half) for node in old}) == 1
            and not any(first < place < last for place in (*self._writes, *map(self.place.__getitem__, sharing)))
        )

    def merge(self, old: Sequence[Node], at: Node, *new: Node) -> None:
        """Put `new` where `at` is, and drop `old`, unless that could change a result."""
        if self.can_merge(old):
            made = {value for node in new for value in node.outputs}
            gone = [each for node in sorted(old, key=self.place.__getitem__) for each in (*node.replaces, node)]
            new[0].replaces = [_without_effects(node) for node in gone if node.outputs[0] not in made]
            self._replacements.update({**{node: [] for node in old}, at: list(new)})

    def merge_as(self, old: Sequence[Node], at: Node, build: Callable[[], Tensor]) -> None:
        """The same, with the ops that `build` calls. The last of them makes `at`'s result."""
        with using(recorder=(recorder := Recorder()), grad_enabled=at.grad_enabled, half=at.half):
            result = build()
        assert recorder.nodes[-1].outputs[0] is result
        assert (result.shape, result.dtype) == (at.outputs[0].shape, at.outputs[0].dtype)
        recorder.nodes[-1].outputs = at.outputs
        self.merge(old, at, *(replace(node, line=at.line) for node in recorder.nodes))

    def rewritten(self) -> Program:
        nodes = [each for node in self.program.nodes for each in self._replacements.get(node, [node])]
        return Program(self.program.inputs, nodes, self.program.outputs)


def _without_effects(node: Node) -> Node:
    if not (isinstance(node.op, BatchNorm) and node.op.training):
        return node
    twin = copy.copy(node)
    twin.inputs = [*node.inputs[:3], None, None]
    return twin
