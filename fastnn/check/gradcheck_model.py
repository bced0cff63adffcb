"""`gradcheck --config`: every trained parameter of a whole model, through the ops that training would run."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from fastnn.check.gradcheck import Differences, Verdict, check_op
from fastnn.core import dtypes, random
from fastnn.core.backend import Array, Backend
from fastnn.core.modes import no_grad
from fastnn.core.op import OPS
from fastnn.core.tensor import Tensor
from fastnn.data.base import Dataset, Shard
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.nn.objective import build_objective
from fastnn.step.compile import Compiled
from fastnn.trainer.assemble import choose_compute, choose_device, open_data, resolve
from fastnn.trainer.memory import refuse_if_too_large
from fastnn.trainer.settings import RunConfig
from fastnn.zoo import build_model

_SAMPLES = 4
_ELEMENTS = 2
# Initial weights are a special point: zeros hide whole gradients, and put ReLU exactly on its kink.
_JITTER = 0.01


def check_model(config: RunConfig) -> Iterator[Verdict]:
    """A verdict on each parameter. If one fails, a verdict follows on each of the model's ops that is at fault."""
    backend, dataset = choose_device(config), open_data(config)
    config = resolve(config, dataset)
    compute = choose_compute(config.model_copy(update={"precision": "fp32"}), backend)
    generator = np.random.default_rng(config.seed)
    model = _float64_model(config, dataset, backend, generator)
    objective = build_objective(config.loss, dataset.info.task)
    key = backend.upload(np.array([config.seed, 0], np.int64))
    batch = _first_batch(config, dataset, backend, key)
    compiled = Compiled(lambda *each: objective(model(*each[:-1]), each[-1])[:1], compute.fusion)

    def loss() -> Sequence[Tensor]:
        with compute.active(), random.keyed(backend, key):  # the same dropout masks every time
            return compiled(*batch)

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


def _float64_model(config: RunConfig, dataset: Dataset, backend: Backend, generator: np.random.Generator) -> Module:
    refuse_if_too_large(config, dataset.info, backend)
    random.manual_seed(config.seed)
    model = build_model(config.model, dataset.info).double()
    with no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.numpy() + generator.normal(0, _JITTER, parameter.shape))
    return model.to(backend.device)


def _first_batch(config: RunConfig, dataset: Dataset, backend: Backend, key: Array) -> list[Tensor]:
    size = min(_SAMPLES, config.train.batch_size)
    with closing(dataset.train_batches(backend, size, config.seed, Shard())) as batches:
        batches.prepare(0)
        with no_grad(), random.keyed(backend, key, samples=size):
            return [
                each.to(dtypes.float64) if dtypes.is_float(each.dtype) else each for each in batches.batch(key).values()
            ]
