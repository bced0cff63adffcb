"""Gradient clipping for plain loops. Neither function waits for the device."""

from collections.abc import Iterable

from fastnn.core.tensor import Tensor
from fastnn.ops.constructors import zeros
from fastnn.ops.functions import stack


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [parameter.grad for parameter in listed if parameter.grad is not None]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Shrink the gradients together until their norm is at most `max_norm`. Returns the norm that they had."""
    gradients = _gradients(parameters)
    if not gradients:
        return zeros(())
    norm = stack([gradient.norm(float(norm_type)) for gradient in gradients]).norm(float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError("the gradients cannot be clipped: their norm is not finite")
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.mul_(factor)
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    for gradient in _gradients(parameters):
        gradient.clamp_(-clip_value, clip_value)
