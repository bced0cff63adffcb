"""`gradcheck --config`: every trained parameter of a whole model, through the ops that training would run."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from fastnn.check.gradcheck import Differences, Verdict, check_op
from fastnn.core import dtypes, random
from fastnn.core.backend import Array, Backend
from fastnn.core.modes import no_grad
from fastnn.core.op import OPS, Spec
from fastnn.core.tensor import Tensor
from fastnn.data.base import Dataset, Shard
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.step.compile import Compiled
from fastnn.trainer.assemble import choose_compute, choose_device, make_model, resolve
from fastnn.trainer.criterion import data_task, fitted_task
from fastnn.trainer.memory import refuse_if_too_large
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.supplies import Supplies

_SAMPLES = 4
_ELEMENTS = 2
# Initial weights are a special point: zeros hide whole gradients, and put ReLU exactly on its kink.
_JITTER = 0.01


def check_model(config: RunConfig) -> Iterator[Verdict]:
    """A verdict on each parameter. If one fails, a verdict follows on each of the model's ops that is at fault."""
    backend, supplies = choose_device(config), Supplies()
    dataset = supplies.open_data(config)
    config = resolve(config, dataset, supplies.earlier(config))
    compute = choose_compute(config.model_copy(update={"precision": "fp32"}), backend)
    generator = np.random.default_rng(config.seed)
    model = _float64_model(config, dataset, supplies, backend, generator)
    key = backend.upload(np.array([config.seed, 0], np.int64))
    batch = _first_batch(config, dataset, backend, key)
    specs = {name: Spec(each.shape, each.dtype) for name, each in batch.items()}
    criterion = fitted_task(data_task(config, dataset), config, model, specs, None).criterion

    def summed_loss(*fields: Tensor) -> Tensor:
        return criterion.losses(model, dict(zip(batch, fields, strict=True)), summed=True).loss

    compiled = Compiled(summed_loss, compute.fusion)

    def loss() -> Sequence[Tensor]:
        with compute.active(), random.keyed(backend, key):  # the same dropout masks every time
            return compiled(*batch.values())

    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    if not (total := loss()[0]).requires_grad:
        raise UserError("there is nothing to check: the loss depends on no parameter that is trained", ("model",))
    total.backward()
    differences, all_passed = Differences(loss, [np.ones(())], generator), True
    for name, parameter in trained:
        yield (verdict := differences.verdict(name, parameter, _ELEMENTS))
        all_passed &= verdict.passed
    if not all_passed:
        used = sorted({node.op.name for program in compiled.programs.values() for node in program.nodes})
        verdicts = (check_op(name, backend) for name in used if name in OPS)
        yield from (verdict for verdict in verdicts if not verdict.passed)


def _float64_model(
    config: RunConfig, dataset: Dataset, supplies: Supplies, backend: Backend, generator: np.random.Generator
) -> Module:
    refuse_if_too_large(config, dataset.info, backend)
    random.manual_seed(config.seed)
    model = make_model(config, dataset, supplies).double()
    with no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.numpy() + generator.normal(0, _JITTER, parameter.shape))
    return model.to(backend.device)


def _first_batch(config: RunConfig, dataset: Dataset, backend: Backend, key: Array) -> dict[str, Tensor]:
    size = min(_SAMPLES, config.train.batch_size)
    with closing(dataset.train_batches(backend, size, config.seed, Shard())) as batches:
        batches.prepare(0)
        with no_grad(), random.keyed(backend, key, samples=size):
            return {
                name: each.to(dtypes.float64) if dtypes.is_float(each.dtype) else each
                for name, each in batches.batch(key).items()
            }
