"""A checkpoint folder: writing it whole or not at all, checking it, and finding the right one of a run."""

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

import fastnn
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.files import JsonObject, atomic, sync
from fastnn.trainer import disk
from fastnn.trainer.eval_history import EvalHistory

logger = logging.getLogger("fastnn")

FORMAT_VERSION = 1
STATE, MODEL, OPTIMIZER = "state.json", "model.safetensors", "optimizer.safetensors"
REPLACED = ".replaced-"  # a checkpoint has this name for the instant in which a new one of its step takes its place

Arrays = Mapping[str, np.ndarray]


class DamagedCheckpointError(UserError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"the checkpoint {folder} is damaged: {fault}")


@dataclass(frozen=True)
class Checkpoint:
    """What state.json holds. It is all plain data: reading it runs no code."""

    folder: Path
    step: int
    total_steps: int
    config: JsonObject
    precision: str  # that it was trained in
    info: DataInfo
    fingerprint: str
    history: EvalHistory
    steps_per_epoch: int | None = None  # of its data and batch size

    def weights(self) -> dict[str, np.ndarray]:
        """The weights that were evaluated: the moving average, if the run kept one. Tied ones come once."""
        return self._load(MODEL)

    def training_state(self) -> dict[str, np.ndarray]:
        return self._load(OPTIMIZER)

    def _load(self, name: str) -> dict[str, np.ndarray]:
        try:
            return load_file(self.folder / name)
        except (OSError, SafetensorError) as error:
            raise DamagedCheckpointError(self.folder, f"{name} cannot be read ({error})") from None


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(run: Path) -> list[Path]:
    """Newest first."""
    folders = (run / "checkpoints").glob("step-*")
    return sorted((folder for folder in folders if re.fullmatch(r"step-\d{8}", folder.name)), reverse=True)


def is_checkpoint(folder: Path) -> bool:
    return (folder / STATE).exists() or (folder / OPTIMIZER).exists()


def write_checkpoint(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Arrays],
    files: Mapping[str, bytes],
    still_wanted: Callable[[], bool] = lambda: True,
) -> None:
    """`tensors` are the contents of MODEL and OPTIMIZER."""
    folder = checkpoint.folder
    replaced = folder.with_name(REPLACED + folder.name)

    def write(path: Path) -> str:
        if path.name in files:
            path.write_bytes(files[path.name])
        else:  # safetensors writes memory as it lies, whatever the strides say
            save_file({key: np.asarray(value, order="C") for key, value in tensors[path.name].items()}, path)
        sync(path)  # here, so that the large files wait for the disk together
        return _digest(path)

    with disk.writing(folder, also=(SafetensorError,)):
        with atomic(folder) as partial, ThreadPoolExecutor(3) as pool:
            partial.mkdir()
            names = [*tensors, *files]
            digests = dict(zip(names, pool.map(write, map(partial.joinpath, names)), strict=True))
            (partial / STATE).write_text(disk.json_text(_state(checkpoint, digests)))
            if not still_wanted():
                shutil.rmtree(partial)
            elif folder.exists():
                folder.rename(replaced)
        if replaced.exists():
            disk.remove_folder(replaced)


def _state(checkpoint: Checkpoint, digests: dict[str, str]) -> JsonObject:
    state = {"format_version": FORMAT_VERSION, "fastnn": fastnn.__version__, **asdict(checkpoint), "files": digests}
    state["standing"] = state.pop("history")  # the format's name for it
    del state["folder"]
    return {**state, "checksum": _state_digest(state)}


def _state_digest(state: Mapping[str, object]) -> str:
    contents = {key: value for key, value in state.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_state(folder: Path) -> tuple[Checkpoint, dict[str, str]]:
    state = disk.read_json(folder / STATE)
    version = state.get("format_version")
    if not isinstance(version, int):
        raise DamagedCheckpointError(folder, f"{STATE} is missing or cannot be read")
    if version > FORMAT_VERSION:
        raise UserError(
            f"the checkpoint {folder} has format version {version}, and fastnn {fastnn.__version__} reads up to "
            f"version {FORMAT_VERSION}: upgrade fastnn"
        )
    if state.get("checksum") != _state_digest(state):
        raise DamagedCheckpointError(folder, f"{STATE} does not match its checksum")
    try:
        info = DataInfo(**{**state["info"], "input_shape": tuple(state["info"]["input_shape"])})
        plain = {key: state[key] for key in ("step", "total_steps", "config", "precision", "fingerprint")}
        plain["steps_per_epoch"] = state.get("steps_per_epoch")
        return Checkpoint(folder, info=info, history=EvalHistory(**state["standing"]), **plain), dict(state["files"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(folder, f"{STATE} is not as fastnn writes it ({error!r})") from None


def read_checkpoint(folder: str | os.PathLike[str], to_train: bool = False) -> Checkpoint:
    """Verifies the checksums. The optimizer's file is needed only `to_train`."""
    folder = Path(folder)
    checkpoint, digests = _read_state(folder)
    for name, digest in digests.items():
        if name == OPTIMIZER and not to_train:
            continue
        if Path(name).name != name or not (folder / name).is_file():
            raise DamagedCheckpointError(folder, f"{name} is missing")
        if _digest(folder / name) != digest:
            raise DamagedCheckpointError(folder, f"{name} does not match its checksum")
    return checkpoint


def first_intact(folders: list[Path], to_train: bool = False) -> Checkpoint:
    """Those before it are named in warnings."""
    faults = []
    for folder in folders:
        try:
            checkpoint = read_checkpoint(folder, to_train)
        except DamagedCheckpointError as error:
            faults.append(str(error))
        else:
            for fault in faults:
                logger.warning("%s; using %s instead", fault, folder.name)
            return checkpoint
    raise UserError("; ".join(faults) + "; the run has no other. Restore one from a copy, or train anew")


def find_checkpoint(source: str | os.PathLike[str]) -> Path:
    """A checkpoint folder itself, or a run's best checkpoint: its newest, if there is no intact best."""
    source = Path(source)
    if is_checkpoint(source):
        return source
    folders = list_checkpoints(source)
    if not folders:
        is_run = (source / "config.yaml").exists()
        problem = "has no checkpoint yet" if is_run else "is neither a run folder nor a checkpoint folder"
        raise UserError(f"{source} {problem if source.exists() else 'does not exist'}")
    best = _best_name(folders)
    return first_intact(sorted(folders, key=lambda folder: folder.name != best)).folder


def _best_name(folders: list[Path]) -> str | None:
    """The newest checkpoint knows; summary.json may be a moment behind it."""
    for folder in folders:
        try:
            step = _read_state(folder)[0].history.best_step
        except DamagedCheckpointError as error:
            logger.warning("%s; passing it over", error)
        else:
            return None if step is None else folder_name(step)
    return None
