"""Recurrent layers."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypeVar

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn.arguments import refuse
from fastnn.nn.linear import fan_in_parameter
from fastnn.nn.module import Module
from fastnn.nn.utils.rnn import PackedSequence
from fastnn.ops.functions import stack
from fastnn.ops.recurrent import Gru, Lstm, Rnn
from fastnn.ops.shape import cat

Sequences = TypeVar("Sequences", Tensor, PackedSequence)


class _Weights(NamedTuple):
    """Of one layer in one direction."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None

    def both_biases(self) -> Tensor | None:
        return None if self.bias_ih is None or self.bias_hh is None else self.bias_ih + self.bias_hh


class _Recurrent(Module):
    gates: ClassVar[int]
    state_count: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        refuse(type(self).__name__, proj_size=proj_size)
        if num_layers < 1:
            raise ValueError(f"num_layers must be 1 or more, not {num_layers}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        rows = self.gates * hidden_size
        for layer in range(num_layers):
            width = hidden_size * len(self._directions) if layer else input_size
            shapes = [(rows, width), (rows, hidden_size), (rows,), (rows,)][: 4 if bias else 2]
            for direction in self._directions:
                for kind, shape in zip(_Weights._fields, shapes, strict=False):
                    setattr(self, f"{kind}_l{layer}{direction}", fan_in_parameter(shape, hidden_size))

    def _scan(self, x: Tensor, weights: _Weights, starts: list[Tensor], active: Tensor | None) -> list[Tensor]:
        """One layer in one direction: every hidden state, and an LSTM's last cell state."""
        raise NotImplementedError

    def _run(self, x: Sequences, given: Sequence[Tensor]) -> tuple[Sequences, list[Tensor]]:
        if isinstance(x, PackedSequence):
            outputs, states = self._through_layers(x.padded, given, active := x.active())
            return PackedSequence(outputs.where(active.unsqueeze(2), 0.0), x.lengths), states
        if x.ndim == 2:
            outputs, states = self._through_layers(x.unsqueeze(1), [each.unsqueeze(1) for each in given])
            return outputs.squeeze(1), [each.squeeze(1) for each in states]
        outputs, states = self._through_layers(x.transpose(0, 1) if self.batch_first and x.ndim == 3 else x, given)
        return outputs.transpose(0, 1) if self.batch_first else outputs, states

    def _through_layers(
        self, x: Tensor, given: Sequence[Tensor], active: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """`x` is (steps, batch, features)."""
        if x.ndim != 3:
            raise ShapeError(f"{type(self).__name__} needs sequences of vectors, and got shape {x.shape}")
        shape = (self.num_layers * len(self._directions), x.shape[1], self.hidden_size)
        starts = given or [x.new_zeros(shape)] * self.state_count
        if [each.shape for each in starts] != [shape] * self.state_count:
            raise ShapeError(f"{type(self).__name__} needs {self.state_count} first state(s) of shape {shape}")
        ends: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, both = F.dropout(x, self.dropout, self.training) if layer else x, []
            for direction in self._directions:
                names = _Weights._fields[: 4 if self.bias else 2]
                weights = _Weights(*(getattr(self, f"{name}_l{layer}{direction}") for name in names))
                steps, live = (x[::-1], None if active is None else active[::-1]) if direction else (x, active)
                outputs, *cell = self._scan(steps, weights, [each[len(ends)] for each in starts], live)
                both.append(outputs[::-1] if direction else outputs)
                ends.append([outputs[-1], *cell])
            x = cat(both, 2) if self.bidirectional else both[0]
        return x, [stack(each) for each in zip(*ends, strict=True)]

    def flatten_parameters(self) -> None:
        """Ported models call this; the weights need no packing here."""


class LSTM(_Recurrent):
    gates, state_count = 4, 2

    def forward(
        self, input: Sequences, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Sequences, tuple[Tensor, Tensor]]:
        outputs, (hidden, cell) = self._run(input, hx or ())
        return outputs, (hidden, cell)

    def _scan(self, x: Tensor, weights: _Weights, starts: list[Tensor], active: Tensor | None) -> list[Tensor]:
        gates = F.linear(x, weights.weight_ih, weights.both_biases())
        return list(apply(Lstm(), gates, weights.weight_hh, *starts, active))


class _OneState(_Recurrent):
    state_count = 1

    def forward(self, input: Sequences, hx: Tensor | None = None) -> tuple[Sequences, Tensor]:
        outputs, (hidden,) = self._run(input, () if hx is None else [hx])
        return outputs, hidden


class GRU(_OneState):
    gates = 3

    def _scan(self, x: Tensor, weights: _Weights, starts: list[Tensor], active: Tensor | None) -> list[Tensor]:
        gates = F.linear(x, weights.weight_ih, weights.bias_ih)
        return [apply(Gru(), gates, weights.weight_hh, *starts, weights.bias_hh, active)]


class RNN(_OneState):
    gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be tanh or relu, not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        self.nonlinearity = nonlinearity

    def _scan(self, x: Tensor, weights: _Weights, starts: list[Tensor], active: Tensor | None) -> list[Tensor]:
        gates = F.linear(x, weights.weight_ih, weights.both_biases())
        return [apply(Rnn(self.nonlinearity == "relu"), gates, weights.weight_hh, *starts, active)]
