"""`python -m fastnn.trainer.soak`: kill a run at random moments, resume it, and compare it with an unbroken one."""

import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import click

from fastnn.core.children import python_module
from fastnn.errors import RunError
from fastnn.files import PARTIAL
from fastnn.trainer import disk
from fastnn.trainer.checkpoint import list_checkpoints, read_checkpoint
from fastnn.trainer.folder import CONFIG, METRICS, SAMPLES, SUMMARY

# Small, with every kind of state that a resume could lose, and saving so often that many kills land in a save.
_CONFIG = """
model:
  layers:
    - conv2d: {out_channels: 8, kernel_size: 3, padding: 1, bias: false}
    - batch_norm2d
    - relu
    - flatten
    - dropout: {p: 0.2}
    - linear: {out_features: 10}
data: {type: digits, augment: {crop_padding: 1}}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: cosine, warmup_steps: 10}
train:
  {batch_size: 32, clip_norm: 1.0, ema_decay: 0.9, log_every: 1, eval_every: 7, eval_batch_size: 512,
   checkpoint_every: 3, keep_checkpoints: 2, report: false}
"""
_STEPS_PER_KILL = 30
_PATIENCE_SECONDS = 600
_COMPARED_IN_SUMMARY = ("status", "step", "val_loss", "best_val_loss", "last_checkpoint", "best_checkpoint")


def run_differences(one: Path, other: Path) -> list[str]:
    """What two runs do not have in common, of their logs, their checkpoints and their results."""

    def contents(run: Path) -> dict[str, object]:
        files = [run / METRICS, run / SAMPLES, *(run / "checkpoints").rglob("*")]
        summary = disk.read_json(run / SUMMARY)
        found = {path.relative_to(run).as_posix(): path.read_bytes() for path in files if path.is_file()}
        return {**found, **{f"{key} in {SUMMARY}": summary.get(key) for key in _COMPARED_IN_SUMMARY}}

    first, second = contents(one), contents(other)
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def _start(*arguments: object) -> subprocess.Popen[bytes]:
    command = python_module("fastnn", "train", *arguments)
    return subprocess.Popen(**command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _expect(process: subprocess.Popen[bytes], *statuses: int) -> int:
    try:
        if (status := process.wait(_PATIENCE_SECONDS)) not in statuses:
            raise RunError(f"exit status {status} from: {' '.join(map(str, process.args))}")  # type: ignore[arg-type]
    finally:
        process.kill()
    return status


def _logged_step(run: Path) -> int:
    try:
        return (run / METRICS).read_bytes().count(b'"train"')
    except FileNotFoundError:
        return 0


def soak(
    folder: Path, kills: int, seed: int = 0, device: str = "auto", say: Callable[[str], None] = print
) -> Counter[str]:
    """Raises RunError unless the two runs in `folder` end alike. Returns how many of each signal landed."""
    (folder / "soak.yaml").write_text(_CONFIG)
    steps, unbroken, broken = _STEPS_PER_KILL * (kills + 1), folder / "unbroken", folder / "broken"
    new = ["--config", folder / "soak.yaml", f"device={device}", f"train.steps={steps}", "--out"]
    _expect(_start(*new, unbroken), 0)
    step_seconds = disk.read_json(unbroken / SUMMARY)["step_ms"] / 1000
    chance, landed, start_up = random.Random(seed), Counter[str](), 0.0
    for kill in range(kills):
        number = chance.choice([signal.SIGKILL] * 4 + [signal.SIGTERM]) if kill else signal.SIGKILL
        goal, moment, early = _logged_step(broken) + chance.randint(4, 16), chance.random(), chance.random() < 0.2
        started = time.monotonic()
        process = _start("--resume", broken) if (broken / CONFIG).exists() else _start(*new, broken)
        if early and start_up:  # late in its start, when it is putting the folder in order
            time.sleep(start_up * (0.7 + 0.3 * moment))
        else:
            while process.poll() is None and _logged_step(broken) < goal:
                time.sleep(0.001)
            start_up = time.monotonic() - started
            time.sleep(moment * (4 * step_seconds + 0.005))
        process.send_signal(number)
        if status := _expect(process, 0, -number, 128 + number):
            landed[number.name] += 1
        for checkpoint in list_checkpoints(broken):
            read_checkpoint(checkpoint, to_train=True)
        torn = ", in a save" if any(broken.glob(f"checkpoints/{PARTIAL}*")) else ""
        when = f"at step {_logged_step(broken)} of {steps}{torn}" if status else "after the run had finished"
        say(f"{kill + 1}/{kills}: {number.name} {when}")
    _expect(_start("--resume", broken), 0)
    if differing := run_differences(unbroken, broken):
        raise RunError(f"the runs in {folder} differ in: {', '.join(differing)}")
    return landed


@click.command(help=__doc__)
@click.option("--kills", type=click.IntRange(1), default=50, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True, help="Decides the signals and their moments.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
def command(kills: int, seed: int, device: str) -> None:
    folder = Path(tempfile.mkdtemp(prefix="fastnn-soak-"))
    try:
        landed = soak(folder, kills, seed, device, click.echo)
    except (RunError, ValueError) as error:
        raise click.ClickException(f"{error}. The runs are kept in {folder}") from None
    shutil.rmtree(folder)
    counts = " and ".join(f"{count} {name}" for name, count in sorted(landed.items()))
    click.echo(f"After {counts or 'no signal'}, the log and every checkpoint have the same bytes as an unbroken run's.")


if __name__ == "__main__":
    command()
