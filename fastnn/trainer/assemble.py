"""From a config to a step that is ready to run. `train` and `bench` both come through here."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastnn import cuda
from fastnn.core import dtypes
from fastnn.core.backend import Backend, get_backend
from fastnn.core.random import manual_seed
from fastnn.core.tensor import Tensor
from fastnn.data import open_dataset
from fastnn.data.base import Batches, Dataset
from fastnn.errors import ShapeError, UserError
from fastnn.nn import Module
from fastnn.nn.objective import Objective, build_objective
from fastnn.optim import EMA, FusedOptimizer
from fastnn.optim.settings import build_optimizer, rate_function
from fastnn.step.options import Compute, choose_precision
from fastnn.step.train import TrainStep
from fastnn.trainer.memory import refuse_if_too_large
from fastnn.trainer.settings import DEFAULT_STEPS, MAX_STEPS, RunConfig
from fastnn.trainer.world import World
from fastnn.zoo import build_model, model_needs, resolve_model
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
    objective: Objective
    optimizer: FusedOptimizer
    ema: EMA | None
    step: TrainStep
    total_steps: int
    rate: Callable[[int], float]  # the schedule's multiplier; steps count from 0


def choose_device(config: RunConfig, world: World | None = None) -> Backend:
    """Under a launcher, `auto` and `cuda` give each rank of a machine its own GPU, while there are enough."""
    device = config.device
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
        replay=config.compute.replay,
    )


def open_data(config: RunConfig) -> Dataset:
    return open_dataset(config.data, model_needs(config.model), config.seed)


def count_steps(config: RunConfig, dataset: Dataset) -> int:
    train = config.train
    if not train.epochs:
        return train.steps or DEFAULT_STEPS
    steps = train.epochs * dataset.steps_per_epoch(train.batch_size)
    if not 1 <= steps <= MAX_STEPS:
        raise UserError(f"that is {steps:,} steps, and a run has from 1 to {MAX_STEPS:,}", ("train", "epochs"))
    return steps


def resolve(config: RunConfig, dataset: Dataset) -> RunConfig:
    """Fill in what depends on the data and on model cards, and refuse what does not fit the data."""
    train = config.train
    if train.best_metric == "accuracy" and dataset.info.task == "regression":
        raise UserError("regression has no accuracy: use loss", ("train", "best_metric"))
    if train.sample.prompt and dataset.info.task == "language_model" and dataset.preprocessor.tokenizer:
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
    model = resolve_model(config.model, dataset.info)
    return config.model_copy(update={"model": model, "train": train.model_copy(update=filled)})


def assemble(
    config: RunConfig,
    dataset: Dataset | None = None,
    world: World | None = None,
    weights: Mapping[str, np.ndarray] | None = None,
    backend: Backend | None = None,
    total_steps: int | None = None,
) -> TrainSetup:
    """A resumed run brings `weights`, in place of initial or published ones, and may bring its `total_steps`."""
    world = world or World()
    _check_division(config, world)
    backend = backend or choose_device(config, world)
    compute = choose_compute(config, backend)
    with world.leader_first():
        dataset = dataset or open_data(config)
        config = resolve(config, dataset)
        objective = _fitting_objective(config, dataset)
        refuse_if_too_large(config, dataset.info, backend)
        manual_seed(config.seed)
        try:
            stored, placement = None if weights is None else lambda _: weights, Placement(backend, compute.half)
            model = build_model(config.model, dataset.info, weights=stored, placement=placement)
        except MisfitError as error:
            raise UserError(f"the checkpoint is of another model: {error}", ("model",)) from None
    world.adopt_leaders([*(each for each in model.parameters() if not each.in_base), *model.buffers()])

    optimizer = build_optimizer(config.optimizer, model.named_parameters())
    total_steps = total_steps or count_steps(config, dataset)
    changing = {name: each for name, each in own_state(model).items() if each.dtype not in dtypes.HALVES}
    ema = EMA(changing, config.train.ema_decay, optimizer) if config.train.ema_decay else None
    rate = rate_function(config.schedule, config.optimizer.lr, total_steps)
    if (warmup := config.schedule.warmup_steps or 0) > total_steps:
        logger.warning(
            "The run's %d steps end inside its warm-up of %d: lower schedule.warmup_steps.", total_steps, warmup
        )

    def loss(*batch: Tensor) -> Any:
        return objective(model(*batch[:-1]), batch[-1])

    batches = dataset.train_batches(backend, config.train.batch_size, config.seed, world.shard)
    try:
        step = world.train_step(
            loss,
            optimizer,
            batches,
            compute,
            seed=config.seed,
            rate=rate,
            clip_norm=config.train.clip_norm,
            accumulate=config.train.accumulate,
            frozen=[parameter for parameter in model.parameters() if not parameter.requires_grad],
            after_update=ema.update if ema else None,
        )
    except BaseException as error:
        batches.close()
        if isinstance(error, ShapeError):
            micro_batch = batches.specs["input"].shape[0] // config.train.accumulate
            raise UserError(
                f"the model cannot train on {micro_batch} sample(s) at once: {error}", ("model",)
            ) from error
        raise
    return TrainSetup(
        config, backend, compute, dataset, batches, model, objective, optimizer, ema, step, total_steps, rate
    )


def _fitting_objective(config: RunConfig, dataset: Dataset) -> Objective:
    objective = build_objective(config.loss, dataset.info.task)
    if objective.needs_raw_targets:
        probe = np.ones((2, dataset.info.outputs)) * [[0], [1]]
        if not np.array_equal(dataset.preprocessor.target_values(probe), probe):
            raise UserError(
                f"{objective.name} needs the targets as they are in the data: set data.standardize_targets to false",
                ("loss", "type"),
            )
    return objective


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
