"""A plain convolutional network: stages of 3×3 convolution, BatchNorm and ReLU, each ending in a 2×2 pool."""

from pydantic import Field

from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures.base import Architecture, Count, Depth, Probability, StagedSequential


class ConvNetSettings(Architecture):
    channels: tuple[Count, ...] = Field((32, 64), min_length=1)
    """The channels of each stage. A stage halves the image."""
    convs: Depth = 1
    """Convolutions in each stage."""
    hidden: Count = 128
    """The width of the linear layer before the head."""
    dropout: Probability = 0.25
    """Before the head."""

    def build(self, info: DataInfo) -> nn.Module:
        inputs, height, width = info.input_shape
        stages = len(self.channels)
        if min(height, width) >> stages == 0:
            raise UserError(
                f"{stages} stages halve a {height}×{width} image to nothing: use fewer", ("model", "channels")
            )
        features = nn.Sequential()
        for outputs in self.channels:
            for _ in range(self.convs):
                features.extend([nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)])
                features.append(nn.ReLU())
                inputs = outputs
            features.append(nn.MaxPool2d(2))
        classifier = nn.Sequential(
            nn.Flatten(),
            nn.Linear(inputs * (height >> stages) * (width >> stages), self.hidden),
            nn.ReLU(),
            nn.Dropout(self.dropout),
            nn.Linear(self.hidden, info.outputs),
        )
        return StagedSequential({"features": features, "classifier": classifier})
