"""Activations. Where PyTorch takes `inplace`, these refuse it: fusion already spares the memory."""

from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.nn.arguments import refuse


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    refuse("relu", inplace=inplace)
    return input.relu()


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    refuse("leaky_relu", inplace=inplace)
    return apply(OPS["leaky_relu"](), input, negative_slope)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    refuse("silu", inplace=inplace)
    return apply(OPS["silu"](), input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return apply(OPS["gelu_tanh" if approximate == "tanh" else "gelu"](), input)


def sigmoid(input: Tensor) -> Tensor:
    return input.sigmoid()


def tanh(input: Tensor) -> Tensor:
    return input.tanh()


def softmax(input: Tensor, dim: int) -> Tensor:
    return input.softmax(dim)


def log_softmax(input: Tensor, dim: int) -> Tensor:
    return input.log_softmax(dim)
