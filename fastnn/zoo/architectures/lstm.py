"""An LSTM language model. Each sample starts from an empty state."""

from fastnn import nn
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.zoo.architectures.base import Architecture, Count, Depth, Probability


class LSTMSettings(Architecture):
    input_kinds = ("tokens",)
    tasks = ("language_model",)

    depth: Depth = 2
    """Stacked layers."""
    width: Count = 256
    """Features of the embedding and of the state."""
    context: Count = 64
    """Tokens in a training sample, and the most that generation looks back on."""
    dropout: Probability = 0.0
    """After the embedding and after each layer."""

    def build(self, info: DataInfo) -> nn.Module:
        return LSTMLanguageModel(self, info.outputs)


class LSTMLanguageModel(nn.Module):
    def __init__(self, settings: LSTMSettings, vocabulary: int) -> None:
        width, between = settings.width, settings.dropout if settings.depth > 1 else 0.0
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, settings.depth, batch_first=True, dropout=between)
        self.drop = nn.Dropout(settings.dropout)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:  # (B, T)
        states, _ = self.lstm(self.drop(self.embedding(ids)))  # (B, T, width)
        return self.head(self.drop(states))
