"""Each op in ONNX. A translation takes the graph, the op, its (first) result and its inputs."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from fastnn.core import dtypes
from fastnn.core.op import Op, Spec
from fastnn.infer.onnx import pointwise
from fastnn.infer.onnx.graph import Graph, Operand, Value
from fastnn.infer.onnx.sizes import Varying
from fastnn.ops.attention import Attention
from fastnn.ops.batch_norm import BatchNorm
from fastnn.ops.conv import Conv2d, Fold, Unfold
from fastnn.ops.conv_transpose import ConvTranspose2d
from fastnn.ops.create import Arange
from fastnn.ops.depthwise import DepthwiseConv2d
from fastnn.ops.index import Overwrite
from fastnn.ops.layer_norm import LayerNorm
from fastnn.ops.matmul import AddMatmul, Linear
from fastnn.ops.pool import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from fastnn.ops.recurrent import Gru, Lstm, Rnn
from fastnn.ops.reduce import Reduce
from fastnn.ops.resample import Resample
from fastnn.ops.rotary import Rotary
from fastnn.ops.scatter import Scatter
from fastnn.ops.shape import Slice
from fastnn.ops.sort import Argsort
from fastnn.ops.window import Window

Names = str | tuple[str, ...]  # of an op's results
Translation = Callable[..., Names]
TRANSLATIONS: dict[str, Translation] = {name: pointwise.translator(each) for name, each in pointwise.FORMULAS.items()}
T = TypeVar("T", bound=Translation)
_END = np.iinfo(np.int64).max


def translates(*names: str) -> Callable[[T], T]:
    def register(function: T) -> T:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


_ONE_LINERS: dict[str, Any] = {
    "reshape": lambda g, op, out, x: g.add("Reshape", x, g.ints(*op.shape), allowzero=1),
    "permute": lambda g, op, out, x: g.add("Transpose", x, perm=op.order),
    "expand": lambda g, op, out, x: g.add("Expand", x, g.ints(*op.shape)),
    "cat": lambda g, op, out, *parts: g.add("Concat", *(g.cast(each, out.dtype) for each in parts), axis=op.axis),
    "cast": lambda g, op, out, x: g.cast(x, op.dtype),
    "detach": lambda g, op, out, x: x.name,
    "copy": lambda g, op, out, x: x.name,
    "pad": lambda g, op, out, x: g.add(
        "Pad", x, g.ints(*sum(zip(*op.amounts, strict=True), ())), g.cast(op.value, x.dtype)
    ),
    "matmul": lambda g, op, out, a, b: g.add("MatMul", a, b),
    "softmax": lambda g, op, out, x: g.add("Softmax", x, axis=-1),
    "log_softmax": lambda g, op, out, x: g.add("LogSoftmax", x, axis=-1),
    "embedding": lambda g, op, out, ids, table: g.add("Gather", table, g.cast(ids, dtypes.int64)),
    "index_select": lambda g, op, out, x, ids: g.add("Gather", x, g.cast(ids, dtypes.int64), axis=op.axis),
    "gather": lambda g, op, out, x, ids: g.add("GatherElements", x, g.cast(ids, dtypes.int64), axis=op.axis),
    "cumsum": lambda g, op, out, x: g.add("CumSum", g.cast(x, out.dtype), g.constant(op.axis, np.int64)),
    "full": lambda g, op, out, anchor: g.add("Expand", g.cast(op.value, op.dtype), g.ints(*op.shape)),
}
TRANSLATIONS.update(_ONE_LINERS)


@translates("resample")
def _resample(g: Graph, op: Resample, out: Value, x: Value, sources: Value, weights: Value, *unused: Value) -> str:
    taps = g.add("Gather", x, g.cast(sources, dtypes.int64), axis=op.axis)
    scales = g.add("Reshape", g.cast(weights, x.dtype), g.ints(*weights.shape, *[1] * (len(x.shape) - op.axis - 1)))
    return g.add("ReduceSum", g.add("Mul", taps, scales), g.ints(op.axis + 1), keepdims=0)


@translates("arange")
def _arange(g: Graph, op: Arange, out: Value, anchor: None) -> str:
    exact = dtypes.float64 if float in (type(op.start), type(op.step)) else dtypes.int64
    line = g.add("Range", g.constant(0, exact), g.cast(op.shape[0], exact), g.constant(1, exact))
    line = g.add("Add", g.cast(op.start, exact), g.add("Mul", line, g.cast(op.step, exact)))
    return g.cast(Value(line, out.shape, exact), out.dtype)


@translates("slice")
def _slice(g: Graph, op: Slice | Overwrite, out: Value, x: Value) -> str:
    index = list(op.index)
    if ... in index:
        at, used = index.index(...), sum(part is not None for part in index) - 1
        index[at : at + 1] = [slice(None)] * (len(x.shape) - used)
    name, axis = x.name, 0
    for part in index:
        if part is None:
            name = g.add("Unsqueeze", name, g.ints(axis))
        elif not isinstance(part, slice):
            name = g.add("Gather", name, g.cast(cast(Operand, part), dtypes.int64), axis=axis)
            continue
        elif part != slice(None):
            step = 1 if part.step is None else part.step
            whole = (0, _END) if isinstance(step, Varying) or step > 0 else (-1, -_END)
            start, stop = (
                default if each is None else each for each, default in zip((part.start, part.stop), whole, strict=True)
            )
            name = g.add("Slice", name, g.ints(start), g.ints(stop), g.ints(axis), g.ints(step))
        axis += 1
    return name


@translates("overwrite")
def _overwrite(g: Graph, op: Overwrite, out: Value, x: Value, values: Operand) -> str:
    flat, line = g.add("Reshape", x, g.ints(-1)), g.ints(-1)
    numbered = g.add("Reshape", g.count_along(flat, 0), g.add("Shape", x))
    places = _slice(g, op, out, Value(numbered, x.shape, dtypes.int64))
    spread = g.add("Expand", g.cast(values, x.dtype), g.add("Shape", places))
    written = g.add("ScatterElements", flat, g.add("Reshape", places, line), g.add("Reshape", spread, line))
    return g.add("Reshape", written, g.add("Shape", x))


@translates("scatter")
def _scatter(g: Graph, op: Scatter, out: Value, x: Value, index: Value, values: Value) -> str:
    reduction = {"replace": "none", "sum": "add"}.get(op.how, op.how)
    places = g.cast(index, dtypes.int64)
    return g.add("ScatterElements", x, places, g.cast(values, x.dtype), axis=op.axis, reduction=reduction)


@translates("argsort")
def _argsort(g: Graph, op: Argsort, out: Value, x: Value) -> str:
    """TopK keeps ties in their order, as we do."""
    keys = g.cast(x, x.dtype if dtypes.is_float(x.dtype) else dtypes.int64)
    g.add("TopK", keys, g.add("Shape", x, start=-1), largest=int(op.descending))
    return g.next_result()


@translates("remainder", "floor_divide")
def _divide(g: Graph, op: Op, out: Value, dividend: Operand, divisor: Operand) -> str:
    """Both round the quotient down, as Mod does only for integers."""
    x, y, is_float = g.cast(dividend, out.dtype), g.cast(divisor, out.dtype), dtypes.is_float(out.dtype)
    left = g.add("Mod", x, y, fmod=int(is_float))
    if is_float:
        crosses = g.add("Less", g.add("Mul", g.add("Sign", left), y), g.constant(0, out.dtype))
        left = g.add("Where", crosses, g.add("Add", left, y), left)
    if op.name == "remainder":
        return left
    quotient = g.add("Div", g.add("Sub", x, left), y)
    return g.add("Round", quotient) if is_float else quotient


@translates("lstm", "gru", "rnn")
def _recurrent(
    g: Graph, op: Lstm | Gru | Rnn, out: Value, gates: Value, weight: Value, hidden: Value, *more: Value | None
) -> Names:
    """Our gates hold the input's matmul already, so ONNX's input weight only puts them in its own order."""
    last, active = more[0], more[-1]  # the fourth input is an LSTM's cell state, or a GRU's bias
    blocks = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}[op.name]
    width, first = out.shape[2], g.ints(0)
    order = np.arange(len(blocks) * width).reshape(-1, width)[blocks].ravel()

    def reordered(values: Value) -> str:
        return g.add("Unsqueeze", g.add("Gather", values, g.constant(order, np.int64)), first)

    steps, lengths, taken = gates.name, None, None
    if active:  # ONNX wants each sample's active steps first, and their number
        flags = g.cast(active, dtypes.int64)
        g.add("TopK", flags, g.add("Shape", flags, end=1), axis=0)
        steps = _at_steps(g, steps, g.next_result(), len(order))
        taken = g.add("CumSum", flags, g.constant(0, np.int64))
        lengths = g.add("Cast", g.add("Gather", taken, g.constant(-1, np.int64)), to=g.type_of(dtypes.int32))
    shared = [steps, g.constant(np.eye(len(order))[None, order], out.dtype), reordered(weight)]
    start, cell = g.add("Unsqueeze", hidden, first), None
    if isinstance(op, Rnn):
        activation = "Relu" if op.relu else "Tanh"
        states = g.add("RNN", *shared, None, lengths, start, hidden_size=width, activations=[activation])
    elif isinstance(op, Gru):
        bias = g.add("Pad", reordered(last), g.ints(0, len(order), 0, 0)) if last else None
        states = g.add("GRU", *shared, bias, lengths, start, hidden_size=width, linear_before_reset=1)
    else:
        states = g.add("LSTM", *shared, None, lengths, start, g.add("Unsqueeze", last, first), hidden_size=width)
        _, cell = g.next_result(), g.next_result()
    states = g.add("Squeeze", states, g.ints(1))
    if taken:  # a step that is not active repeats the state before it
        states = _at_steps(g, g.add("Concat", start, states, axis=0), taken, width)
    return (states, g.add("Squeeze", cell, first)) if cell else states


def _at_steps(g: Graph, x: str, steps: str, width: int) -> str:
    """From (steps, batch, width), the rows that the (steps, batch) numbers name."""
    return g.add("GatherElements", x, g.add("Expand", g.add("Unsqueeze", steps, g.ints(2)), g.ints(1, 1, width)))


@translates("sum", "mean", "amax", "amin", "max", "min")
def _reduce(g: Graph, op: Reduce, out: Value, x: Value) -> Names:
    kind, keep = op.name.removeprefix("a").title(), int(op.keepdim)
    reduced = g.add(f"Reduce{kind}", g.cast(x, out.dtype), g.ints(*op.axes), keepdims=keep, noop_with_empty_axes=1)
    if op.name in ("max", "min"):
        return reduced, g.add(f"Arg{kind}", x, axis=op.axes[0], keepdims=keep)
    return reduced


@translates("linear")
def _linear(g: Graph, op: Linear, out: Value, x: Value, weight: Value, bias: Value | None) -> str:
    matmul = g.add("MatMul", x, g.add("Transpose", weight))
    return g.add("Add", matmul, bias) if bias else matmul


@translates("addmm")
def _addmm(g: Graph, op: AddMatmul, out: Value, base: Value, a: Value, b: Value) -> str:
    matmul = g.add("Mul", g.add("MatMul", a, b), g.constant(op.alpha, out.dtype))
    return g.add("Add", matmul, g.add("Mul", base, g.constant(op.beta, out.dtype))) if op.beta else matmul


def _sliding(window: Window) -> dict[str, tuple[int, ...]]:
    return {"kernel_shape": window.size, "strides": window.stride, "pads": window.padding * 2}


@translates("conv2d", "depthwise_conv2d")
def _conv(g: Graph, op: Conv2d | DepthwiseConv2d, out: Value, *inputs: Value | None) -> str:
    given = [each for each in inputs if each]
    return g.add("Conv", *given, group=op.groups, dilations=op.window.dilation, **_sliding(op.window))


@translates("conv_transpose2d")
def _conv_transpose(g: Graph, op: ConvTranspose2d, out: Value, *inputs: Value | None) -> str:
    settings = {"group": op.groups, "dilations": op.window.dilation, "output_padding": op.output_padding}
    return g.add("ConvTranspose", *(each for each in inputs if each), **settings, **_sliding(op.window))


@translates("unfold")
def _unfold(g: Graph, op: Unfold, out: Value, x: Value) -> str:
    """A convolution of each channel with one filter for each tap."""
    window, channels = op.window, x.shape[1]
    filters = g.constant(np.tile(np.eye(window.taps), (channels, 1)).reshape(-1, 1, *window.size), out.dtype)
    patches = g.add("Conv", x, filters, group=channels, dilations=window.dilation, **_sliding(window))
    return g.add("Reshape", patches, g.ints(0, 0, -1))


@translates("fold")
def _fold(g: Graph, op: Fold, out: Value, columns: Value) -> str:
    window = op.window
    settings = {"dilations": window.dilation, "strides": window.stride, "pads": window.padding * 2}
    return g.add("Col2Im", columns, g.ints(*op.size), g.ints(*window.size), **settings)


@translates("max_pool2d")
def _max_pool(g: Graph, op: MaxPool2d, out: Value, x: Value) -> str:
    return g.add("MaxPool", x, dilations=op.window.dilation, **_sliding(op.window))


@translates("avg_pool2d")
def _avg_pool(g: Graph, op: AvgPool2d, out: Value, x: Value) -> str:
    return g.add("AveragePool", x, count_include_pad=int(op.count_include_pad), **_sliding(op.window))


@translates("adaptive_avg_pool2d")
def _adaptive_avg_pool(g: Graph, op: AdaptiveAvgPool2d, out: Value, x: Value) -> str:
    if op.output == (1, 1):
        return g.add("GlobalAveragePool", x)

    def averaging(inputs: int, outputs: int) -> np.ndarray:
        row, column = np.ogrid[:outputs, :inputs]
        inside = (column >= row * inputs // outputs) & (column * outputs < (row + 1) * inputs)
        return inside / inside.sum(1, keepdims=True)

    down, across = (averaging(*sizes) for sizes in zip(x.shape[2:], op.output, strict=True))
    return g.add("MatMul", g.add("MatMul", g.constant(down, out.dtype), x), g.constant(across.T, out.dtype))


@translates("batch_norm")
def _batch_norm(g: Graph, op: BatchNorm, out: Value, x: Value, *per_channel: Value | None) -> str:
    if op.training:
        raise NotImplementedError("it keeps no running statistics, so each result depends on the rest of the batch")
    weight, bias, mean, variance = per_channel
    ones, zeros = (g.constant(np.full(x.shape[1], each), out.dtype) for each in (1, 0))
    return g.add("BatchNormalization", x, weight or ones, bias or zeros, mean, variance, epsilon=float(op.eps))


@translates("layer_norm")
def _layer_norm(g: Graph, op: LayerNorm, out: Value, x: Value, weight: Value | None, bias: Value | None) -> str:
    scale = weight or g.constant(np.ones(x.shape[-1]), out.dtype)
    if op.centered:
        return g.add("LayerNormalization", x, scale, *([bias] if bias else []), epsilon=float(op.eps))
    mean_square = g.add("ReduceMean", g.add("Mul", x, x), g.ints(-1))
    normal = g.add("Div", x, g.add("Sqrt", g.add("Add", mean_square, g.constant(op.eps, out.dtype))))
    return g.add("Add", g.add("Mul", normal, scale), bias) if bias else g.add("Mul", normal, scale)


@translates("group_norm")
def _group_norm(g: Graph, op: Any, out: Value, x: Value, weight: Value | None, bias: Value | None) -> str:
    grouped, per_channel = g.add("Reshape", x, g.ints(0, op.groups, -1)), g.ints(-1, *[1] * (len(x.shape) - 2))
    scale, shift = g.constant(np.ones(op.groups), out.dtype), g.constant(np.zeros(op.groups), out.dtype)
    normal = g.add("InstanceNormalization", grouped, scale, shift, epsilon=float(op.eps))
    result = g.add("Reshape", normal, g.add("Shape", x))
    result = g.add("Mul", result, g.add("Reshape", weight, per_channel)) if weight else result
    return g.add("Add", result, g.add("Reshape", bias, per_channel)) if bias else result


@translates("rotary")
def _rotary(g: Graph, op: Rotary, out: Value, x: Value, cos: Value, sin: Value) -> str:
    half = x.shape[-1] // 2
    low, high = (g.add("Slice", x, g.ints(start), g.ints(start + half), g.ints(-1)) for start in (0, half))
    first = g.add("Sub", g.add("Mul", low, cos), g.add("Mul", high, sin))
    return g.add("Concat", first, g.add("Add", g.add("Mul", high, cos), g.add("Mul", low, sin)), axis=-1)


@translates("attention")
def _attention(
    g: Graph, op: Attention, out: Value, q: Value, k: Value, v: Value, mask: Value | None, ids: Value | None = None
) -> str:
    if op.dropout:
        raise NotImplementedError("it drops attention weights at random, even in evaluation")
    keys, values, hidden = k.name, v.name, g.constant(-math.inf, out.dtype)
    if k.shape[1] != q.shape[1]:
        shared = g.ints(*np.arange(k.shape[1]).repeat(q.shape[1] // k.shape[1]).tolist())
        keys, values = (g.add("Gather", each, shared, axis=1) for each in (k, v))
    scaled = g.add("Mul", q, g.constant(op.scale_for(Spec(q.shape, q.dtype)), out.dtype))
    scores = g.add("MatMul", scaled, g.add("Transpose", keys, perm=(0, 1, 3, 2)))
    if op.causal:
        rows = g.add("Unsqueeze", g.count_along(q, 2), g.ints(1))
        scores = g.add("Where", g.add("LessOrEqual", g.count_along(k, 2), rows), scores, hidden)
    if op.window:
        apart = g.add("Sub", g.add("Unsqueeze", g.count_along(q, 2), g.ints(1)), g.count_along(k, 2))
        scores = g.add("Where", g.add("Less", g.add("Abs", apart), g.ints(op.window)), scores, hidden)
    if ids:
        same = g.add("Equal", g.add("Unsqueeze", ids, g.ints(1, 3)), g.add("Unsqueeze", ids, g.ints(1, 2)))
        scores = g.add("Where", same, scores, hidden)
    if mask:
        scores = g.add("Where", mask, scores, hidden) if mask.dtype == dtypes.boolean else g.add("Add", scores, mask)
    weights = g.add("Softmax", scores, axis=-1)
    if mask or op.window:  # a query that may look nowhere gives zeros
        blind = g.add("Equal", g.add("ReduceMax", scores, g.ints(-1)), hidden)
        weights = g.add("Where", blind, g.constant(0, out.dtype), weights)
    return g.add("MatMul", weights, values)
