"""All that `train` does up to the end of its first step, and an account of what it found."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext, suppress

import numpy as np

from fastnn.config import Loaded
from fastnn.config.own_code import blamed_on
from fastnn.core.modes import using
from fastnn.data.base import Dataset
from fastnn.errors import DeviceUnavailableError
from fastnn.nn import Module
from fastnn.tasks import TASKS
from fastnn.tasks.fitting import dry_losses
from fastnn.terminal import aligned
from fastnn.trainer.assemble import TrainSetup, assemble, choose_compute, choose_device, count_steps, resolve
from fastnn.trainer.health import check_skipped
from fastnn.trainer.idle_keys import check_idle_keys
from fastnn.trainer.loop import evaluator_for
from fastnn.trainer.memory import memory_advice
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.supplies import Supplies
from fastnn.zoo import build_model, describe_layers

_MOST_CLASSES_NAMED = 12
_QUICK_STEP = 2e10  # parameters × positions that a CPU gets through in a few seconds
_PIXELS_A_POSITION = 256


def preflight(loaded: Loaded[RunConfig], show: int = 0, trust_code: bool = False) -> Iterator[str]:
    """Paragraphs, each as soon as it is known: the layers are worth seeing even if the model then proves too large."""
    config = loaded.settings
    try:
        backend = choose_device(config)
    except DeviceUnavailableError as error:
        raise DeviceUnavailableError(f"{error}. To check the rest here, add device=cpu", error.key) from error
    precision, supplies = choose_compute(config, backend).precision, Supplies(trust_code=trust_code)
    dataset = supplies.open_data(config)
    config = check_idle_keys(loaded, dataset)
    dataset.verify()
    yield _data(config, dataset)
    yield from dataset.show(show) if show else ()
    resolved = resolve(config, dataset, supplies.earlier(config))
    with using(shapes_only=True):
        outline = build_model(resolved.model, dataset.info, load_pretrained=False)
    if config.task is None:
        with suppress(Exception):  # a model that does not fit the data gets its message below
            yield _layers(outline, dataset)

    size, epoch = config.train.batch_size, dataset.steps_per_epoch(config.train.batch_size)
    trial = _quicker(config, outline, dataset) if backend.device == "cpu" else config
    with memory_advice(config):
        setup = assemble(trial, dataset, backend=backend, total_steps=count_steps(config, dataset), supplies=supplies)
        with closing(setup.batches):
            if config.task is not None:
                yield _layers(setup.model, dataset, lambda: dry_losses(setup.task, setup.model, setup.batches.specs))
            loss = _first_step(setup)
    steps, fewer = setup.total_steps, "" if trial is config else f", on {trial.train.batch_size} samples to save time,"
    yield (
        f"Run: {steps:,} steps of {size:,} samples ({steps / epoch:,.1f} epochs) with "
        f"{config.optimizer.title} at {config.optimizer.resolved().lr:g}, on {backend.device} in {precision}\n"
        f"The first step{fewer} has a loss of {loss:.4g}"
    )


def _quicker(config: RunConfig, model: Module, dataset: Dataset) -> RunConfig:
    """With two samples a step, where a whole batch would keep a CPU busy for long."""
    shape, train = dataset.info.input_shape, config.train
    positions = {"tokens": shape[0] if shape else 1, "image": math.prod(shape[1:]) / _PIXELS_A_POSITION}
    work = (
        sum(each.numel() for each in model.parameters()) * train.batch_size * positions.get(dataset.info.input_kind, 1)
    )
    if work <= _QUICK_STEP or train.batch_size <= 2:
        return config
    size = min(2, train.batch_size // train.accumulate)
    smaller = {"batch_size": size, "accumulate": 1, "eval_batch_size": size}
    return config.model_copy(update={"train": train.model_copy(update=smaller)})


def _first_step(setup: TrainSetup) -> float:
    """Forward, backward, the update, and one batch of validation."""
    with closing(evaluator_for(setup)) as evaluator:
        file = next(iter(setup.config.code_files.values()), None)
        with np.errstate(all="ignore"), blamed_on(file, ("model",), "in the first step") if file else nullcontext():
            setup.step.run()
        (record,) = setup.step.collect()()
        if not record.applied:
            check_skipped(record, setup.compute.precision == "fp16", None)
        evaluator.try_one_batch()
        evaluator.require_metric(setup.config.train.best_metric)
    return record.loss


def _shape(shape: tuple[int, ...] | None) -> str:
    return "?" if shape is None else " × ".join(map(str, shape)) or "1"


def _data(config: RunConfig, dataset: Dataset) -> str:
    info = dataset.info
    outputs = f"{info.outputs:,} {TASKS[info.task].outputs_are}" if info.outputs else ""
    if names := dataset.preprocessor.class_names or dataset.preprocessor.target_names:
        shown = [name if name.isprintable() else ascii(name) for name in names[:_MOST_CLASSES_NAMED]]
        outputs += f": {', '.join(shown)}{', …' if len(names) > len(shown) else ''}"
    tested = f", and {dataset.sizes['test']:,} kept for `eval --split test`" if dataset.sizes.get("test") else ""
    counts = f"{dataset.train_samples:,} training and {dataset.val_samples:,} validation samples{tested}"
    task = f"Task: {config.task.class_name if config.task else info.task}"
    return "\n".join(filter(None, [f"Data: {config.data.type}, {counts}", dataset.summary(), outputs, task]))


def _layers(model: Module, dataset: Dataset, call: Callable[[], object] | None = None) -> str:
    rows = [("layer", "output of one sample", "parameters"), ("input", _shape(dataset.info.input_shape), "")]
    rows += [(name, _shape(shape), f"{count:,}") for name, shape, count in describe_layers(model, dataset.info, call)]
    rows.append(("total", "", f"{sum(parameter.numel() for parameter in model.parameters()):,}"))
    if frozen := sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad):
        rows.append(("of which frozen", "", f"{frozen:,}"))
    return aligned(rows, right=[2])
