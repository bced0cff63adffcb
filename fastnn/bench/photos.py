"""`fastnn bench --photos`: a workload trained from JPEG files, beside its step alone and PyTorch's DataLoader."""

import contextlib
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fastnn.bench.session import Session
from fastnn.bench.table import Column
from fastnn.bench.worker import Result
from fastnn.bench.workloads import WORKLOADS
from fastnn.core.cache import cache_root
from fastnn.core.cpu import usable_cores
from fastnn.data.images.workers import Workers
from fastnn.errors import UserError

logger = logging.getLogger("fastnn")

CROP_AREAS = (0.08, 1.0)
_SIZES = [(375, 500), (375, 500), (333, 500), (500, 375)]  # ImageNet's commonest
_SCENES = 5
_IN_THIS_PROCESS = 1000  # photos
_QUALITY = 93  # with the scenes' grain, a file has about ImageNet's average of 110 kB
_EPOCHS = 3
_UNTIMED_STEPS = 8  # they compile, and use up what was loaded meanwhile

COLUMNS = [
    Column("workload", -16, lambda row: row["workload"]),
    Column("engine", -13, lambda row: row["engine"]),
    Column("step alone", 10, lambda row: f"{row['step_per_s']:,.0f}"),
    Column("first epoch", 11, lambda row: f"{row['first_epoch_per_s']:,.0f}"),
    Column("later", 8, lambda row: f"{row['later_epochs_per_s']:,.0f}"),
    Column("of step", 10, lambda row: f"{row['first_epoch_share']:.0%}, {row['later_epochs_share']:.0%}"),
    Column("start-up s", -10, lambda row: f"{row['startup_s']:.1f}"),
]


def title(row: Result) -> str:
    return (
        f"{row['device_name']} ({row['device']}), {row['precision']}, {row['cores']} cores: images a second, from "
        f"{row['photos']:,} JPEG files of {row['photo_kb']:.0f} kB"
    )


def photo_rows(session: Session, workload: str, count: int) -> Iterator[Result]:
    """Each engine's step alone, on random data, and then the same from photos."""
    info = WORKLOADS[workload].info
    if info.input_kind != "image" or info.input_shape[0] != 3:
        raise UserError(f"{workload} takes no colour images, so it does not go with --photos")
    with tempfile.TemporaryDirectory(prefix="fastnn-photos-") as folder:
        logger.info("Making %s photos in %s.", f"{count:,}", folder)
        photo_bytes = make_photos(Path(folder, "photos"), count, min(info.outputs, count))
        shared = {"photos": count, "photo_kb": photo_bytes / 1000, "cores": usable_cores()}
        without_data = [override for override in session.overrides if not override.startswith("data.")]
        peer = None
        for alone in replace(session, overrides=without_data).rows([workload]):
            label = f"{workload} {alone['engine']} from photos"
            if alone["engine"] == "fastnn":
                arguments = {
                    "workload": workload,
                    "overrides": list(session.overrides),
                    "for_peer": bool(session.modes),
                }
                measured = session.attempt(label, "photos", folder=folder, **arguments)
                peer = measured and measured.pop("peer")
            else:
                mode = alone["engine"].removeprefix("torch-")
                measured = peer and session.attempt(label, "peer_photos", folder=folder, spec=peer, mode=mode)
            if measured:
                rate = alone["samples_per_s"]
                shares = {f"{name}_share": measured[f"{name}_per_s"] / rate for name in ("first_epoch", "later_epochs")}
                setting = {key: alone[key] for key in ("workload", "engine", "device", "device_name", "precision")}
                yield {**setting, "batch_size": alone["batch_size"], **shared, "step_per_s": rate, **measured, **shares}


def make_photos(root: Path, count: int, classes: int) -> float:
    """`count` files in `train/`, and one in `val/`. Returns their average size in bytes."""
    workers = Workers(usable_cores(), in_processes=count > _IN_THIS_PROCESS)
    sizes = list(workers.each(functools.partial(_save_photo, root, count, classes), range(count + 1)))
    workers.rest()
    return float(np.mean(np.array(sizes)))


def _save_photo(root: Path, count: int, classes: int, number: int) -> int:
    (height, width), generator = _SIZES[number % len(_SIZES)], np.random.default_rng(number)
    top, left = generator.integers(200, size=2).tolist()
    path = root / ("train" if number < count else "val") / f"{number % classes:04}" / f"{number}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    _scene(number % _SCENES).crop((left, top, left + width, top + height)).save(path, quality=_QUALITY)
    return path.stat().st_size


@functools.cache
def _scene(seed: int, side: int = 700) -> Image.Image:
    """Blotches at every scale, and grain, so that it is as slow to decode as a photo."""
    generator = np.random.default_rng(seed)
    values = generator.normal(128, 12, (side, side, 1))
    for cells, strength in [(6, 50), (24, 25), (90, 14), (350, 9)]:
        blotches = generator.normal(128, strength, (cells, cells, 1)) + generator.normal(
            0, strength / 2, (cells, cells, 3)
        )
        enlarged = Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize(
            (side, side), Image.Resampling.BILINEAR
        )
        values = values + np.asarray(enlarged) - 128
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def time_epochs(
    step: Callable[[], object], synchronize: Callable[[], object], steps: int, batch_size: int, started: float
) -> Result:
    """Every engine is timed by this. An epoch has `steps`, and `started` is when the process was."""
    if steps <= _UNTIMED_STEPS:
        raise UserError(f"an epoch needs more than {_UNTIMED_STEPS} batches to be timed: raise --count")

    def rate(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        synchronize()
        return count * batch_size / (time.perf_counter() - start)

    rate(1)
    startup = time.time() - started
    rate(_UNTIMED_STEPS - 1)
    first, later = rate(steps - _UNTIMED_STEPS), rate((_EPOCHS - 1) * steps)
    return {"startup_s": startup, "first_epoch_per_s": first, "later_epochs_per_s": later}


def measure(folder: str, workload: str, overrides: Sequence[str], for_peer: bool, started: float) -> Result:
    """In a process of its own."""
    from fastnn import config as configs
    from fastnn.bench.matching import describe_for_peer
    from fastnn.bench.measure import last_loss
    from fastnn.trainer.assemble import assemble
    from fastnn.trainer.settings import RunConfig

    _use_cache_in(Path(folder, "cache"))
    data = {
        "type": "image_folder",
        "path": str(Path(folder, "photos")),
        "size": WORKLOADS[workload].info.input_shape[1:],
        "interpolation": "bilinear",
        "augment": {"resized_crop": CROP_AREAS, "flip": True},
    }
    loaded = configs.load(WORKLOADS[workload].config | {"data": data}, RunConfig, overrides)
    with loaded.located():
        setup = assemble(loaded.settings)
    batch_size, waits = setup.config.train.batch_size, []

    def step() -> None:  # as in training, the host stays only a few steps ahead
        setup.step.run()
        waits.append(setup.backend.download_later(setup.step.key))
        if len(waits) > 2:
            waits.pop(0)()

    with contextlib.closing(setup.batches):
        steps = setup.dataset.steps_per_epoch(batch_size)
        measured = time_epochs(step, setup.backend.synchronize, steps, batch_size, started)
    return measured | {"loss": last_loss(setup.step), "peer": describe_for_peer(setup) if for_peer else None}


def _use_cache_in(folder: Path) -> None:
    """So that the frames go when the photos do. Compiled kernels stay shared."""
    kernels = cache_root().absolute() / "kernels"
    folder.mkdir()
    if kernels.exists():
        (folder / "kernels").symlink_to(kernels)
    os.environ["FASTNN_CACHE"] = str(folder)
