"""Activations."""

import math

from fastnn.core.dtypes import DTypeLike, float32
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor, apply
from fastnn.errors import ShapeError
from fastnn.nn.arguments import written_back

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return written_back(input, input.relu(), inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return written_back(input, apply(OPS["leaky_relu"](), input, negative_slope), inplace)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return written_back(input, apply(OPS["silu"](), input), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return apply(OPS["gelu_tanh" if approximate == "tanh" else "gelu"](), input)


def sigmoid(input: Tensor) -> Tensor:
    return input.sigmoid()


def tanh(input: Tensor) -> Tensor:
    return input.tanh()


def softmax(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    return input.softmax(dim, dtype)


def log_softmax(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    return input.log_softmax(dim, dtype)


def softmin(input: Tensor, dim: int, *, dtype: DTypeLike = None) -> Tensor:
    return (-input).softmax(dim, dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """With `hard`, the values are one-hot and the gradient is that of the soft sample."""
    soft = (
        ((logits - logits.new_zeros(logits.shape, dtype=float32).exponential_().log()) / tau)
        .softmax(dim)
        .to(logits.dtype)
    )
    if not hard:
        return soft
    return soft.new_zeros(soft.shape).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    return written_back(input, apply(OPS["hardtanh"](), input, min_val, max_val), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return written_back(input, apply(OPS["hardsigmoid"](), input), inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return written_back(input, apply(OPS["hardswish"](), input), inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return written_back(input, apply(OPS["elu"](), input, alpha), inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return written_back(input, input.where(input > 0, alpha * (input.clamp(max=0) / alpha).expm1()), inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return written_back(input, _SELU_SCALE * elu(input, _SELU_ALPHA), inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return written_back(input, input.masked_fill(input <= threshold, value), inplace)


def softsign(input: Tensor) -> Tensor:
    return input / (1 + input.abs())


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input - input.clamp(-lambd, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return apply(OPS["softplus"](), input, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    return softplus(input, -1.0, math.inf)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return written_back(input, input * softplus(input).tanh(), inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`weight` holds one slope, or one for each channel."""
    if weight.numel() not in (1, *input.shape[1:2]):
        raise ShapeError(f"prelu: {weight.numel()} slopes do not fit the channels of shape {input.shape}")
    slopes = weight.reshape(-1, *[1] * (input.ndim - 2)) if weight.numel() > 1 else weight.reshape(())
    return apply(OPS["leaky_relu"](), input, slopes)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    if input.shape[dim] % 2:
        raise ShapeError(f"glu cannot halve dimension {dim} of shape {input.shape}")
    values, gate = input.chunk(2, dim)
    return values * gate.sigmoid()


def swiglu(gate: Tensor, input: Tensor) -> Tensor:
    """`silu(gate) * input`, in one pass."""
    return apply(OPS["swiglu"](), gate, input)
