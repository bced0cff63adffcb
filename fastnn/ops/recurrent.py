"""LSTM and GRU over a whole sequence, as one op each.

The input's share of the gates comes in ready-made, from one large product. Likewise, the backward pass finds the
gates' slopes for all steps at once, and the weight's gradient in one product, so its loop holds very little.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import MULTIPLY, Destination, Formula, as_matrix, gemm, pointwise
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.core.cases import Case, Floats
from fastnn.core.expression import sigmoid
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats

_SIGMOID = Formula(lambda x: sigmoid(x), "sigmoid(x)")
_CELL = Formula(
    lambda i, f, n, cell: sigmoid(f) * cell + sigmoid(i) * np.tanh(n), "sigmoid(f) * cell + sigmoid(i) * tanh(n)"
)
_GATED = Formula(lambda gate, x: sigmoid(gate) * np.tanh(x), "sigmoid(gate) * tanh(x)")
# Slopes of sigmoid(gate) * tanh(x), and of sigmoid(gate) * x.
_GATED_BY_GATE = Formula(
    lambda gate, x: sigmoid(gate) * sigmoid(-gate) * np.tanh(x), "sigmoid(gate) * sigmoid(-gate) * tanh(x)"
)
_GATED_BY_X = Formula(lambda gate, x: sigmoid(gate) * (1 - np.tanh(x) ** 2), "sigmoid(gate) * (1 - tanh(x) * tanh(x))")
_SCALED_BY_GATE = Formula(lambda gate, x: sigmoid(gate) * sigmoid(-gate) * x, "sigmoid(gate) * sigmoid(-gate) * x")
_TWO_PRODUCTS = Formula(lambda a, b, x, y: a * b + x * y, "a * b + x * y")
_PLUS_PRODUCT = Formula(lambda total, x, y: total + x * y, "total + x * y")

_OPENED = Formula(lambda x, y: sigmoid(x + y), "sigmoid(x + y)")
_PROPOSAL = Formula(lambda x, reset, y: np.tanh(x + reset * y), "tanh(x + reset * y)")
_BLEND = Formula(lambda keep, old, fresh: fresh + keep * (old - fresh), "fresh + keep * (old - fresh)")
_BY_PROPOSAL = Formula(lambda keep, fresh: (1 - keep) * (1 - fresh * fresh), "(1 - keep) * (1 - fresh * fresh)")
_BY_KEEP = Formula(lambda keep, old, fresh: keep * (1 - keep) * (old - fresh), "keep * (1 - keep) * (old - fresh)")
_BY_RESET = Formula(lambda slope, reset, y: slope * y * reset * (1 - reset), "slope * y * reset * (1 - reset)")


def _by_gate(gates: Array, count: int) -> Array:
    """(steps, batch, count × width) as (count, steps, batch, width)."""
    return gates.reshape((*gates.shape[:2], count, gates.shape[2] // count)).transpose(2, 0, 1, 3)


def _from_start(start: Array, steps: int, dtype: dtypes.DType) -> Array:
    """Room for a state at every step, with `start` before the first."""
    states = arrays.empty(start, (steps + 1, *start.shape), dtype)
    arrays.assign(states[0], start)
    return states


def _state_gradients(g: Array, hidden: Array) -> Array:
    """The gradient of every state, the start included, as far as the output gives it."""
    gradients = arrays.zeros(hidden, hidden.shape)
    if g is not None:
        arrays.assign(gradients[1:], g)
    return gradients


def _weight_gradient(ctx: Context, grad_gates: Array, hidden: Array) -> None:
    if ctx.needs[1]:
        rows, before = as_matrix(grad_gates), as_matrix(hidden[:-1])
        with ctx.gradient_of(1, rows, before) as out:
            gemm(rows.T, before, out=out)


def _output_spec(op: Op, count: int, gates: Spec, weight: Spec, *starts: Spec) -> Spec:
    require_same_floats(op, gates, weight, starts[0])
    width = weight.shape[-1]
    fits = gates.ndim == 3 and gates.shape[0] and weight.shape == (count * width, width) == (gates.shape[2], width)
    op.require(fits, f"gates of shape {gates.shape} do not fit a weight of shape {weight.shape}")
    for start in starts:
        wanted = (gates.shape[1], width)
        op.require(start.shape == wanted, f"a first state must have shape {wanted}, not {start.shape}")
    return Spec((*gates.shape[:2], width), gates.dtype)


@register
@dataclass(frozen=True)
class Lstm(Op):
    """Inputs: gates (steps, batch, 4 × width) with both biases added, the weight, and the first hidden and cell
    states. Returns every hidden state, and the last cell state, which stays in float32 under autocast."""

    name = "lstm"
    autocast = True
    float32_inputs = (3,)
    differentiable_outputs = 2

    def infer(self, gates: Spec, weight: Spec, hidden: Spec, cell: Spec) -> tuple[Spec, Spec]:
        return _output_spec(self, 4, gates, weight, hidden, cell), Spec(cell.shape, dtypes.accumulator(gates.dtype))

    def forward(self, ctx: Context, given: Array, weight: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        steps, gates = given.shape[0], arrays.assign(arrays.empty(given, given.shape), given)
        hidden, cell = (
            _from_start(hidden, steps, gates.dtype),
            _from_start(cell, steps, dtypes.accumulator(gates.dtype)),
        )
        split = _by_gate(gates, 4)
        for step in range(steps):
            gemm(hidden[step], weight.T, out=Destination(gates[step], add=True))
            pointwise(_CELL, split[0, step], split[1, step], split[2, step], cell[step], out=cell[step + 1])
            pointwise(_GATED, split[3, step], cell[step + 1], out=hidden[step + 1])
        ctx.save(gates, weight, hidden, cell)
        return hidden[1:], cell[steps]

    def backward(self, ctx: Context, g: Array, g_cell: Array) -> tuple[Array, ...]:
        gates, weight, hidden, cell = ctx.saved
        grad_gates, grad_hidden = arrays.empty_like(gates), _state_gradients(g, hidden)
        split, slopes = _by_gate(gates, 4), _by_gate(grad_gates, 4)
        pointwise(_GATED_BY_GATE, split[0], split[2], out=slopes[0])
        pointwise(_SCALED_BY_GATE, split[1], cell[:-1], out=slopes[1])
        pointwise(_GATED_BY_X, split[0], split[2], out=slopes[2])
        pointwise(_GATED_BY_GATE, split[3], cell[1:], out=slopes[3])
        by_cell, forget = pointwise(_GATED_BY_X, split[3], cell[1:]), pointwise(_SIGMOID, split[1], dtype=cell.dtype)
        grad_cell, kept = arrays.zeros(cell, cell.shape[1:]) if g_cell is None else g_cell, 1.0
        for step in reversed(range(gates.shape[0])):
            grad_cell = pointwise(_TWO_PRODUCTS, grad_cell, kept, grad_hidden[step + 1], by_cell[step])
            pointwise(MULTIPLY, slopes[:3, step], grad_cell, out=slopes[:3, step])
            pointwise(MULTIPLY, slopes[3, step], grad_hidden[step + 1], out=slopes[3, step])
            gemm(grad_gates[step], weight, out=Destination(grad_hidden[step], add=True))
            kept = forget[step]
        _weight_gradient(ctx, grad_gates, hidden)
        return grad_gates, None, grad_hidden[0], pointwise(MULTIPLY, grad_cell, kept)

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (3, 2, 16), Floats((16, 4), scale=0.5), (2, 4), (2, 4))


@register
@dataclass(frozen=True)
class Gru(Op):
    """Inputs: gates (steps, batch, 3 × width), the weight, the first state and the weight's bias."""

    name = "gru"
    autocast = True

    def infer(self, gates: Spec, weight: Spec, hidden: Spec, bias: Spec | None) -> Spec:
        require_same_floats(self, gates, bias)
        return _output_spec(self, 3, gates, weight, hidden)

    def forward(self, ctx: Context, given: Array, weight: Array, hidden: Array, bias: Array) -> Array:
        steps, given = given.shape[0], _by_gate(arrays.contiguous(given), 3)
        recurrent = arrays.assign(
            arrays.empty(given, (steps, given.shape[2], weight.shape[0])), 0 if bias is None else bias
        )
        hidden, own = _from_start(hidden, steps, given.dtype), _by_gate(recurrent, 3)
        gates = arrays.empty(given, given.shape)  # reset, keep and the proposal
        for step in range(steps):
            gemm(hidden[step], weight.T, out=Destination(recurrent[step], add=True))
            pointwise(_OPENED, given[:2, step], own[:2, step], out=gates[:2, step])
            pointwise(_PROPOSAL, given[2, step], gates[0, step], own[2, step], out=gates[2, step])
            pointwise(_BLEND, gates[1, step], hidden[step], gates[2, step], out=hidden[step + 1])
        ctx.save(gates, own[2], weight, hidden)
        return hidden[1:]

    def backward(self, ctx: Context, g: Array) -> tuple[Array, ...]:
        gates, proposed, weight, hidden = ctx.saved
        reset, keep, fresh = gates[0], gates[1], gates[2]
        grad_recurrent, grad_hidden = arrays.empty(g, ctx.inputs[0].shape), _state_gradients(g, hidden)
        slopes, by_proposal = _by_gate(grad_recurrent, 3), pointwise(_BY_PROPOSAL, keep, fresh)
        pointwise(_BY_RESET, by_proposal, reset, proposed, out=slopes[0])
        pointwise(_BY_KEEP, keep, hidden[:-1], fresh, out=slopes[1])
        pointwise(MULTIPLY, by_proposal, reset, out=slopes[2])
        for step in reversed(range(g.shape[0])):
            pointwise(MULTIPLY, slopes[:, step], grad_hidden[step + 1], out=slopes[:, step])
            pointwise(_PLUS_PRODUCT, grad_hidden[step], grad_hidden[step + 1], keep[step], out=grad_hidden[step])
            gemm(grad_recurrent[step], weight, out=Destination(grad_hidden[step], add=True))
        _weight_gradient(ctx, grad_recurrent, hidden)
        ctx.sum_into(3, as_matrix(grad_recurrent))
        grad_given = arrays.assign(arrays.empty_like(grad_recurrent), grad_recurrent)
        pointwise(MULTIPLY, by_proposal, grad_hidden[1:], out=_by_gate(grad_given, 3)[2])
        return grad_given, None, grad_hidden[0]

    @classmethod
    def cases(cls) -> Iterator[Case]:
        yield Case(cls(), (3, 2, 12), Floats((12, 4), scale=0.5), (2, 4), (12,))
