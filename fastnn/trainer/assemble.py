"""From a config to a step that is ready to run. `train` and `bench` both come through here."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fastnn import cuda
from fastnn.core import dtypes
from fastnn.core.backend import Backend, get_backend
from fastnn.core.random import manual_seed
from fastnn.data.base import Batches, Dataset
from fastnn.errors import ShapeError, UserError
from fastnn.nn import Module
from fastnn.optim import EMA, FusedOptimizer
from fastnn.optim.settings import build_optimizer, rate_function
from fastnn.step.options import Compute, choose_precision
from fastnn.step.train import TrainStep
from fastnn.tasks import TASKS, Task
from fastnn.tasks.own import MOST_LOGGED
from fastnn.trainer.criterion import StepLoss, data_task, fitted_task, training_criterion, training_data
from fastnn.trainer.earlier import EarlierRun
from fastnn.trainer.memory import refuse_if_too_large
from fastnn.trainer.settings import DEFAULT_STEPS, MAX_STEPS, RunConfig
from fastnn.trainer.supplies import Supplies
from fastnn.trainer.world import World
from fastnn.zoo import build_model, resolve_model
from fastnn.zoo.base_model import own_state
from fastnn.zoo.placement import MisfitError, Placement

logger = logging.getLogger("fastnn")

_EVAL_EVERY = 250


@dataclass
class TrainSetup:
    config: RunConfig  # resolved, but for a device or precision of `auto`
    backend: Backend
    compute: Compute
    dataset: Dataset
    batches: Batches
    model: Module
    task: Task
    optimizer: FusedOptimizer
    ema: EMA | None
    step: TrainStep
    total_steps: int
    rate: Callable[[int], float]  # the schedule's multiplier; steps count from 0
    logged: Sequence[str]  # the names of `Record.logged`, once a step has run


def choose_device(config: RunConfig, world: World | None = None) -> Backend:
    """Under a launcher, `auto` and `cuda` give each rank of a machine its own GPU, while there are enough."""
    device = config.device
    if device != "cpu" and config.data.decodes_on_gpu:
        # Of the default 8 queues, nvJPEG's streams share each with the step's graph, and wait for it to end. The
        # driver reads this as it starts. Other runs go without: a GPU has such queues for only a dozen processes.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if device == "auto":
        count, problem = cuda.probe()
        device = "cuda" if count else "cpu"
        logger.info("device: auto chose %s", "the GPU" if count else f"the CPU: {problem}")
    if device == "cuda" and world and world.size > 1 and cuda.device_count():
        device = f"cuda:{world.local_rank % cuda.device_count()}"
    return get_backend(device)


def choose_compute(config: RunConfig, backend: Backend) -> Compute:
    cuda.choose_kernels_for(config.compute.generation)
    return Compute(
        choose_precision(config.precision, backend),
        config.deterministic,
        explicit_convolution=config.compute.convolution == "explicit",
        explicit_attention=config.compute.attention == "explicit",
        fusion=config.compute.fusion,
        recompute=config.compute.recompute,
        replay=config.compute.replay,
    )


def count_steps(config: RunConfig, dataset: Dataset) -> int:
    train = config.train
    if not train.epochs:
        return train.steps or DEFAULT_STEPS
    steps = train.epochs * dataset.steps_per_epoch(train.batch_size)
    if not 1 <= steps <= MAX_STEPS:
        raise UserError(f"that is {steps:,} steps, and a run has from 1 to {MAX_STEPS:,}", ("train", "epochs"))
    return steps


def resolve(config: RunConfig, dataset: Dataset, earlier: EarlierRun | None = None) -> RunConfig:
    """Fill in what depends on the data, on model cards and on an earlier run; refuse what does not fit the data."""
    train = config.train
    if train.sample.prompt and TASKS[dataset.info.task].writes_text and dataset.preprocessor.tokenizer:
        try:
            dataset.preprocessor.tokenizer.encode(train.sample.prompt)
        except UserError as error:
            raise UserError(str(error), ("train", "sample", "prompt")) from None
    steps = count_steps(config, dataset)
    eval_every = train.eval_every or (steps // train.epochs if train.epochs else _EVAL_EVERY)
    filled = {
        "steps": None if train.epochs else steps,
        "eval_every": eval_every,
        "checkpoint_every": train.checkpoint_every or eval_every,
    }
    model = earlier.for_outputs(earlier.completed(config.model), dataset.info) if earlier else config.model
    model = resolve_model(model, dataset.info)
    return config.model_copy(
        update={"model": model, "optimizer": config.optimizer.resolved(), "train": train.model_copy(update=filled)}
    )


def assemble(
    config: RunConfig,
    dataset: Dataset | None = None,
    world: World | None = None,
    weights: Mapping[str, np.ndarray] | None = None,
    backend: Backend | None = None,
    total_steps: int | None = None,
    supplies: Supplies | None = None,
) -> TrainSetup:
    """A resumed run brings `weights`, in place of initial or published ones, and may bring its `total_steps`."""
    world, supplies = world or World(), supplies or Supplies()
    _check_division(config, world)
    backend = backend or choose_device(config, world)
    compute = choose_compute(config, backend)
    with world.leader_first():
        dataset = dataset or supplies.open_data(config)
        config = resolve(config, dataset, supplies.earlier(config) if weights is None else None)
        task, source = data_task(config, dataset), supplies.teacher(config)
        if supplies.model is None:
            refuse_if_too_large(config, dataset.info, backend)
        if config.distill and source:  # a run's best checkpoint may be another one by the time that this resumes
            config = config.model_copy(update={"distill": config.distill.model_copy(update={"teacher": source.place})})
        teacher = source.load(backend, compute, frozen=True, merged=True) if source else None
        manual_seed(config.seed)
        model = make_model(config, dataset, supplies, weights, Placement(backend, compute.half))
    world.adopt_leaders([*(each for each in model.parameters() if not each.in_base), *model.buffers()])

    total_steps = total_steps or count_steps(config, dataset)
    rate = rate_function(config.schedule, config.optimizer.lr, total_steps)
    if (warmup := config.schedule.warmup_steps or 0) > total_steps:
        logger.warning(
            "The run's %d steps end inside its warm-up of %d: lower schedule.warmup_steps.", total_steps, warmup
        )

    batches = training_data(config, dataset, task, backend, world)
    try:
        task = fitted_task(task, config, model, batches.specs, supplies.task)
        task.require_validation(dataset)
        loss = StepLoss(training_criterion(config, dataset, task, teacher), model, batches.specs)
        optimizer = build_optimizer(
            config.optimizer, model.named_parameters(), lambda: loss.dry_run(batches.specs, backend)
        )
        changing = {name: each for name, each in own_state(model).items() if each.dtype not in dtypes.HALVES}
        ema = EMA(changing, config.train.ema_decay, optimizer) if config.train.ema_decay else None
        step = world.train_step(
            loss,
            optimizer,
            batches,
            compute,
            seed=config.seed,
            rate=rate,
            clip_norm=config.train.clip_norm,
            accumulate=config.train.accumulate,
            logged=MOST_LOGGED if config.task or config.distill else 0,
            frozen=[parameter for parameter in model.parameters() if not parameter.requires_grad],
            after_update=ema.update if ema else None,
        )
    except BaseException as error:
        batches.close()
        if isinstance(error, ShapeError):
            micro_batch = config.train.batch_size // world.size // config.train.accumulate
            raise UserError(
                f"the model cannot train on {micro_batch} sample(s) at once: {error}", ("model",)
            ) from error
        raise
    return TrainSetup(
        config, backend, compute, dataset, batches, model, task, optimizer, ema, step, total_steps, rate, loss.logged
    )


def make_model(
    config: RunConfig,
    dataset: Dataset,
    supplies: Supplies,
    weights: Mapping[str, np.ndarray] | None = None,
    placement: Placement | None = None,
) -> Module:
    """From a resolved config."""
    earlier, start = supplies.earlier(config) if weights is None else None, None
    if earlier:
        start = functools.partial(earlier.weights, info=dataset.info, preprocessor=dataset.preprocessor)
    try:
        return build_model(
            config.model,
            dataset.info,
            weights=None if weights is None else lambda _: weights,
            placement=placement,
            start=start,
            classes=dataset.preprocessor.class_names,
            made=supplies.model,
        )
    except MisfitError as error:
        raise UserError(f"the checkpoint is of another model: {error}", ("model",)) from None


def _check_division(config: RunConfig, world: World) -> None:
    size, ranks = config.train.batch_size, world.size
    if size % ranks:
        nearest = [each for each in (size // ranks * ranks, (size // ranks + 1) * ranks) if each]
        raise UserError(
            f"a batch of {size} cannot be divided among {ranks} ranks: use {' or '.join(map(str, nearest))}",
            ("train", "batch_size"),
        )
    if config.train.accumulate > size // ranks:
        raise UserError(
            f"each of the {ranks} ranks has {size // ranks} sample(s) of a batch, so it cannot run more micro-batches",
            ("train", "accumulate"),
        )
