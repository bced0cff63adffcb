"""One step of a recurrent layer, for loops that decide something between steps."""

from typing import ClassVar

from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn.linear import fan_in_parameter
from fastnn.nn.module import Module


class _Cell(Module):
    gates: ClassVar[int]

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        rows = self.gates * hidden_size
        self.weight_ih = fan_in_parameter((rows, input_size), hidden_size)
        self.weight_hh = fan_in_parameter((rows, hidden_size), hidden_size)
        self.bias_ih = fan_in_parameter((rows,), hidden_size) if bias else None
        self.bias_hh = fan_in_parameter((rows,), hidden_size) if bias else None

    def _zeros(self, input: Tensor) -> Tensor:
        return input.new_zeros(*input.shape[:-1], self.hidden_size)

    def _projected(self, input: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return F.linear(input, self.weight_ih, self.bias_ih), F.linear(hidden, self.weight_hh, self.bias_hh)


class RNNCell(_Cell):
    gates = 1

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh") -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be tanh or relu, not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        fresh, carried = self._projected(input, self._zeros(input) if hx is None else hx)
        return (fresh + carried).tanh() if self.nonlinearity == "tanh" else (fresh + carried).relu()


class GRUCell(_Cell):
    gates = 3

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        hidden = self._zeros(input) if hx is None else hx
        fresh, carried = (each.chunk(3, -1) for each in self._projected(input, hidden))
        reset, update = (fresh[0] + carried[0]).sigmoid(), (fresh[1] + carried[1]).sigmoid()
        return (fresh[2] + reset * carried[2]).tanh().lerp(hidden, update)


class LSTMCell(_Cell):
    gates = 4

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        hidden, cell = hx or (self._zeros(input),) * 2
        fresh, carried = self._projected(input, hidden)
        admit, forget, candidate, output = (fresh + carried).chunk(4, -1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return output.sigmoid() * cell.tanh(), cell
