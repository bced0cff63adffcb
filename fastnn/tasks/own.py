"""A user's `fastnn.Task`, as the criterion of a run."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path

from fastnn import nn
from fastnn.config import own_code
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.nn.functional.loss import widened
from fastnn.tasks.base import Batch, Losses, Task
from fastnn.tasks.settings import TaskSettings
from fastnn.zoo import recording

MOST_LOGGED = 30
_KEY = ("task", "class")
_TAKEN = ("step", "split", "lr", "grad_norm", "loss_scale", "samples", "per_class")  # in logs, and in `eval --json`


def build_own_task(settings: TaskSettings, info: DataInfo) -> Task:
    if settings.file is None:
        raise UserError(
            f"name the Python file that holds {settings.class_name}, as `file`; from Python, pass it as task=",
            _KEY,
        )
    factory = own_code.find_class(settings.file, settings.class_name, Task, ("task",))
    offered = {"input_shape": info.input_shape, "outputs": info.outputs, "vocabulary": info.vocabulary}
    return own_code.construct(settings.file, factory, settings.model_extra or {}, ("task",), offered)


class _Caller(nn.Module):
    """A task's `loss` as a module's `forward`, so that what a recording would get wrong is noticed there too."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        self.task, self.model = task, model

    def forward(self, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        return self.task.loss(self.model, dict(batch))


class OwnCriterion:
    def __init__(self, task: Task, model: nn.Module) -> None:
        self.task, self.title = task, type(task).__name__
        self.file = Path(inspect.getfile(inspect.unwrap(type(task).loss)))
        self.defines_outputs = type(task).outputs is not Task.outputs and callable(task.outputs)
        self._caller = _Caller(task, model)
        recording.watch(self._caller)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those that the task holds, itself or in modules. They go to the model's device, and into checkpoints."""
        for name, value in vars(self.task).items():
            if isinstance(value, Tensor):
                yield name, value
            elif isinstance(value, nn.Module):
                inner = [*value.named_parameters(), *value.named_buffers()]
                yield from ((f"{name}.{within}", tensor) for within, tensor in inner)

    def move(self, device: str) -> None:
        trained = set(self._caller.model.parameters())
        for name, tensor in self.tensors():
            if tensor.requires_grad and tensor not in trained:
                raise UserError(
                    f"{self.title}.{name} would not be trained: put it in the model, or call requires_grad_(False)",
                    _KEY,
                )
            if tensor.device != device:
                tensor.array = tensor.to(device).array

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        doing = (
            f"in {self.title}.outputs" if self.defines_outputs else f"as {self.title} defines no outputs(model, batch)"
        )
        with own_code.blamed_on(self.file, _KEY, doing):
            outputs = self.task.outputs(model, dict(batch)) if self.defines_outputs else Task().outputs(model, batch)
        if not isinstance(outputs, Tensor):
            kind = type(outputs).__name__
            raise UserError(
                f"the model gives a {kind}: define {self.title}.outputs(model, batch) to return a tensor", _KEY
            )
        return outputs

    def losses(self, model: nn.Module, batch: Batch, summed: bool) -> Losses:
        samples = next(iter(batch.values())).shape[0]
        with own_code.blamed_on(self.file, _KEY, f"on a batch with {', '.join(map(repr, batch))}"):
            result = self._caller(batch)
        terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in terms:
            raise UserError(f'{self.title}.loss returns {list(terms)}: name the one to train on "loss"', _KEY)
        if len(terms) > 1 + MOST_LOGGED:
            raise UserError(f"{self.title}.loss returns {len(terms)} terms, and may log {MOST_LOGGED}", _KEY)
        terms = {name: self._for_each_sample(name, value, samples) for name, value in terms.items()}
        weight = terms["loss"].new_ones(samples)
        if summed:  # the step expects a weight of 1 for each target, and scales fp16's gradients by that
            targets = batch["target"].numel() // samples if "target" in batch else 1
            terms, weight = {name: value.sum() * targets for name, value in terms.items()}, weight.sum() * targets
        return Losses(terms.pop("loss"), weight, terms)

    def _for_each_sample(self, name: object, value: object, samples: int) -> Tensor:
        """The mean over any further axes. What is only logged may be one number for the batch."""
        if not isinstance(name, str) or name in _TAKEN:
            raise UserError(f"{self.title}.loss cannot log a term as {name!r}: choose another name", _KEY)
        if isinstance(value, Tensor):
            value = widened(value) if value.is_floating_point() else value.float()
            value = value if name == "loss" else value.detach()
            if value.ndim == 0 and name != "loss":
                return value.expand(samples)
            is_flattened = value.ndim == 1 and value.shape[0] % samples == 0
            if value.numel() and (value.shape[:1] == (samples,) or is_flattened):
                return value if value.shape == (samples,) else value.reshape(samples, -1).mean(1)
        got = f"has shape {value.shape}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise UserError(
            f'{self.title}.loss must return a loss for each of the {samples} samples, and "{name}" {got}: '
            'leave out the mean, the sum or item(), as with reduction="none"',
            _KEY,
        )
