"""Which linear layers of a training step run in FP8."""

import logging
from collections import Counter
from dataclasses import replace

from fastnn.core import dtypes, fp8
from fastnn.core.tensor import Tensor
from fastnn.ops.cross_entropy import LinearCrossEntropy
from fastnn.ops.fp8_linear import Fp8Linear
from fastnn.ops.joined_linear import JoinedLinear
from fastnn.ops.matmul import Linear
from fastnn.step.trace import Node, Program

logger = logging.getLogger("fastnn")

# Multiply-adds of a GEMM for each element of its three matrices. Below this, converting them costs what FP8 saves.
LEAST_INTENSITY = 640

_LINEAR = (Linear, JoinedLinear, LinearCrossEntropy)


def use_fp8(program: Program, report: bool) -> Program:
    reasons = {node: _reason_against(node) for node in program.nodes if isinstance(node.op, _LINEAR)}
    reasons.update(dict.fromkeys(_heads(program), "in the head"))
    nodes = [replace(node, op=Fp8Linear()) if reasons.get(node) == "" else node for node in program.nodes]
    if report:
        _report(Counter(reason for node, reason in reasons.items() for _ in _weights(node)))
    return Program(program.inputs, nodes, program.outputs)


def _report(counts: Counter[str]) -> None:
    others = ", ".join(f"{count} {reason}" for reason, count in counts.items() if reason)
    line = f"precision: {counts['']} of {counts.total()} linear layers train in FP8. The rest stay in bf16: {others}."
    logger.log(logging.INFO if counts[""] else logging.WARNING, line.replace(": .", "."))


def _weights(node: Node) -> list[Tensor]:
    return list(node.inputs[1::2]) if isinstance(node.op, JoinedLinear) else [node.inputs[1]]


def _reason_against(node: Node) -> str:
    """Empty if there is none."""
    x, widths = node.inputs[0], [len(weight) for weight in _weights(node)]
    inner, outputs = x.shape[-1], sum(widths)
    if node.half != dtypes.bfloat16 or node.outputs[0].dtype != dtypes.bfloat16 or not node.grad_enabled:
        return "under no_grad or an autocast of the model's own"
    if x.numel() * outputs <= LEAST_INTENSITY * (x.numel() + inner * outputs + x.numel() // max(inner, 1) * outputs):
        return "too small to gain at this batch size"
    if any(width % fp8.MULTIPLE for width in (inner, *widths)):
        return f"with a width that is not a multiple of {fp8.MULTIPLE}"
    return ""


def _heads(program: Program) -> list[Node]:
    """The linear layers that lead to no other. Their rounding would go straight into the loss."""
    leading: set[Tensor] = set()
    heads = []
    for node in reversed(program.nodes):
        leads, is_linear = not leading.isdisjoint(node.outputs), isinstance(node.op, _LINEAR)
        if is_linear and not leads:
            heads.append(node)
        if is_linear or leads:
            leading.update(value for value in node.inputs if isinstance(value, Tensor))
    return heads
