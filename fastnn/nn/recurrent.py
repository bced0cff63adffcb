"""Recurrent layers."""

from typing import Any, ClassVar

from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn import functional as F
from fastnn.nn.arguments import refuse
from fastnn.nn.linear import fan_in_parameter
from fastnn.nn.module import Module
from fastnn.ops.functions import stack
from fastnn.ops.recurrent import Gru, Lstm
from fastnn.ops.shape import cat

_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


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
                for kind, shape in zip(_KINDS, shapes, strict=False):
                    setattr(self, f"{kind}_l{layer}{direction}", fan_in_parameter(shape, hidden_size))

    def _scan(self, x: Tensor, weights: list[Any], starts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One layer in one direction: every output, and the last states."""
        raise NotImplementedError

    def _run(self, x: Tensor, given: Any) -> tuple[Tensor, list[Tensor]]:
        if x.ndim == 2:
            batched = x.unsqueeze(0 if self.batch_first else 1)
            outputs, states = self._run(batched, given and [each.unsqueeze(1) for each in given])
            return outputs.squeeze(0 if self.batch_first else 1), [each.squeeze(1) for each in states]
        if x.ndim != 3:
            raise ShapeError(f"{type(self).__name__} needs sequences of vectors, and got shape {x.shape}")
        x = x.transpose(0, 1) if self.batch_first else x
        shape = (self.num_layers * len(self._directions), x.shape[1], self.hidden_size)
        starts = given or [x.new_zeros(shape)] * self.state_count
        if [each.shape for each in starts] != [shape] * self.state_count:
            raise ShapeError(f"{type(self).__name__} needs {self.state_count} first state(s) of shape {shape}")
        ends: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, both = F.dropout(x, self.dropout, self.training) if layer else x, []
            for direction in self._directions:
                weights = [getattr(self, f"{kind}_l{layer}{direction}", None) for kind in _KINDS]
                outputs, last = self._scan(x[::-1] if direction else x, weights, [each[len(ends)] for each in starts])
                both.append(outputs[::-1] if direction else outputs)
                ends.append(last)
            x = cat(both, 2) if self.bidirectional else both[0]
        return x.transpose(0, 1) if self.batch_first else x, [stack(each) for each in zip(*ends, strict=True)]

    def flatten_parameters(self) -> None:
        """Ported models call this; the weights need no packing here."""


class LSTM(_Recurrent):
    gates, state_count = 4, 2

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        outputs, (hidden, cell) = self._run(input, hx)
        return outputs, (hidden, cell)

    def _scan(self, x: Tensor, weights: list[Any], starts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        gates = F.linear(x, weights[0], weights[2] + weights[3] if self.bias else None)
        outputs, cell = apply(Lstm(), gates, weights[1], *starts)
        return outputs, [outputs[-1], cell]


class GRU(_Recurrent):
    gates, state_count = 3, 1

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        outputs, (hidden,) = self._run(input, None if hx is None else [hx])
        return outputs, hidden

    def _scan(self, x: Tensor, weights: list[Any], starts: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        outputs = apply(Gru(), F.linear(x, weights[0], weights[2]), weights[1], starts[0], weights[3])
        return outputs, [outputs[-1]]
