"""The trainer's own step on one workload or config, timed."""

import math
import time
from collections.abc import Sequence

from fastnn import config as configs
from fastnn.bench.ceilings import Ceilings, measure_ceilings
from fastnn.bench.flops import training_flops
from fastnn.bench.matching import describe_for_peer
from fastnn.bench.profile import by_op, kernel_rows, unfused
from fastnn.bench.timing import time_steps
from fastnn.bench.workloads import WORKLOADS
from fastnn.core import dtypes
from fastnn.core.backend import Timing
from fastnn.data.synthetic import SyntheticDataset
from fastnn.errors import RunError, UserError
from fastnn.files import JsonObject
from fastnn.step.train import TrainStep
from fastnn.trainer.assemble import TrainSetup, assemble
from fastnn.trainer.settings import RunConfig
from fastnn.zoo import model_needs

_RESIDENT_BATCHES = 4  # of random samples; they count towards peak memory


def assemble_source(source: str, is_workload: bool, overrides: Sequence[str] = ()) -> TrainSetup:
    """A workload gets random data, and a config its own."""
    if is_workload and any(override.startswith(("data.", "data=")) for override in overrides):
        raise UserError(f"{source} trains on random data, so `data` cannot be overridden: use --config")
    loaded = configs.load(WORKLOADS[source].config if is_workload else source, RunConfig, overrides)
    config, dataset = loaded.settings, None
    with loaded.located():
        if is_workload:
            info = WORKLOADS[source].info_for(model_needs(config.model))
            dataset = SyntheticDataset(info, _RESIDENT_BATCHES * config.train.batch_size)
        return assemble(config, dataset)


def measure(
    source: str,
    is_workload: bool,
    overrides: Sequence[str],
    *,
    seconds: float,
    profile: bool,
    for_peer: bool,
    ceilings: Sequence[float] | None,
    started: float,
) -> JsonObject:
    """`started` is when this process was. `ceilings` are measured here unless they are given."""
    setup = assemble_source(source, is_workload, overrides)
    config, step, backend, info = setup.config, setup.step, setup.backend, setup.dataset.info
    try:
        step.run()
        backend.synchronize()
        startup = time.time() - started
        peer = describe_for_peer(setup) if for_peer else None
        taken = time_steps(step.run, backend.synchronize, seconds)
        peak = backend.memory_info().peak
        loss = last_loss(step)
        with setup.compute.active():
            limits = (
                Ceilings(*ceilings) if ceilings else measure_ceilings(backend, setup.compute.half or dtypes.float32)
            )
        ops = by_op(kernel_rows(lambda: _profile_step(step), limits)) if profile else None
    finally:
        setup.batches.close()
    tokens = config.train.batch_size * info.input_shape[0] if info.input_kind == "tokens" else None
    return {
        "measured": {
            **taken._asdict(),
            "startup_s": startup,
            "peak_gib": peak / 2**30,
            "parameters": sum(parameter.numel() for parameter in setup.model.parameters()),
            "loss": loss,
            "versions": backend.describe(),
            **({"profile": ops, "unfused": unfused(ops, bool(step.schedules))} if ops else {}),
        },
        "setting": {
            "device": backend.device,
            "device_name": backend.describe()["name"],
            "precision": setup.compute.precision,
            "batch_size": config.train.batch_size,
            "tokens_per_step": tokens,
            "flops_per_step": step_flops(step),
            **limits._asdict(),
        },
        "peer": peer,
    }


def last_loss(step: TrainStep) -> float:
    """A skipped update is quick, and so is arithmetic on NaN. Only fp16 skips some, as it finds its loss scale."""
    records = step.collect()()
    skipped = sum(not record.applied for record in records)
    if not math.isfinite(records[-1].loss) or skipped > (step.compute.precision == "fp16") * len(records) // 2:
        raise RunError(
            f"{skipped} of {len(records)} steps had no finite gradient, so the time would not be that of real "
            "training: lower optimizer.lr"
        )
    return records[-1].loss


def _profile_step(step: TrainStep) -> list[Timing]:
    return step.backend.profile(lambda: step.run(eagerly=True))


def step_flops(step: TrainStep) -> int | None:
    """None for a model that cannot be recorded."""
    if not step.loss.recordable:
        return None
    by_size = {program.inputs[0].shape[0]: training_flops(program) for program in step.loss.programs.values()}
    return sum(by_size[end - start] for start, end in step.micro_batches)
