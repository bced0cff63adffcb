"""Run a model on shapes alone: no memory is taken and nothing is computed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any, NamedTuple

from fastnn import nn
from fastnn.core import dtypes
from fastnn.core.backend import Shape, get_backend
from fastnn.core.modes import using
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import HostReadError
from fastnn.step.trace import Recorder
from fastnn.zoo.recording import attributes_restored

SAMPLES = 2  # with 1, a batch axis could not be told from a broadcast


class LayerRow(NamedTuple):
    name: str
    output_shape: Shape | None  # of one sample; None for weights that are read directly
    parameters: int  # a tied one counts where it first comes


def symbolic_input(info: DataInfo, samples: int = SAMPLES, device: str = "cpu") -> Tensor:
    dtype = dtypes.int64 if info.input_kind == "tokens" else dtypes.float32
    return Tensor(Spec((samples, *info.input_shape), dtype, get_backend(device)))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module is as it was."""
    before = [(module, module.training) for module in model.modules()]
    if any(training for _, training in before):
        model.eval()
    try:
        yield
    finally:
        for module, training in before:
            if module.training != training:
                module.training = training


def as_held(model: nn.Module) -> AbstractContextManager[None]:
    """A model whose frozen weights are held in 16 bits runs only under autocast."""
    held = next((each.dtype for each in model.parameters() if each.dtype in dtypes.HALVES), None)
    return nullcontext() if held is None else using(half=held)


@contextmanager
def symbolically(model: nn.Module) -> Iterator[Recorder]:
    recorder = Recorder()
    with attributes_restored(model), evaluating(model), as_held(model), using(recorder=recorder, grad_enabled=False):
        yield recorder


def dry_run(model: nn.Module, x: Tensor) -> Any:
    with symbolically(model):
        return model(x)


def describe_layers(model: nn.Module, info: DataInfo, call: Callable[[], object] | None = None) -> list[LayerRow]:
    """A row for each of the model's parts, in the order of their use, with lists of layers opened one level.

    `call` runs the model, where that takes more than its input.
    """
    parts: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        opened = isinstance(child, nn.ModuleList) and not isinstance(model, nn.Sequential)
        parts |= {f"{name}.{inner}": each for inner, each in child.named_children()} if opened else {name: child}
    shapes = _output_shapes(model, [part for part in parts.values() if hasattr(part, "forward")], info, call)
    order = {key: place for place, key in enumerate(shapes)}
    uncounted = {id(parameter): (name, parameter.numel()) for name, parameter in model.named_parameters()}
    rows = []
    for name, part in sorted(parts.items(), key=lambda item: order.get(id(item[1]), -1)):
        count = sum(uncounted.pop(id(parameter), ("", 0))[1] for parameter in part.parameters())
        if count or not isinstance(part, nn.Identity):
            rows.append(LayerRow(f"{name} ({type(part).__name__})", shapes.get(id(part)), count))
    return [LayerRow(name, None, count) for name, count in uncounted.values()] + rows


def _output_shapes(
    model: nn.Module, parts: list[nn.Module], info: DataInfo, call: Callable[[], object] | None
) -> dict[int, Shape]:
    # A dry run undoes what it changes in any dict or list that the model can reach, but it leaves a queue alone.
    seen: SimpleQueue[tuple[int, Shape]] = SimpleQueue()

    def watch(part: nn.Module, forward: Any) -> None:
        def watched(*args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            first = result[0] if isinstance(result, tuple) else result
            if isinstance(first, Tensor):
                seen.put((id(part), first.shape[1:]))
            return result

        part.forward = watched

    own = {part: vars(part).get("forward") for part in parts}
    device = next((parameter.device for parameter in model.parameters()), "cpu")
    try:
        for part in own:
            watch(part, part.forward)
        call() if call else dry_run(model, symbolic_input(info, device=device))
    except HostReadError:
        pass  # it branches on values, so the shapes from there on stay unknown
    finally:
        for part, forward in own.items():
            del part.forward
            if forward is not None:
                part.forward = forward
    return dict(seen.get() for _ in range(seen.qsize()))
