"""From a config to its task, and to what training draws and minimises: balanced, distilled, or the user's own."""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from fastnn.core.backend import Backend
from fastnn.core.op import Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import Batches, Dataset
from fastnn.data.resident import SampleDataset
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.step.trace import Program
from fastnn.tasks import Task, build_task
from fastnn.tasks.base import Criterion
from fastnn.tasks.distillation import Distillation
from fastnn.tasks.fitting import check_outputs, with_own_loss
from fastnn.tasks.own import build_own_task
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.source import Trained
from fastnn.trainer.world import World
from fastnn.zoo.shapes import symbolically

logger = logging.getLogger("fastnn")


def data_task(config: RunConfig, dataset: Dataset) -> Task:
    task = build_task(dataset.info, dataset.preprocessor, config.loss, config.train.threshold)
    task.best_metric = config.train.best_metric
    return task


def fitted_task(task: Task, config: RunConfig, model: Module, specs: Mapping[str, Spec], own: Task | None) -> Task:
    """The data's `task`, once the model is known to fit it, and with the user's own loss if there is one."""
    if config.task is None:
        check_outputs(task, model, config.model, specs)
        return task
    fitted = with_own_loss(task, own or build_own_task(config.task, task.info), model, specs)
    if fitted.name != task.name:
        own_name = config.task.class_name
        logger.info("Only the loss is scored. For the metrics of %s, define %s.outputs.", task.name, own_name)
    return fitted


def training_data(config: RunConfig, dataset: Dataset, task: Task, backend: Backend, world: World) -> Batches:
    arguments = backend, config.train.batch_size, config.seed, world.shard
    if getattr(config.data, "balance", None) != "sampling":
        return dataset.train_batches(*arguments)
    assert isinstance(dataset, SampleDataset)
    return dataset.weighted_batches(task.sampling_weights(_train_targets(dataset)), *arguments)


def _train_targets(dataset: Dataset) -> np.ndarray:
    if (targets := dataset.targets("train")) is None:
        raise UserError("this data has no classes at hand to balance: remove it", ("data", "balance"))
    return targets


def training_criterion(config: RunConfig, dataset: Dataset, task: Task, teacher: Trained | None) -> Criterion:
    is_weighted = getattr(config.data, "balance", None) == "weights"
    criterion = task.balanced(_train_targets(dataset)) if is_weighted else task.criterion
    if config.distill and teacher:
        return Distillation(config.distill, task, criterion, teacher.model, teacher.task())
    return criterion


class StepLoss:
    """A criterion as the step calls it: on a flat sequence of tensors, for a flat sequence of sums."""

    def __init__(self, criterion: Criterion, model: Module, fields: Iterable[str]) -> None:
        self.criterion, self.model, self.fields = criterion, model, list(fields)
        self.logged: list[str] = []  # the further sums' names, from the first call on

    def __call__(self, *batch: Tensor) -> list[Tensor]:
        losses = self.criterion.losses(self.model, dict(zip(self.fields, batch, strict=True)), summed=True)
        if self.logged and losses.logged.keys() != set(self.logged):
            raise UserError(
                f"the loss logged {self.logged}, then {[*losses.logged]}: keep them the same", ("task", "class")
            )
        self.logged[:] = self.logged or losses.logged
        return [losses.loss, losses.weight, *(losses.logged[name] for name in self.logged)]

    def dry_run(self, specs: Mapping[str, Spec], backend: Backend) -> Program:
        batch = {name: Tensor(Spec(spec.shape, spec.dtype, backend)) for name, spec in specs.items()}
        with symbolically(self.model) as recorder:
            loss = self.criterion.losses(self.model, batch, summed=True).loss
        return Program(list(batch.values()), recorder.nodes, [loss])
