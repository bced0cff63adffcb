"""One mode of the peer on one workload, timed."""

import functools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from fastnn.bench.peer.lora import AdaptedModel
from fastnn.bench.peer.models import build_model, parameter_count
from fastnn.bench.peer.step import PeerStep, tune_libraries
from fastnn.bench.timing import time_steps
from fastnn.core.backend import get_backend
from fastnn.errors import RunError
from fastnn.files import JsonObject


def measure(spec: JsonObject, mode: str, seconds: float, started: float) -> JsonObject:
    """`spec` is what `describe_for_peer` made of a config. `started` is when this process was."""
    step, batch = prepare(spec, mode)
    on_gpu = step.device.type == "cuda"
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    run: Callable[[], Tensor] = step.captured(*batch) if mode == "graph" else functools.partial(step, *batch)
    run()
    synchronize()
    startup = time.time() - started
    if on_gpu and mode != "graph":
        torch.cuda.reset_peak_memory_stats()  # cudnn.benchmark's trials are no part of a step
    taken = time_steps(run, synchronize, seconds)
    peak = torch.cuda.max_memory_allocated() if on_gpu else get_backend("cpu").memory_info().peak
    if not math.isfinite(loss := run().item()):
        raise RunError(f"the loss became {loss}, so the time would not be that of real training")
    return {
        **taken._asdict(),
        "startup_s": startup,
        **({} if mode == "eager" else {"compile_cache": "warm" if _compile_cache_was_hit() else "cold"}),
        "peak_gib": peak / 2**30,
        "parameters": parameter_count(step.model),
        "loss": loss,
        "versions": {"torch": str(torch.__version__), "cudnn": str(torch.backends.cudnn.version())},
    }


def precompile(spec: JsonObject) -> JsonObject:
    """Fill torch.compile's caches on disk, with one step."""
    from torch._inductor import config as inductor

    inductor.autotune_local_cache = False  # what is timed on a crowded GPU must not choose the kernels of a later run
    step, batch = prepare(spec, "compile")
    torch.backends.cudnn.benchmark = False  # its choices die with the process, and would only crowd the GPU
    return {"loss": step(*batch).item()}


def prepare(spec: JsonObject, mode: str) -> tuple[PeerStep, tuple[Tensor, Tensor]]:
    device = torch.device(spec["device"])
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise RunError(f"PyTorch {torch.__version__} cannot use the GPU: install a build of it with CUDA")
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    tune_libraries(spec["precision"])
    with device:
        described = spec["model"]
        model = (
            AdaptedModel(described, spec["precision"]) if "lora" in described else build_model(described, spec["info"])
        )
        return PeerStep(model, spec, mode), _random_batch(spec)


def _random_batch(spec: JsonObject) -> tuple[Tensor, Tensor]:
    """It stays on the device, so the peer pays nothing for its data."""
    info = spec["info"]
    shape = (spec["batch_size"], *info["input_shape"])
    targets = torch.randint(info["outputs"], shape if info["task"] == "language_model" else shape[:1])
    if info["input_kind"] == "tokens":
        return torch.randint(info["vocabulary"] or info["outputs"], shape), targets
    inputs = torch.randn(shape)
    return inputs.to(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs, targets


def _compile_cache_was_hit() -> bool:
    from torch._dynamo.utils import counters

    return bool(counters["inductor"]["fxgraph_cache_hit"] or counters["aot_autograd"]["autograd_cache_hit"])
