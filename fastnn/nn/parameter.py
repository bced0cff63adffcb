"""Where PyTorch's scripts import these two from."""

from fastnn.nn.module import Buffer, Parameter

__all__ = ["Buffer", "Parameter"]
