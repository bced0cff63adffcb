"""From a model to an .onnx file."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fastnn
from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import HostReadError, UserError
from fastnn.files import atomic
from fastnn.infer.onnx.graph import INPUT, Axes, Graph, Value
from fastnn.infer.onnx.ops import TRANSLATIONS
from fastnn.infer.onnx.sizes import NotGeneralError, Varying, record
from fastnn.infer.output import require_file_name
from fastnn.step.trace import Node, Program, is_symbolic
from fastnn.tasks import TASKS, Task
from fastnn.trainer.source import Trained
from fastnn.zoo.shapes import evaluating

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger("fastnn")

_ONE_FILE_BYTES = 1900 << 20  # a protocol buffer ends at 2 GiB
_INLINE_BYTES = 1024  # shapes and axes must stay in the graph, for shape inference
_AXIS_NAMES = {Varying(0, 1, 0, 0): "batch", Varying(0, 0, 1, 0): "length"}


class _OwnOutputs(nn.Module):
    """The model as the user's task calls it."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        self.model, self.criterion = model, task.criterion

    def forward(self, x: Tensor) -> Tensor:
        return self.criterion.outputs(self.model, {"input": x})


def export_onnx(trained: Trained, out: Path | str) -> None:
    """The graph takes inputs that are prepared already. How to prepare them is in its metadata."""
    out = Path(out)
    require_file_name(out, ".onnx")
    graph = Graph()
    task = trained.task()
    model = to_onnx(trained.model if task.criterion is task else _OwnOutputs(trained.model, task), trained.info, graph)
    metadata = {name: contents.decode() for name, contents in trained.preprocessor.files().items()}
    if trained.preprocessor.class_names:
        metadata["class_names"] = json.dumps(list(trained.preprocessor.class_names))
    if trained.thresholds:
        metadata["thresholds"] = json.dumps(trained.thresholds)
    graph.onnx.helper.set_model_props(model, metadata)
    large = sum(values.nbytes for values in graph.weights.values()) > _ONE_FILE_BYTES
    for tensor in model.graph.initializer if large else ():
        if len(tensor.raw_data) > _INLINE_BYTES:  # `save_model` would do this, but not while an earlier export is there
            graph.onnx.external_data_helper.set_external_data(tensor, f"{out.resolve().name}.data")
    with atomic(out.resolve()) as path:
        graph.onnx.save_model(model, path, "protobuf")
        graph.onnx.checker.check_model(path if large else model)  # by path, it takes only names in UTF-8
    if large:
        logger.info("The weights are too large for one file, and are in %s.data: keep the two together.", out)


def to_onnx(model: nn.Module, info: DataInfo, graph: Graph) -> "ModelProto":
    with evaluating(model):
        program, shape, free_length = _recorded(model, info)
    nodes = _needed(program)
    if missing := sorted({node.op.name for node in nodes} - TRANSLATIONS.keys()):
        raise UserError(f"the model cannot be exported: there is no ONNX form of the op {', '.join(missing)}")
    names = {tensor: name for name, tensor in [*model.named_parameters(), *model.named_buffers()]}
    (x,) = program.inputs
    values = {x: Value(INPUT, x.shape, x.dtype)}

    def value_of(operand: object) -> Any:
        if isinstance(operand, Tensor) and operand not in values:
            name = f"model.{names.get(operand, f'tensor-{len(values)}')}"
            graph.weights[name], values[operand] = operand.numpy(), Value(name, operand.shape, operand.dtype)
        return values[operand] if isinstance(operand, Tensor) else operand

    for node in nodes:
        first = Value("", node.outputs[0].shape, node.outputs[0].dtype)
        try:
            results = TRANSLATIONS[node.op.name](graph, node.op, first, *map(value_of, node.inputs))
        except NotImplementedError as reason:
            raise UserError(f"the model's {node.op.name} cannot be exported: {reason}") from None
        for output, name in zip(node.outputs, [results] if isinstance(results, str) else results, strict=True):
            values[output] = Value(name, output.shape, output.dtype)

    given: Axes = ["batch", "length"] if free_length else ["batch", *info.input_shape]
    axes = [_AXIS_NAMES.get(size) if isinstance(size, Varying) else size for size in shape]
    result = graph.model((x.dtype, given), value_of(program.outputs[0]), TASKS[info.task].exported_name, axes)
    result.producer_name, result.producer_version = "fastnn", fastnn.__version__
    return result


def _recorded(model: nn.Module, info: DataInfo) -> tuple[Program, list[int | Varying], bool]:
    try:
        if info.input_kind == "tokens":
            try:
                return *record(model, info, free_length=True), True
            except ValueError as reason:
                logger.info("The export takes exactly %d tokens. At other lengths: %s.", info.input_shape[0], reason)
        return *record(model, info, free_length=False), False
    except HostReadError as reason:
        raise UserError(f"the model cannot be exported: {reason}") from None
    except NotGeneralError as reason:
        raise UserError(f"the model cannot be exported for every batch size: {reason}") from None


def _needed(program: Program) -> list[Node]:
    """The nodes that the result depends on, and any that write in place."""
    wanted, nodes = set(program.outputs), []
    for node in reversed(program.nodes):
        if node.op.name == "assign" or not wanted.isdisjoint(node.outputs):
            wanted.update(value for value in node.inputs if is_symbolic(value))
            nodes.append(node)
    return nodes[::-1]
