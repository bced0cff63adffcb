"""What the recorded graph says of a model's parameters: how deep each lies, and which are its heads."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from fastnn.core.op import Op
from fastnn.core.tensor import Tensor

_LAYER_OPS = ("linear", "matmul", "addmm", "conv2d", "conv_transpose2d")


class Call(Protocol):
    op: Op
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]


class Recording(Protocol):
    @property
    def inputs(self) -> Sequence[Tensor]: ...
    @property
    def nodes(self) -> Sequence[Call]: ...
    @property
    def outputs(self) -> Sequence[Tensor]: ...


class Structure(NamedTuple):
    order: list[str]  # all the parameters' names, by their first use
    heads: set[str]  # the weights of the layers that no other layer follows


def declared_structure(named: Mapping[str, Tensor]) -> Structure:
    """For a model that cannot be recorded."""
    last_layer = list(named)[-1].rpartition(".")[0]
    return Structure(list(named), {name for name in named if name.rpartition(".")[0] == last_layer})


def recorded_structure(named: Mapping[str, Tensor], recording: Recording) -> Structure:
    # A value that no input reaches is a weight, made from parameters. Any other has the layers that it last passed.
    made_from: dict[Tensor, frozenset[str]] = {parameter: frozenset([name]) for name, parameter in named.items()}
    last_layers: dict[Tensor, frozenset[str]] = dict.fromkeys(recording.inputs, frozenset())
    used: list[str] = []
    for call in recording.nodes:
        tensors = [each for each in call.inputs if isinstance(each, Tensor)]
        weights = _union(made_from, tensors)
        if not any(each in last_layers for each in tensors):
            made_from |= dict.fromkeys(call.outputs, weights)
            continue
        used += sorted(weights)
        is_layer = weights and call.op.name in _LAYER_OPS
        last_layers |= dict.fromkeys(call.outputs, weights if is_layer else _union(last_layers, tensors))
    return Structure(list(dict.fromkeys([*used, *named])), set(_union(last_layers, recording.outputs)))


def _union(names: Mapping[Tensor, frozenset[str]], tensors: Iterable[Tensor]) -> frozenset[str]:
    return frozenset().union(*(names.get(each, ()) for each in tensors))


def layers_above(named: Mapping[str, Tensor], order: Sequence[str]) -> dict[str, int]:
    """For each parameter, how many layers lie between it and the output, counted as BEiT and MAE do.

    A layer is a numbered block, such as `blocks.3`. What comes before the first block is one more, as is what comes
    after the last; what lies between two joins the later. With no numbered blocks, each module with a matrix is one.
    """
    blocks = _numbered_blocks(order) or {name: name.rpartition(".")[0] or name for name in order}
    with_matrix = {block for name, block in blocks.items() if named[name].ndim > 1}
    numbers = {
        block: n for n, block in enumerate(dict.fromkeys(blocks[x] for x in order if blocks.get(x) in with_matrix))
    }
    depths, reached = {}, -1
    for name in order:
        if name in blocks:  # a norm that stands by itself joins the layer before it
            depths[name] = numbers.get(blocks[name], max(reached, 0))
            reached = max(reached, depths[name])
        else:
            depths[name] = reached + 1 if reached >= 0 else -1
    top = max(depths.values())
    return {name: top - depth for name, depth in depths.items()}


def _numbered_blocks(names: Sequence[str]) -> dict[str, str]:
    """Up to the first number in each name, or up to a later one that counts the equal blocks of a stage."""
    cuts = {name: [found.end() for found in re.finditer(r"(?<![^.])\d+(?=\.)", name)] for name in names}
    members: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in names:
        for cut in cuts[name]:
            members[name[:cut].rpartition(".")[0]][name[:cut]].add(name[cut:].rpartition(".")[0])

    def is_block(prefix: str) -> bool:
        siblings = members[prefix.rpartition(".")[0]]
        return len(siblings[prefix]) > 1 and all(each == siblings[prefix] for each in siblings.values())

    return {
        name: next(itertools.chain(filter(is_block, (name[:cut] for cut in ends[::-1])), [name[: ends[0]]]))
        for name, ends in cuts.items()
        if ends
    }
