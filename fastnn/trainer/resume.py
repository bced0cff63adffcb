"""Going on from a checkpoint: which one, with what config, and which changes can apply."""

import glob
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from fastnn.config import Loaded, dump, load, own_code, read_mapping
from fastnn.config.loader import Overrides
from fastnn.data import load_preprocessor
from fastnn.data.base import Dataset
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.trainer import disk, environment
from fastnn.trainer.checkpoint import Checkpoint, first_intact, is_checkpoint, list_checkpoints, read_checkpoint
from fastnn.trainer.folder import CONFIG, ENV, METRICS, RunFolder
from fastnn.trainer.overrides import Change, changes_since, check_resume, differences
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.supplies import Supplies
from fastnn.zoo.base_model import with_its_base

logger = logging.getLogger("fastnn")

AUTOMATIC = ("device", "precision")  # config.yaml names what `auto` chose, and a resumed run chooses again


def check_source(source: Path) -> None:
    if _is_resumable(source):
        return
    problem = (
        f"holds no run: it has no {CONFIG} and no checkpoint"
        if source.is_dir()
        else "is a file, and --resume takes a folder"
    )
    if not source.exists():
        problem, near = "does not exist", _newest_run(source.parent, f"{glob.escape(source.name)}-*")
    else:
        near = _newest_run(source, "*") or (source.parent if _is_resumable(source.parent) else None)
    mend = f"Did you mean {near}?" if near else "Start a run with `fastnn train --config FILE`"
    raise UserError(f"{source} {problem}. {mend}")


def _is_resumable(folder: Path) -> bool:
    return is_checkpoint(folder) or (folder / CONFIG).is_file() or bool(list_checkpoints(folder))


def _newest_run(folder: Path, pattern: str) -> Path | None:
    newest = max(folder.glob(f"{pattern}/{ENV}"), key=lambda path: path.stat().st_mtime, default=None)
    return newest and newest.parent


def latest_checkpoint(source: Path) -> Checkpoint | None:
    """None for a run that was killed before its first."""
    if is_checkpoint(source):
        return read_checkpoint(source, to_train=True)
    folders = list_checkpoints(source)
    return first_intact(folders, to_train=True) if folders else None


def _config_fault(run: Path, checkpoint: Checkpoint) -> str | None:
    """Why a run's config.yaml is of no use. A wrong key is no fault here: it is an edit, and is refused."""
    path = run / CONFIG
    if not path.exists():
        return f"{path} is missing"
    try:
        keys, whole = list(read_mapping(path)), list(checkpoint.config)
    except UserError as error:
        return str(error)
    cut_short = len(keys) < len(whole) and keys[:-1] == whole[: len(keys) - 1]
    return f"{path} is cut short, or is another file" if cut_short or not {"model", "data"} & {*keys} else None


def restore_config(folder: RunFolder, checkpoint: Checkpoint) -> None:
    if fault := _config_fault(folder.path, checkpoint):
        path = folder.path / CONFIG
        kept = f", and the old file is kept as {folder.set_aside(path).name}" if path.exists() else ""
        disk.replace_file(path, dump(load(checkpoint.config, RunConfig).settings))
        logger.warning("%s\nIt is restored from the checkpoint%s.", fault, kept)


def _load_config(source: Path, checkpoint: Checkpoint | None, overrides: Overrides) -> Loaded[RunConfig]:
    if checkpoint and is_checkpoint(source):
        return load(checkpoint.config, RunConfig, overrides)
    if checkpoint and (fault := _config_fault(source, checkpoint)):
        logger.warning("%s\nThe checkpoint's config is used.", fault)
        return load(checkpoint.config, RunConfig, overrides)
    loaded = load(source / CONFIG, RunConfig, overrides)
    chosen = environment.read(source).get("chosen_automatically")
    if chosen is None:  # env.json is lost, and the checkpoint knows too
        chosen = {
            key: getattr(loaded.settings, key) for key in AUTOMATIC if checkpoint and checkpoint.config[key] == "auto"
        }
    again = [key for key in {*AUTOMATIC} - _overridden(overrides) if chosen.get(key) == getattr(loaded.settings, key)]
    return replace(loaded, settings=loaded.settings.model_copy(update=dict.fromkeys(again, "auto")))


def stored_environment(folder: RunFolder, checkpoint: Checkpoint | None) -> JsonObject:
    stored, path = environment.read(folder.path), folder.path / ENV
    if checkpoint and not stored:
        fault = f"is damaged, and is kept as {folder.set_aside(path).name}" if path.exists() else "is missing"
        logger.warning("%s %s. It is started afresh.", path, fault)
    return stored


def warn_of_lost_rows(folder: RunFolder, checkpoint: Checkpoint, first_step: int) -> None:
    every = checkpoint.config["train"]["log_every"]
    due = max(checkpoint.step // every * every, checkpoint.history.evaluated_step or 0)
    if (last := folder.last_row(METRICS).get("step", first_step)) < due:
        logger.warning(
            "%s has lost its rows after step %d. The run goes on from step %d without them.",
            folder.path / METRICS,
            last,
            checkpoint.step,
        )


def _overridden(overrides: Overrides) -> set[str]:
    if isinstance(overrides, Mapping):
        nested = {f"{key}.{inner}" for key, value in overrides.items() if isinstance(value, Mapping) for inner in value}
        return {*overrides, *nested}
    return {item.partition("=")[0].strip() for item in overrides or ()}


@dataclass(frozen=True)
class Resumption:
    loaded: Loaded[RunConfig]
    checkpoint: Checkpoint | None
    changes: list[Change]  # since the checkpoint
    trusted: list[str]  # the blocks whose Python files may be run

    @classmethod
    def open(cls, source: Path, checkpoint: Checkpoint | None, overrides: Overrides, trust_code: bool) -> "Resumption":
        given, loaded = _overridden(overrides), _load_config(source, checkpoint, overrides)
        changes = changes_since(checkpoint.config, loaded.settings) if checkpoint else []
        trusted = [block for block in loaded.settings.code_files if trust_code or f"{block}.file" in given]
        resumption = cls(loaded, checkpoint, changes, trusted)
        with loaded.located():
            check_resume(changes, loaded.settings)
            model = with_its_base(loaded.settings.model, checkpoint.folder) if checkpoint else loaded.settings.model
        return replace(resumption, loaded=replace(loaded, settings=loaded.settings.model_copy(update={"model": model})))

    def changes_the_measure(self) -> bool:
        return any(
            (key[0] in ("loss", "task") and key[-1] != "file")
            or key in (("data", "val_tokens"), ("train", "threshold"))
            for key, _, _ in self.changes
        )

    def is_finished(self) -> bool:
        """Known without reading the data."""
        checkpoint, train = self.checkpoint, self.loaded.settings.train
        if checkpoint is None or checkpoint.history.evaluated_step != checkpoint.step:
            return False
        length = [change for change in self.changes if change.key in (("train", "steps"), ("train", "epochs"))]
        longer = any(not (isinstance(old, int) and isinstance(new, int)) or new > old for _, old, new in length)
        at_end = checkpoint.step == train.steps or (checkpoint.step >= checkpoint.total_steps and not longer)
        return at_end or checkpoint.history.is_stalled(train)

    def plan(self, dataset: Dataset) -> tuple[RunConfig, int | None]:
        """The config and, for a run counted in epochs, its last step. The epochs that are left are of today's data."""
        config, checkpoint, train = self.loaded.settings, self.checkpoint, self.loaded.settings.train
        if checkpoint is None or not train.epochs:
            return config, None
        epochs_before = checkpoint.config["train"].get("epochs")
        now = dataset.steps_per_epoch(train.batch_size)
        before = checkpoint.steps_per_epoch or (checkpoint.total_steps // epochs_before if epochs_before else now)
        done = Fraction(checkpoint.step, before)
        if epochs_before:  # counted from the end, since the data may have changed before
            done = epochs_before - Fraction(checkpoint.total_steps - checkpoint.step, before)
        if train.epochs < done:
            raise UserError(f"the run has done {float(done):.3g} epochs, which count: give more", ("train", "epochs"))
        changed = {change.key[-1] for change in self.changes}
        each_epoch = [key for key in {"eval_every", "checkpoint_every"} - changed if getattr(train, key) == before]
        config = config.model_copy(update={"train": train.model_copy(update=dict.fromkeys(each_epoch, now))})
        return config, checkpoint.step + math.ceil((train.epochs - done) * now)

    def check_code(self) -> None:
        for block, file in self.loaded.settings.code_files.items():
            if block not in self.trusted:
                raise UserError(
                    f"to go on, fastnn must run the Python file {file}. If you trust it, add --trust-code",
                    (block, "file"),
                )
            own_code.load_file(file, (block, "file"))
            for name, source in own_code.copies({block: file}).items() if self.checkpoint else ():
                assert self.checkpoint
                if (copy := self.checkpoint.folder / name).is_file() and copy.read_bytes() != source:
                    logger.warning("%s has changed since the checkpoint, which has the old code as %s", file, copy)

    def open_data(self, supplies: Supplies, allow_change: bool) -> Dataset:
        """With the checkpoint's vocabulary, classes and normalisation, since the weights were trained on those."""
        config, checkpoint = self.loaded.settings, self.checkpoint
        if checkpoint is None:
            return supplies.open_data(config)
        dataset = supplies.open_data(config, load_preprocessor(checkpoint.folder))
        name = f"the {config.data.type} data" + (f" at {dataset.source}" if dataset.source else "")
        key = ("data", "path") if dataset.source else ("data",)
        if dataset.fingerprint != checkpoint.fingerprint and not allow_change:
            raise UserError(
                f"{name} has changed since the checkpoint was written. Put the old data back, or go on with the "
                "new by adding --allow-data-change",
                key,
            )
        if changes := [*differences(vars(checkpoint.info), vars(dataset.info))]:
            shown = ", ".join(f"{change.dotted} was {change.before} and is {change.after}" for change in changes)
            raise UserError(f"{name} no longer fits the model ({shown}): start a new run", key)
        return dataset
