"""LSTM, GRU and plain RNN over a whole sequence, as one kernel each way.

The input's share of the gates is given ready-made, from one large GEMM, and the weight's gradient is another.
So a step holds only the state's own share: one small GEMM, and the cell's arithmetic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np

from fastnn.core import arrays, dtypes
from fastnn.core.arrays import as_matrix, gemm
from fastnn.core.autograd import Context
from fastnn.core.backend import A_co, Array, Kernel
from fastnn.core.cases import Case, Floats, Integers
from fastnn.core.op import Op, Spec, register
from fastnn.ops.matmul import require_same_floats


class States(NamedTuple, Generic[A_co]):
    hidden: A_co
    cell: A_co | None = None  # an LSTM's, which stays in float32 under autocast


class Recurrence(NamedTuple, Generic[A_co]):
    op: "Recurrent"
    weight: A_co  # (gates × width, width)
    bias: A_co | None  # a GRU's
    active: A_co | None  # (steps, batch) booleans: where False, the states pass through unchanged


class Trace(NamedTuple, Generic[A_co]):
    """The states are (steps + 1, batch, width), with the first ones before those of the steps."""

    hidden: A_co
    cell: A_co | None
    kept: A_co  # (steps, batch, op.kept, width): what each device's backward pass wants of the gates


class Gradients(NamedTuple, Generic[A_co]):
    """Of the gates' two shares, which only in a GRU differ (otherwise `given` is None), and of the first states."""

    own: A_co
    given: A_co | None
    hidden: A_co
    cell: A_co | None


@Kernel
def scan(
    given: np.ndarray, recurrence: Recurrence[np.ndarray], start: States[np.ndarray], out: Trace[np.ndarray]
) -> None:
    op, weight, bias, active = recurrence
    states = [each for each in out[:2] if each is not None]
    for state, first in zip(states, start, strict=False):
        state[0] = first
    transposed = np.ascontiguousarray(weight.T)
    with np.errstate(over="ignore"):
        for step in range(len(given)):
            hidden: np.ndarray = out.hidden[step]
            own = gemm(hidden, transposed)
            if bias is not None:
                own += bias
            shares = [_by_gate(each, op.gates) for each in (given[step], own)]
            after = op.advance(shares[0], shares[1], out.kept[step].swapaxes(0, 1), *(state[step] for state in states))
            for state, value in zip(states, after, strict=True):
                state[step + 1] = value if active is None else np.where(active[step, :, None], value, state[step])


@Kernel
def scan_backward(
    g: np.ndarray,
    g_cell: np.ndarray | None,
    recurrence: Recurrence[np.ndarray],
    trace: Trace[np.ndarray],
    out: Gradients[np.ndarray],
) -> None:
    """`g` is for every step's hidden state, and `g_cell`, if it is not None, for the last cell state."""
    op, weight, _, active = recurrence
    states = [each for each in trace[:2] if each is not None]
    shares = [each for each in out[:2] if each is not None]
    grads: list[Any] = [np.zeros_like(g[0]), 0 if g_cell is None else g_cell][: len(states)]
    for step in reversed(range(len(g))):
        grads[0] = grads[0] + g[step]
        written = [_by_gate(share[step], op.gates) for share in shares]
        before = op.retreat(trace.kept[step].swapaxes(0, 1), states[-1][step], *grads, *written)
        if active is not None:
            before = [np.where(active[step, :, None], *pair) for pair in zip(before, grads, strict=True)]
            for share in shares:
                share[step, ~active[step]] = 0
        own: np.ndarray = out.own[step]
        grads = [before[0] + gemm(own, weight), *before[1:]]
    for first, grad in zip(out[2:], grads, strict=False):
        assert first is not None
        first[...] = grad


def _by_gate(gates: np.ndarray, count: int) -> np.ndarray:
    """(batch, count × width) as (count, batch, width)."""
    return gates.reshape(len(gates), count, gates.shape[1] // count).swapaxes(0, 1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


class Recurrent(Op):
    """Inputs begin with the given gates, (steps, batch, gates × width), the weight and the first hidden state, and may
    end with `Recurrence.active`. The output is every step's hidden state.

    The NumPy kernels take a step with `advance`, which fills `kept` and returns the states. `retreat` fills the
    gates' gradients, and returns the earlier states' but for what reaches them through the weight.
    """

    autocast = True
    gates: ClassVar[int]
    kept: ClassVar[int]

    def advance(self, given: np.ndarray, own: np.ndarray, kept: np.ndarray, *states: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError

    def retreat(self, kept: np.ndarray, earlier: np.ndarray, *gradients: np.ndarray) -> Sequence[np.ndarray | int]:
        raise NotImplementedError

    def _output(self, gates: Spec, weight: Spec, active: Spec | None, *starts: Spec) -> Spec:
        require_same_floats(self, gates, weight, starts[0])
        width = weight.shape[-1]
        fits = gates.ndim == 3 and weight.shape == (self.gates * width, width) == (gates.shape[2], width)
        self.require(
            fits and gates.shape[0], f"gates of shape {gates.shape} do not fit a weight of shape {weight.shape}"
        )
        for start in starts:
            wanted = (gates.shape[1], width)
            self.require(start.shape == wanted, f"a first state must have shape {wanted}, not {start.shape}")
        if active is not None:
            steps = gates.shape[:2]
            self.require((active.shape, active.dtype) == (steps, dtypes.boolean), f"active must be {steps} booleans")
        return Spec((*gates.shape[:2], width), gates.dtype)

    def _scan(self, ctx: Context, given: Array, recurrence: Recurrence, start: States) -> Trace:
        steps, (batch, width) = given.shape[0], start.hidden.shape
        hidden = arrays.empty(given, (steps + 1, batch, width))
        cell = None if start.cell is None else arrays.empty(given, hidden.shape, dtypes.accumulator(given.dtype))
        trace = Trace(hidden, cell, arrays.empty(given, (steps, batch, self.kept, width)))
        scan(given, recurrence, start, out=trace)
        ctx.save(recurrence, trace)
        return trace

    def _scan_backward(self, ctx: Context, g: Array | None, g_cell: Array | None = None, shares: int = 1) -> Gradients:
        recurrence, trace = ctx.saved
        g = arrays.zeros(trace.hidden, trace.hidden[1:].shape) if g is None else g
        own, real = arrays.empty(g, ctx.inputs[0].shape), dtypes.accumulator(g.dtype)
        hidden = arrays.empty(g, g.shape[1:], real)
        cell = None if trace.cell is None else arrays.empty(g, g.shape[1:], real)
        gradients = Gradients(own, arrays.empty_like(own) if shares == 2 else None, hidden, cell)
        scan_backward(g, g_cell, recurrence, trace, out=gradients)
        if ctx.needs[1]:
            rows, before = as_matrix(own), as_matrix(trace.hidden[:-1])
            with ctx.gradient_of(1, rows, before) as out:
                gemm(rows.T, before, out=out)
        return gradients


@register
@dataclass(frozen=True)
class Lstm(Recurrent):
    """The given gates hold both biases. The fourth input is the first cell state, and the second output the last."""

    name = "lstm"
    gates, kept = 4, 4
    float32_inputs = (3,)
    differentiable_outputs = 2

    def advance(self, given: np.ndarray, own: np.ndarray, kept: np.ndarray, *states: np.ndarray) -> list[np.ndarray]:
        own += given
        kept[:2], kept[2], kept[3] = _sigmoid(own[:2]), np.tanh(own[2]), _sigmoid(own[3])
        admit, keep, fresh, show = kept
        cell = keep * states[1] + admit * fresh
        return [show * np.tanh(cell), cell]

    def retreat(self, kept: np.ndarray, earlier: np.ndarray, *gradients: np.ndarray) -> Sequence[np.ndarray | int]:
        (admit, keep, fresh, show), (g, g_cell, own) = kept, gradients
        squashed = np.tanh(keep * earlier + admit * fresh)
        g_cell = g_cell + g * show * (1 - squashed * squashed)
        own[0] = g_cell * fresh * admit * (1 - admit)
        own[1] = g_cell * earlier * keep * (1 - keep)
        own[2] = g_cell * admit * (1 - fresh * fresh)
        own[3] = g * squashed * show * (1 - show)
        return [0, g_cell * keep]

    def infer(
        self, gates: Spec, weight: Spec, hidden: Spec, cell: Spec, active: Spec | None = None
    ) -> tuple[Spec, Spec]:
        return self._output(gates, weight, active, hidden, cell), Spec(cell.shape, dtypes.accumulator(gates.dtype))

    def forward(
        self, ctx: Context, given: Array, weight: Array, hidden: Array, cell: Array, active: Array | None = None
    ) -> tuple[Array, Array]:
        trace = self._scan(ctx, given, Recurrence(self, weight, None, active), States(hidden, cell))
        assert trace.cell is not None
        return trace.hidden[1:], trace.cell[given.shape[0]]

    def backward(self, ctx: Context, g: Array | None, g_cell: Array | None) -> tuple[Array | None, ...]:
        gradients = self._scan_backward(ctx, g, g_cell)
        return gradients.own, None, gradients.hidden, gradients.cell

    @classmethod
    def cases(cls) -> Iterator[Case]:
        inputs = (3, 2, 16), Floats((16, 4), scale=0.5), (2, 4), (2, 4)
        yield Case(cls(), *inputs)
        yield Case(cls(), *inputs, Integers((3, 2), 2, bool))

    @classmethod
    def bench_cases(cls) -> Iterator[Case]:
        yield Case(cls(), (256, 64, 2048), Floats((2048, 512), scale=0.04), (64, 512), (64, 512))


@register
@dataclass(frozen=True)
class Gru(Recurrent):
    """The fourth input is the weight's bias."""

    name = "gru"
    gates, kept = 3, 4

    def advance(self, given: np.ndarray, own: np.ndarray, kept: np.ndarray, *states: np.ndarray) -> list[np.ndarray]:
        kept[:2], kept[3] = _sigmoid(given[:2] + own[:2]), own[2]
        reset, keep, fresh, recalled = kept
        np.tanh(given[2] + reset * recalled, out=fresh)
        return [fresh + keep * (states[0] - fresh)]

    def retreat(self, kept: np.ndarray, earlier: np.ndarray, *gradients: np.ndarray) -> Sequence[np.ndarray | int]:
        (reset, keep, fresh, recalled), (g, own, given) = kept, gradients
        given[2] = g * (1 - keep) * (1 - fresh * fresh)
        own[0] = given[0] = given[2] * recalled * reset * (1 - reset)
        own[1] = given[1] = g * (earlier - fresh) * keep * (1 - keep)
        own[2] = given[2] * reset
        return [g * keep]

    def infer(self, gates: Spec, weight: Spec, hidden: Spec, bias: Spec | None, active: Spec | None = None) -> Spec:
        require_same_floats(self, gates, bias)
        return self._output(gates, weight, active, hidden)

    def forward(
        self, ctx: Context, given: Array, weight: Array, hidden: Array, bias: Array | None, active: Array | None = None
    ) -> Array:
        return self._scan(ctx, given, Recurrence(self, weight, bias, active), States(hidden)).hidden[1:]

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, ...]:
        gradients = self._scan_backward(ctx, g, shares=2)
        ctx.sum_into(3, as_matrix(gradients.own))
        return gradients.given, None, gradients.hidden

    @classmethod
    def cases(cls) -> Iterator[Case]:
        inputs = (3, 2, 12), Floats((12, 4), scale=0.5), (2, 4)
        yield Case(cls(), *inputs, (12,))
        yield Case(cls(), *inputs, None, Integers((3, 2), 2, bool))


@register
@dataclass(frozen=True)
class Rnn(Recurrent):
    """One gate, with both biases given, under tanh or ReLU."""

    name = "rnn"
    gates, kept = 1, 1
    relu: bool = False

    def advance(self, given: np.ndarray, own: np.ndarray, kept: np.ndarray, *states: np.ndarray) -> list[np.ndarray]:
        kept[...] = np.maximum(given + own, 0) if self.relu else np.tanh(given + own)
        return [kept[0]]

    def retreat(self, kept: np.ndarray, earlier: np.ndarray, *gradients: np.ndarray) -> Sequence[np.ndarray | int]:
        g, own = gradients
        own[...] = g * (kept > 0 if self.relu else 1 - kept * kept)
        return [0]

    def infer(self, gates: Spec, weight: Spec, hidden: Spec, active: Spec | None = None) -> Spec:
        return self._output(gates, weight, active, hidden)

    def forward(self, ctx: Context, given: Array, weight: Array, hidden: Array, active: Array | None = None) -> Array:
        return self._scan(ctx, given, Recurrence(self, weight, None, active), States(hidden)).hidden[1:]

    def backward(self, ctx: Context, g: Array) -> tuple[Array | None, ...]:
        gradients = self._scan_backward(ctx, g)
        return gradients.own, None, gradients.hidden

    @classmethod
    def cases(cls) -> Iterator[Case]:
        inputs = (3, 2, 5), Floats((5, 5), scale=0.5), (2, 5)
        yield Case(cls(), *inputs)
        yield Case(cls(relu=True), *inputs, Integers((3, 2), 2, bool))
