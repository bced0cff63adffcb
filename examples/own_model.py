"""Your own model. Train it with: fastnn train --config examples/own_model.yaml"""

import math

import fastnn.nn.functional as F
from fastnn import Tensor, nn


class ResidualMLP(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int, hidden: int = 128) -> None:
        """`input_shape` and `outputs` come from the data, and `hidden` from the config."""
        super().__init__()
        self.stem = nn.Linear(math.prod(input_shape), hidden)
        self.up, self.down = nn.Linear(hidden, 2 * hidden), nn.Linear(2 * hidden, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x.flatten(1))
        x = x + self.down(F.gelu(self.up(x)))
        return self.head(self.norm(x))
