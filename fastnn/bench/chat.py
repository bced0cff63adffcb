"""`fastnn bench --chat`: LoRA beside transformers and PEFT, and generation, on a model that is loaded from files."""

import itertools
import logging
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from fastnn import config as configs
from fastnn.bench.session import Session
from fastnn.bench.table import Column
from fastnn.bench.worker import Result
from fastnn.core.children import python_module
from fastnn.errors import RunError, UserError

logger = logging.getLogger("fastnn")


class ChatWorkload(NamedTuple):
    shape: dict[str, int | bool]
    batch_size: int
    recompute: bool = False


def _llama(depth: int, width: int, mlp_width: int, vocabulary: int, tied: bool) -> dict[str, int | bool]:
    sizes = {"depth": depth, "width": width, "heads": 32, "kv_heads": 8, "mlp_width": mlp_width}
    return {**sizes, "vocabulary": vocabulary, "tied": tied, "context": 2048}


WORKLOADS = {
    "llama-1b": ChatWorkload(_llama(16, 2048, 8192, 50_257, tied=True), batch_size=4),
    "llama-8b": ChatWorkload(_llama(32, 4096, 14_336, 128_256, tied=False), batch_size=1, recompute=True),
}
_PROMPT_TOKENS, _NEW_TOKENS = 32, 512
_UNTIMED_TOKENS = 4  # they compile, and capture the graph


def _figure(title: str, key: str, form: str) -> Column:
    return Column(title, max(len(title), 6), lambda row: form.format(row[key]) if key in row else "")


COLUMNS = [
    Column("workload", -10, lambda row: row["workload"]),
    Column("job", -8, lambda row: row["job"]),
    Column("engine", -13, lambda row: row["engine"]),
    _figure("tokens a second", "tokens_per_s", "{:,.0f}"),
    _figure("GiB", "peak_gib", "{:.2f}"),
    _figure("host GiB", "host_gib", "{:.2f}"),
    _figure("÷ fastnn", "speedup", "{:.2f}×"),
    _figure("start-up s", "startup_s", "{:.1f}"),
]


def chat_rows(session: Session, name: str) -> Iterator[Result]:
    """Overrides of the model's sizes change the model that is made."""
    from fastnn.bench.random_model import random_text, save_random_llama
    from fastnn.trainer.settings import RunConfig
    from fastnn.zoo.architectures.llama import LlamaSettings

    if name not in WORKLOADS:
        raise UserError(f"--chat has no workload {name!r}: choose from {', '.join(WORKLOADS)}")
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory(prefix="fastnn-chat-") as scratch:
        model, text, file = (Path(scratch, each) for each in ("model", "text.txt", "lora.yaml"))
        config = {
            "model": {"name": "llama", **workload.shape, "pretrained": str(model), "lora": {"rank": 16}},
            "data": {"type": "text", "path": str(text)},
            "optimizer": {"type": "adamw", "lr": 1e-4, "weight_decay": 0.0},
            "train": {"batch_size": workload.batch_size, "clip_norm": 1.0},
            **({"compute": {"recompute": True}} if workload.recompute else {}),
        }
        file.write_text(configs.dump(settings := configs.load(config, RunConfig, session.overrides).settings))
        shape = configs.validate(LlamaSettings, settings.model.options, ("model",))
        logger.info("Making a model with random weights in %s.", scratch)
        save_random_llama(model, shape, vocabulary := shape.vocabulary or 0)
        text.write_text(random_text(8 * settings.train.batch_size * shape.context, vocabulary))
        prompt, count = (
            random_text(min(_PROMPT_TOKENS, shape.context // 4), vocabulary),
            min(_NEW_TOKENS, shape.context // 2),
        )
        options = {"source": str(model), "prompt": prompt, "device": settings.device, "precision": settings.precision}

        yield from ({"workload": name, "job": "lora", **row} for row in _lora_rows(session, name, file))
        if row := session.attempt(f"{name} generate", "fastnn.bench.chat:measure_decoding", count=count, **options):
            yield {"workload": name, "job": "generate", "engine": "fastnn", **row, "startup_s": _first_token(**options)}


def _lora_rows(session: Session, name: str, config: Path) -> Iterator[Result]:
    ours = session.attempt(
        f"{name} lora",
        "fastnn.bench.chat:measure_lora",
        config=str(config),
        seconds=session.seconds,
        for_peer=bool(session.modes),
    )
    if not ours:
        return
    setting, own_ms = ours["setting"], ours["measured"]["ms"]

    def row(engine: str, measured: Result) -> Result:
        return {
            "engine": engine,
            **setting,
            "tokens_per_s": 1000 * setting["tokens_per_step"] / measured["ms"],
            **measured,
        }

    yield row("fastnn", ours["measured"])
    for mode in session.modes:
        if theirs := session.attempt(
            f"{name} peft-{mode}", "peer", spec=ours["peer"], mode=mode, seconds=session.seconds
        ):
            yield row(f"peft-{mode}", theirs) | {"speedup": theirs["ms"] / own_ms}


def measure_lora(config: str, seconds: float, for_peer: bool, started: float) -> Result:
    """In a process of its own. Host memory is the most that it held, less the pages of mapped files."""
    from fastnn.bench.measure import measure

    process, held, done = psutil.Process(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            memory = process.memory_info()
            held.append(memory.rss - getattr(memory, "shared", 0))

    threading.Thread(target=watch, daemon=True).start()
    result = measure(
        config, False, (), seconds=seconds, profile=False, for_peer=for_peer, ceilings=None, started=started
    )
    done.set()
    result["measured"]["host_gib"] = max(held) / 2**30
    return result


def measure_decoding(source: str, prompt: str, count: int, device: str, precision: str, started: float) -> Result:
    """In a process of its own: greedy text as `generate` makes it, a token at a time."""
    from fastnn import infer

    trained = infer.load(source, device, precision, frozen=True)  # type: ignore[arg-type]
    pieces = infer.generate(trained, prompt, count, temperature=0, stop_at_end_of_text=False)
    times = [time.perf_counter() for _ in itertools.islice(pieces, _UNTIMED_TOKENS, None)]
    return {
        "device": trained.backend.device,
        "device_name": trained.backend.describe()["name"],
        "precision": trained.compute.precision,
        "tokens_per_s": (len(times) - 1) / (times[-1] - times[0]),
        "peak_gib": trained.backend.memory_info().peak / 2**30,
    }


def _first_token(source: str, prompt: str, device: str, precision: str) -> float:
    """Seconds from starting the command to its first token, with the caches that `measure_decoding` filled."""
    options: Sequence[str] = ["--prompt", prompt, "--temperature", "0", "--device", device, "--precision", precision]
    command = python_module("fastnn", "generate", source, *options, "--no-stop", "--max-tokens", "2")
    start = time.perf_counter()
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        echoed = process.stdout.read(len(prompt) + 1)
        seconds = time.perf_counter() - start
        process.communicate()
    if process.returncode or len(echoed) <= len(prompt):
        raise RunError(f"generate ended with status {process.returncode}")
    return seconds
