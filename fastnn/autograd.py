"""Gradients by hand, with the names of `torch.autograd`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from fastnn.core import autograd
from fastnn.core.modes import enable_grad, no_grad
from fastnn.core.tensor import Tensor
from fastnn.ops.constructors import eye
from fastnn.ops.functions import stack
from fastnn.ops.shape import cat
from fastnn.ops.user_function import Function

__all__ = ["Function", "Variable", "backward", "grad", "gradcheck"]

Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """What scripts from before PyTorch 0.4 wrap their tensors in."""
    return data.detach().requires_grad_(requires_grad)


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


@enable_grad()
def _weighted_sum(outputs: Tensors, gradients: Gradients) -> Tensor:
    """One root, whose backward pass hands each output its gradient."""
    outputs = _listed(outputs)
    given = [None] * len(outputs) if gradients is None else [gradients] if isinstance(gradients, Tensor) else gradients
    terms = []
    for output, gradient in zip(outputs, given, strict=True):
        if output.numel() != 1 if gradient is None else gradient.shape != output.shape:
            raise RuntimeError(f"an output of shape {output.shape} needs a gradient of that shape")
        terms.append((output if gradient is None else output * gradient.detach()).sum())
    return sum(terms[1:], terms[0])


def leaves_of(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Those to which a backward pass from `outputs` would give a gradient."""
    contexts = [context for each in outputs if each.origin for context in autograd._reachable(each.origin.context)]
    reached = [*outputs, *(source for context in contexts for source in context.sources)]
    return list(dict.fromkeys(each for each in reached if isinstance(each, Tensor) and each.is_leaf))


def backward(
    tensors: Tensors, grad_tensors: Gradients = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    _weighted_sum(tensors, grad_tensors).backward(None, retain_graph, create_graph)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
) -> tuple[Tensor | None, ...]:
    """The gradients of `inputs`. No tensor's `grad` changes."""
    root, inputs = _weighted_sum(outputs, grad_outputs), _listed(inputs)
    if not all(each.requires_grad for each in inputs):
        raise RuntimeError("grad: each of `inputs` must require a gradient")
    leaves = {id(each): each for each in [*leaves_of([root]), *inputs] if each.is_leaf}
    found: dict[int, Tensor | None] = {}
    with ExitStack() as undo:
        for leaf in leaves.values():
            undo.callback(vars(leaf).update, _grad=leaf.grad, grad_buffer=leaf.grad_buffer)
            leaf._grad = leaf.grad_buffer = None
        for each in inputs:
            if not each.is_leaf:
                undo.enter_context(each.register_hook(functools.partial(found.__setitem__, id(each))))
        root.backward(None, retain_graph, create_graph)
        found |= {number: leaf.grad for number, leaf in leaves.items()}
    gradients = tuple(found.get(id(each)) for each in inputs)
    if not allow_unused and any(each is None for each in gradients):
        raise RuntimeError("grad: the outputs do not depend on one of `inputs`: pass allow_unused=True to get None")
    return gradients


def gradcheck(
    func: Callable[..., Tensors],
    inputs: Tensor | Sequence[object],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
) -> bool:
    """Compare `func`'s whole Jacobian with central differences. Returns True, or raises. Give it float64 inputs."""
    args = [inputs] if isinstance(inputs, Tensor) else list(inputs)

    def results(arguments: Sequence[object]) -> Tensor:
        return cat([each.flatten() for each in _listed(func(*arguments)) if each.is_floating_point()])

    for place, x in enumerate(args):
        if not isinstance(x, Tensor) or not x.requires_grad:
            continue
        rows = [grad(each, x, retain_graph=True, allow_unused=True)[0] for each in results(args)]
        analytic = stack([x.new_zeros(x.numel()) if each is None else each.flatten() for each in rows], 1)
        with no_grad():
            steps = eye(x.numel(), dtype=x.dtype, device=x.device) * eps
            ends = (
                stack([results([*args[:place], x + step.reshape(x.shape), *args[place + 1 :]]) for step in signed])
                for signed in (steps, -steps)
            )
            numeric = (next(ends) - next(ends)) / (2 * eps)
        if not analytic.allclose(numeric, rtol, atol):
            raise RuntimeError(f"the gradient of input {place} is off by up to {(analytic - numeric).abs().max():.3g}")
    return True
