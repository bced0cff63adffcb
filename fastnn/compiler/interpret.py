"""A loop's meaning, in NumPy: the oracle for the targets, and for the passes that made the loop."""

import numpy as np

from fastnn.compiler.fuse import Level, Space
from fastnn.compiler.graph import Guard
from fastnn.compiler.loop import Access, Instruction, Loop, LoopArguments
from fastnn.core.expression import PRIMITIVES

_AXES = {Level.ELEMENT: (), Level.ROW: (2,), Level.COLUMN: (1,), Level.TOTAL: (0, 1, 2)}


def interpret(loop: Loop, arguments: LoopArguments[np.ndarray]) -> None:
    positions = _positions(loop.space)
    values: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for instruction in loop.instructions:
            operands = [values[operand] for operand in instruction.operands]
            value = _evaluate(instruction, operands, positions, arguments)
            values.append(np.broadcast_to(np.asarray(value).astype(instruction.dtype), positions.shape))
        for access, value, _, _ in loop.outputs:
            array = arguments.arrays[access.array]
            if access.is_bits:
                array[...] = np.packbits(values[value], bitorder="little")
            else:
                array[arguments.offsets[access.array] + access.at.at(positions)] = values[value]


def _positions(space: Space) -> np.ndarray:
    return np.arange(space.size).reshape(space.outer, -1, space.columns or space.size // space.outer)


def _passes(guards: tuple[Guard, ...], positions: np.ndarray) -> np.ndarray:
    passes = np.ones(positions.shape, bool)
    for index, low, high in guards:
        passes &= (low <= index.at(positions)) & (index.at(positions) < high)
    return passes


def _load(access: Access, positions: np.ndarray, arguments: LoopArguments[np.ndarray]) -> np.ndarray:
    array, passes = arguments.arrays[access.array], _passes(access.guards, positions)
    places = np.where(passes, arguments.offsets[access.array] + access.at.at(positions), 0)
    assert places.min() >= 0, "NumPy would wrap it round"
    return np.where(passes, (np.unpackbits(array, bitorder="little") if access.is_bits else array)[places], 0)


def _evaluate(
    instruction: Instruction, operands: list[np.ndarray], positions: np.ndarray, arguments: LoopArguments[np.ndarray]
) -> object:
    op, dtype, _, detail = instruction
    match op:
        case "load":
            return _load(detail, positions, arguments)
        case "draw":
            return arguments.noises[detail[0]].at(detail[1].at(positions))
        case "index":
            return detail.at(positions)
        case "inside":
            return _passes(detail, positions)
        case "constant" | "scalar":
            return detail if op == "constant" else arguments.scalars[detail]
        case "convert" | "round":
            return operands[0].astype(detail or dtype)
        case "reduce":
            terms = operands[0].astype(np.float64) if dtype.kind == "f" else operands[0]
            return getattr(terms, detail[0])(_AXES[detail[1]], keepdims=True)
    return (detail.numpy if op == "formula" else PRIMITIVES[op].numpy)(*operands)
