"""An ONNX graph as it is being written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.infer.onnx.sizes import Varying
from fastnn.optional import require

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

OPSET, IR_VERSION = 18, 8
INPUT = "input"

Axes = Sequence[int | str | None]  # a size, the name of one that is free, or unknown


@dataclass(frozen=True)
class Value:
    """A tensor in the graph. Its shape is that of one recording, so its batch and length say nothing."""

    name: str
    shape: Shape
    dtype: dtypes.DType


Operand = Value | Varying | float  # what an op may be given


class Graph:
    def __init__(self) -> None:
        self.onnx = require("onnx", "export --format onnx")
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, np.ndarray] = {}
        self._shared: dict[object, str] = {}

    def add(self, kind: str, *inputs: Value | str | None, **attributes: object) -> str:
        """Append a node, and return its result's name."""
        names = [each.name if isinstance(each, Value) else each or "" for each in inputs]
        result = f"{kind}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, names, [result], **attributes))
        return result

    def next_result(self) -> str:
        """The name of one more result of the last node."""
        results = self.nodes[-1].output
        results.append(f"{results[0]}_{len(results)}")
        return results[-1]

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> str:
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = f"constant_{len(self._shared)}"
            self.weights[self._shared[key]] = array
        return self._shared[key]

    def type_of(self, dtype: dtypes.DType) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(dtype)

    def cast(self, value: Operand, dtype: dtypes.DType) -> str:
        """A tensor, a number or a size, as a tensor of `dtype`."""
        if isinstance(value, Varying):
            value = Value(self.add("Squeeze", self._size(value)), (), dtypes.int64)
        if not isinstance(value, Value):
            return self.constant(value, dtype)
        return value.name if value.dtype == dtype else self.add("Cast", value, to=self.type_of(dtype))

    def ints(self, *numbers: int | Varying) -> str:
        """A vector, such as a shape."""
        if not any(isinstance(each, Varying) for each in numbers):
            return self.constant(numbers, np.int64)
        parts = [self._size(each) if isinstance(each, Varying) else self.ints(each) for each in numbers]
        return self.add("Concat", *parts, axis=0)

    def _size(self, size: Varying) -> str:
        if size not in self._shared:
            terms = [self.ints(size.constant)]
            for factor, axes in zip(size[1:], ([0], [1], [0, 1]), strict=True):
                if factor:
                    sizes = self.add("Shape", INPUT, start=axes[0], end=axes[-1] + 1)
                    terms.append(self.add("Mul", self.add("ReduceProd", sizes), self.ints(factor)))
            self._shared[size] = self.add("ReduceSum", self.add("Concat", *terms, axis=0))
        return self._shared[size]

    def count_along(self, x: Value | str, axis: int) -> str:
        """0, 1, 2, ... for as long as that axis of `x` is."""
        length = self.add("Gather", self.add("Shape", x), self.constant(axis, np.int64))
        return self.add("Range", self.constant(0, np.int64), length, self.constant(1, np.int64))

    def model(self, given: tuple[dtypes.DType, Axes], result: Value, name: str, shape: Axes) -> "ModelProto":
        """With `given` as its input's dtype and shape, and `result` as its output."""
        helper = self.onnx.helper
        graph = helper.make_graph(
            [*self.nodes, helper.make_node("Identity", [result.name], [name])],
            "fastnn",
            [helper.make_tensor_value_info(INPUT, self.type_of(given[0]), given[1])],
            [helper.make_tensor_value_info(name, self.type_of(result.dtype), shape)],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        read = {each for node in graph.node for each in node.input}
        for key, values in self.weights.items():  # one at a time, since one message holds at most 2 GiB
            if key in read:
                model.graph.initializer.add().CopyFrom(self.onnx.numpy_helper.from_array(values, key))
        return model
