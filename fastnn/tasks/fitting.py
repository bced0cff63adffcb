"""Whether a model gives what a task takes, found from shapes alone."""

import logging
from collections.abc import Mapping

from fastnn import nn
from fastnn.config import own_code
from fastnn.core.backend import get_backend
from fastnn.core.modes import no_grad
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.errors import HostReadError, Key, UserError
from fastnn.nn.objective import LossSettings
from fastnn.ops.constructors import zeros
from fastnn.tasks.base import Batch, Criterion, Losses, Task, keyword_fields
from fastnn.tasks.own import OwnCriterion
from fastnn.tasks.supervised import Supervised
from fastnn.zoo import ModelSettings
from fastnn.zoo.loss_check import check_loss_fits_model
from fastnn.zoo.shapes import SAMPLES, as_held, evaluating, symbolically

logger = logging.getLogger("fastnn")


def _symbolic_batch(model: nn.Module, specs: Mapping[str, Spec], samples: int | None = None) -> Batch:
    backend = next((parameter.backend for parameter in model.parameters()), get_backend("cpu"))
    return {
        name: Tensor(Spec((samples or each.shape[0], *each.shape[1:]), each.dtype, backend))
        for name, each in specs.items()
    }


def dry_outputs(criterion: Criterion, model: nn.Module, specs: Mapping[str, Spec]) -> object:
    with symbolically(model):
        return criterion.outputs(model, _symbolic_batch(model, specs, SAMPLES))


def dry_losses(task: Task, model: nn.Module, specs: Mapping[str, Spec]) -> Losses:
    with symbolically(model):
        return task.criterion.losses(model, _symbolic_batch(model, specs), summed=False)


def check_outputs(task: Task, model: nn.Module, settings: ModelSettings, specs: Mapping[str, Spec]) -> None:
    """For a built-in task."""
    if not isinstance(task, Supervised):
        return
    check_loss_fits_model(settings, task.objective.name)
    key: Key = ("model", "layers", len(settings.layers) - 1) if settings.layers else ("model", "class")
    key = key if settings.name is None else ("model", "name")
    given = keyword_fields(model, specs)
    if unused := [name for name in specs if name not in ("input", "target", *given)]:
        logger.warning(
            "The samples' %s go unused: the model's forward has no such argument.", ", ".join(map(repr, unused))
        )
    others = "".join(f" and {name!r}" for name in given)
    try:
        with own_code.blamed_on(settings.file, key, f"on samples of shape {task.info.input_shape}{others}"):
            outputs = dry_outputs(task, model, specs)
    except HostReadError:
        return  # it branches on values, so only a real batch can tell
    if not isinstance(outputs, Tensor):
        raise UserError(
            f"`forward` must return one tensor, and returns a {type(outputs).__name__}. For more, write a fastnn.Task",
            key,
        )
    if outputs.shape[:1] != (SAMPLES,) or not task.fits(outputs.shape[1:], specs):
        wanted, count = (SAMPLES, *(task.output_shape(specs) or ())), task.info.outputs
        flatten = "flatten, then " if outputs.ndim > len(wanted) else ""
        mend = f"{flatten}a linear layer with out_features {count}" if wanted[-1] == count else f"{count} channels"
        raise UserError(
            f"for {SAMPLES} samples the model gives shape {outputs.shape}, and the data, with {count} "
            f"{task.outputs_are}, needs {wanted}: end with {mend}",
            key,
        )
    if task.objective.name == "nll":
        _require_log_probabilities(task, model, specs, outputs.device)


def _require_log_probabilities(task: Task, model: nn.Module, specs: Mapping[str, Spec], device: str) -> None:
    """On anything else, nll falls without end."""
    batch = {name: zeros((1, *spec.shape[1:]), dtype=spec.dtype, device=device) for name, spec in specs.items()}
    with evaluating(model), as_held(model), no_grad():
        totals = task.outputs(model, batch).exp().sum(1 if task.predicts_masks else -1)
    if ((totals - 1).abs() > 0.01).any().item():
        raise UserError(
            "nll needs log-probabilities, and this model gives none: end it with log_softmax, or use cross_entropy",
            ("loss", "type"),
        )


def with_own_loss(task: Task, own: Task, model: nn.Module, specs: Mapping[str, Spec]) -> Task:
    """`own` calls the model. The data's task still judges the outputs, if they are of the kind that it takes."""
    criterion = OwnCriterion(own, model)
    criterion.move(next((parameter.device for parameter in model.parameters()), "cpu"))
    try:
        outputs = dry_outputs(criterion, model, specs)
        judged = isinstance(outputs, Tensor) and outputs.shape[:1] == (SAMPLES,) and task.fits(outputs.shape[1:], specs)
    except HostReadError:
        judged = criterion.defines_outputs
    except UserError:
        if criterion.defines_outputs and "target" in specs:
            raise
        judged = False  # the model takes other arguments than the input alone
    if not judged:
        info, preprocessor, task = task.info, task.preprocessor, Task()
        task.bind(info, preprocessor, LossSettings(), None)
    task.criterion = criterion
    return task
