"""Your own layer, for a `layers` list. Train it with: fastnn train --config examples/own_layer.yaml"""

import fastnn
from fastnn import Tensor, nn


@fastnn.register_layer("squeeze_excite", infer={"channels": 1})  # `channels` is the input's axis 1
class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that looks at the whole image."""

    def __init__(self, channels: int, reduction: int = 4) -> None:
        super().__init__()
        inner = channels // reduction
        self.gate = nn.Sequential(nn.Linear(channels, inner), nn.ReLU(), nn.Linear(inner, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]
