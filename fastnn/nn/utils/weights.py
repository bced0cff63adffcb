"""Parameters in other forms: as one vector, or normalised before each call."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn import init
from fastnn.nn.module import Module, Parameter, blank
from fastnn.ops.shape import cat

Layer = TypeVar("Layer", bound=Module)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return cat([parameter.flatten() for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    listed = list(parameters)
    with no_grad():
        for parameter, values in zip(listed, vec.split([each.numel() for each in listed]), strict=True):
            parameter.copy_(values.reshape(parameter.shape))


def _computed(module: Layer, name: str, compute: Callable[[Layer], Tensor]) -> Layer:
    """Make the attribute a property, so that the module keeps no tensor from one call for the next."""
    delattr(module, name)
    module.__class__ = type(type(module).__name__, (type(module),), {name: property(compute)})
    return module


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Train the weight as a length, `NAME_g`, and a direction, `NAME_v`."""
    weight = getattr(module, name).detach()

    def norm(v: Tensor) -> Tensor:
        if dim is None or dim == -1:  # in PyTorch, -1 too stands for the whole tensor
            return v.norm()
        return v.norm(2, [axis for axis in range(v.ndim) if axis != dim % v.ndim], keepdim=True)

    def normalised(layer: Module) -> Tensor:
        v = getattr(layer, f"{name}_v")
        return v * (getattr(layer, f"{name}_g") / norm(v))

    module.register_parameter(f"{name}_g", Parameter(norm(weight)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    return _computed(module, name, normalised)


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divide the weight by its largest singular value, whose estimate each call in training mode improves."""
    weight = getattr(module, name)
    axis = int("ConvTranspose" in type(module).__name__) if dim is None else dim

    def parts(layer: Module) -> tuple[Tensor, Tensor, Tensor]:
        matrix = getattr(layer, f"{name}_orig").movedim(axis, 0).flatten(1)
        return matrix, getattr(layer, f"{name}_u"), getattr(layer, f"{name}_v")

    def iterate(layer: Module, args: object) -> None:
        with no_grad():
            matrix, u, v = parts(layer)
            for _ in range(n_power_iterations * layer.training):
                v.copy_(F.normalize((matrix * u.unsqueeze(1)).sum(0), dim=0, eps=eps))
                u.copy_(F.normalize((matrix * v).sum(1), dim=0, eps=eps))

    def normalised(layer: Module) -> Tensor:
        matrix, u, v = parts(layer)
        return getattr(layer, f"{name}_orig") / (matrix * u.outer(v)).sum()

    module.register_parameter(f"{name}_orig", weight)
    for side, size in (("u", weight.shape[axis]), ("v", weight.numel() // weight.shape[axis])):
        start = F.normalize(init.normal_(blank((size,))), dim=0, eps=eps)
        module.register_buffer(f"{name}_{side}", start.to(weight))
    module.register_forward_pre_hook(iterate)
    return _computed(module, name, normalised)
