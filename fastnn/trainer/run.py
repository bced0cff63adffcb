"""`train`: start a run or take one up again, and see it to its end."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastnn.config import Loaded, dump, load
from fastnn.config.loader import Overrides, Source
from fastnn.data.base import Split
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.nn import Module
from fastnn.tasks import Task
from fastnn.trainer import disk, environment, resume
from fastnn.trainer.assemble import TrainSetup, assemble, choose_device
from fastnn.trainer.checkpoint import Checkpoint, is_checkpoint
from fastnn.trainer.eval_history import EvalHistory
from fastnn.trainer.folder import (
    CONFIG,
    ENV,
    REPORT,
    Result,
    RunFolder,
    make_folder,
    read_summary,
    refuse_if_taken,
    write_summary,
)
from fastnn.trainer.idle_keys import check_idle_keys
from fastnn.trainer.journal import Journal, RunJournal
from fastnn.trainer.loggers import Logger, configured
from fastnn.trainer.loop import Loop, evaluator_for
from fastnn.trainer.memory import allocations_fail_early, memory_advice
from fastnn.trainer.overrides import differences
from fastnn.trainer.parallel.launch import join_world
from fastnn.trainer.report import Reporter
from fastnn.trainer.resume import Resumption
from fastnn.trainer.settings import RunConfig, is_folder_name
from fastnn.trainer.signals import Interrupted, StopRequest
from fastnn.trainer.state import LiveState, SavedState
from fastnn.trainer.supplies import Supplies
from fastnn.trainer.world import World
from fastnn.zoo.recording import unwatch

logger = logging.getLogger("fastnn")

PathLike = str | os.PathLike[str]


def train(
    config: Source | None = None,
    overrides: Overrides = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    stop_after: int | None = None,
    loggers: Iterable[Logger] = (),
    *,
    detect_anomaly: bool = False,
    allow_data_change: bool = False,
    trust_code: bool = False,
    model: Module | None = None,
    train_data: object = None,
    val_data: object = None,
    task: Task | None = None,
) -> Result:
    """Do what `fastnn train` does. `config` is a path, a recipe's name, a mapping or a `RunConfig`.

    `model`, `task` and the two data sets take the place of the config's blocks; a resumed run needs them again. The
    model is trained in place. A data set has `__len__` and `__getitem__`, or is a pair or a dict of arrays.

    Raises UserError for wrong input and RunError for a failed run. After SIGINT or SIGTERM it saves, then raises
    `Interrupted`.
    """
    if train_data is None and val_data is not None:
        raise UserError("val_data goes with train_data: give both")
    data: dict[Split, object] = {"train": train_data, "val": val_data}
    supplies = Supplies(model, {split: each for split, each in data.items() if each is not None}, task, trust_code)
    if config is None and resume is None and train_data is not None:
        config = {}
    if (config is None) == (resume is None):
        raise UserError("give either --config, to start a run, or --resume, to go on with one")
    if stop_after is not None and stop_after < 1:
        raise UserError(f"--stop-after needs a step of 1 or more, not {stop_after}")
    if out == "":  # as from a shell variable that is not set; as a path it would be the working folder
        raise UserError("--out is empty: name a folder, or leave it out")
    if overrides is not None and not isinstance(overrides, Mapping):
        overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    world = join_world()
    with world.job(), ExitStack() as stack:
        destination = None if out is None else Path(out).expanduser()
        run = _Run(world, stack, destination, stop_after, list(loggers), detect_anomaly, allow_data_change, supplies)
        if model is not None:
            stack.callback(unwatch, model)
        if destination and world.leads and not (resume and _same(destination, Path(resume))):
            refuse_if_taken(destination)
        if config is None:
            assert resume is not None
            result = run.go_on(Path(resume).expanduser(), overrides, trust_code)
        else:
            result = run.start(_named(load(config, RunConfig, supplies.with_objects(overrides))))
    if run.signal:
        raise Interrupted(run.signal, result)
    return result


def _same(one: Path, other: Path) -> bool:
    return one.expanduser().resolve() == other.expanduser().resolve() and not is_checkpoint(one)


def _named(loaded: Loaded[RunConfig]) -> Loaded[RunConfig]:
    if "name" in loaded.settings.model_fields_set or not (loaded.path and is_folder_name(loaded.path.stem)):
        return loaded
    return replace(loaded, settings=loaded.settings.model_copy(update={"name": loaded.path.stem}))


@dataclass
class _Run:
    world: World
    stack: ExitStack
    out: Path | None
    stop_after: int | None
    loggers: list[Logger]
    detect_anomaly: bool
    allow_data_change: bool
    supplies: Supplies
    folder: RunFolder | None = field(default=None, init=False)  # the leading rank's
    signal: int = field(default=0, init=False)

    def go_on(self, source: Path, overrides: Overrides, trust_code: bool) -> Result:
        """In the run's own folder. From a checkpoint folder, or with `out`, it branches into a new one."""
        in_place = not is_checkpoint(source) and (self.out is None or _same(self.out, source))
        checkpoint = None
        if self.world.leads:
            resume.check_source(source)
            if in_place:
                self.folder = self.stack.enter_context(closing(RunFolder(source)))
                self.folder.tidy()
            checkpoint = resume.latest_checkpoint(source)
            if self.folder and checkpoint:
                resume.restore_config(self.folder, checkpoint)
        resumption = Resumption.open(source, self.world.gather(checkpoint)[0], overrides, trust_code)
        if in_place and resumption.is_finished():
            return self.world.gather(self.folder and self._leave_finished(resumption))[0]  # type: ignore[return-value]
        if self.stop_after and (done := resumption.checkpoint.step if resumption.checkpoint else 0) >= self.stop_after:
            problem = f"the run is at step {done} already, and --stop-after counts from its first step"
            if done > self.stop_after:
                raise UserError(f"{problem}: for {self.stop_after} more, give {done + self.stop_after}")
            logger.warning("%s, so it trains no further", problem)
        return self.start(resumption.loaded, resumption)

    def _leave_finished(self, resumption: Resumption) -> Result:
        folder, checkpoint, settings = self.folder, resumption.checkpoint, resumption.loaded.settings.train
        assert folder and checkpoint
        stalled = checkpoint.history.is_stalled(settings)
        mend = "train.early_stopping=null" if stalled else f"a larger train.{'epochs' if settings.epochs else 'steps'}"
        logger.info(
            "%s finished at step %d, and stays as it is. To go on, give %s.", folder.path, checkpoint.step, mend
        )
        if resumption.changes:
            logger.warning("Not applied, since no step is left: %s.", ", ".join(c.dotted for c in resumption.changes))
        result = read_summary(folder.path)
        if unfinished := result is None or (result.status, result.step) != ("finished", checkpoint.step):
            # It was killed after its last checkpoint.
            folder.rewind(checkpoint.step, checkpoint.step)
            folder.prune(settings.keep_checkpoints, checkpoint.history.best_step)
            facts = checkpoint.step, checkpoint.total_steps, checkpoint.history, settings.best_metric
            result = replace(folder.result("finished", *facts), task=checkpoint.info.task)
            write_summary(result)
        if settings.report and (unfinished or not (folder.path / REPORT).exists()):
            with closing(Reporter(folder.path)) as reporter:
                reporter.finish(300)
        assert result
        return result

    def start(self, loaded: Loaded[RunConfig], resumption: Resumption | None = None) -> Result:
        config, checkpoint = loaded.settings, resumption.checkpoint if resumption else None
        with loaded.located(), memory_advice(config):
            if self.world.leads:
                self.loggers += configured(config.train)
            if resumption:
                resumption.check_code()
            setup, state = self._assemble(loaded, resumption)
            history = self._history(setup, resumption)
            evaluator = evaluator_for(setup, self.world)
            self.stack.callback(evaluator.close)
            evaluator.require_metric(config.train.best_metric)

            stop, journal = StopRequest(announce=self.world.leads), Journal()
            self.stack.enter_context(stop.listening())
            if self.world.leads:
                journal = RunJournal(setup, state, self._prepare_folder(setup, resumption), history, self.loggers)
                self.stack.callback(journal.close)
            saved = checkpoint is not None and checkpoint.history == history
            return self._see_through(
                Loop(setup, evaluator, journal, self.world, stop, history, saved, self.detect_anomaly)
            )

    def _assemble(self, loaded: Loaded[RunConfig], resumption: Resumption | None) -> tuple[TrainSetup, LiveState]:
        config = loaded.settings
        backend = choose_device(config, self.world)
        with self.world.leader_first():
            dataset = (
                resumption.open_data(self.supplies, self.allow_data_change)
                if resumption
                else self.supplies.open_data(config)
            )
        loaded = replace(loaded, settings=check_idle_keys(loaded, dataset))
        if backend.device == "cpu":
            self.stack.enter_context(allocations_fail_early())
        checkpoint = resumption.checkpoint if resumption else None
        saved = SavedState(checkpoint) if checkpoint else None
        config, total_steps = (
            replace(resumption, loaded=loaded).plan(dataset) if resumption else (loaded.settings, None)
        )
        setup = assemble(
            config, dataset, self.world, saved.weights if saved else None, backend, total_steps, self.supplies
        )
        self.stack.callback(setup.batches.close)
        state = LiveState(setup)
        if checkpoint and saved:
            if setup.total_steps < checkpoint.step:
                key = ("train", "epochs" if config.train.epochs else "steps")
                raise UserError(f"the run is at step {checkpoint.step}, so it cannot end at {setup.total_steps}", key)
            state.restore(saved)
            setup.step.seek(checkpoint.step)
        return setup, state

    def _history(self, setup: TrainSetup, resumption: Resumption | None) -> EvalHistory:
        if resumption is None or (checkpoint := resumption.checkpoint) is None:
            return EvalHistory()
        history = checkpoint.history
        if setup.dataset.fingerprint != checkpoint.fingerprint or resumption.changes_the_measure():
            logger.warning("Earlier evaluations were of other data or another loss, so the best starts afresh.")
            return history.without_best()
        first_step = environment.read(self.folder.path).get("first_step", 0) if self.folder else checkpoint.step
        if history.best_step is not None and history.best_step < self.world.gather(first_step)[0]:
            return history.without_best()  # a branch does not have that checkpoint
        return history

    def _prepare_folder(self, setup: TrainSetup, resumption: Resumption | None) -> RunFolder:
        checkpoint = resumption.checkpoint if resumption else None
        process, step = environment.describe_process(setup, self.world), setup.step.step
        changes = {c.dotted: {"from": c.before, "to": c.after} for c in resumption.changes} if resumption else {}
        env: JsonObject = {"format_version": environment.FORMAT_VERSION, **process, "resumes": []}
        if self.folder:
            env |= resume.stored_environment(self.folder, checkpoint)
            self.folder.rewind(step, checkpoint.history.evaluated_step if checkpoint else None)
            if checkpoint:
                resume.warn_of_lost_rows(self.folder, checkpoint, env.get("first_step", 0))
            _warn_if_inexact([env, *env["resumes"]][-1], process)
        else:
            self.folder, env["first_step"] = self._new_folder(setup.config.name, checkpoint), step
        if resumption:
            source = checkpoint and str(checkpoint.folder.absolute())
            env["resumes"].append({"step": step, "checkpoint": source, "changes": changes, **process})
        chosen = {"device": setup.backend.device.partition(":")[0], "precision": setup.compute.precision}
        chosen = {key: value for key, value in chosen.items() if getattr(setup.config, key) == "auto"}
        # A folder holds a run once it has config.yaml, so that comes first.
        disk.replace_file(self.folder.path / CONFIG, dump(setup.config.model_copy(update=chosen)))
        disk.replace_file(self.folder.path / ENV, disk.json_text(env | {"chosen_automatically": chosen}))
        _announce(setup, self.world, self.folder.path, changes)
        return self.folder

    def _new_folder(self, name: str, first: Checkpoint | None) -> RunFolder:
        folder = self.stack.enter_context(closing(RunFolder(make_folder(name, self.out))))
        refuse_if_taken(folder.path)  # again, now that no one else can take it
        if first:
            folder.adopt(first)
        return folder

    def _see_through(self, loop: Loop) -> Result:
        try:
            loop.run(self.stop_after)
            status: Any = "finished" if loop.finished else "interrupted"
            result = loop.journal.finish(status, loop.checked, loop.history)
        except KeyboardInterrupt:
            loop.journal.give_up(loop.checked, loop.history)
            raise
        except Exception as error:
            loop.journal.finish("failed", loop.checked, loop.history, str(error) or type(error).__name__)
            raise
        results = self.world.gather((result, loop.stop.signal))
        self.signal = max(signal for _, signal in results)
        assert results[0][0]
        return results[0][0]


def _warn_if_inexact(before: Mapping[str, object], now: Mapping[str, object]) -> None:
    old, new = ({key: process.get(key) for key in environment.EXACTNESS} for process in (before, now))
    if changes := [f"{c.key[-1]} {c.before} → {c.after}" for c in differences(old, new) if c.before and c.after]:
        logger.warning("The run goes on, but not bit for bit as it would have: %s.", ", ".join(changes))


def _announce(setup: TrainSetup, world: World, folder: Path, changes: Mapping[str, Any]) -> None:
    count = sum(parameter.numel() for parameter in setup.model.parameters())
    trained = sum(parameter.numel() for parameter in setup.optimizer.flat.parameters)
    where = f"{setup.backend.device} ({setup.backend.describe()['name']}), {setup.compute.precision}"
    logger.info(
        "%s: %s parameters%s, %s steps of %s samples on %s%s",
        folder,
        f"{count:,}",
        f" ({trained:,} trained)" if trained < count else "",
        f"{setup.total_steps:,}",
        f"{setup.config.train.batch_size:,}",
        where,
        f", {world.size} ranks" if world.size > 1 else "",
    )
    if setup.step.step:
        shown = [f"{key} {change['from']} → {change['to']}" for key, change in changes.items()]
        logger.info("Resuming from step %d%s", setup.step.step, f", with {', '.join(shown)}" if shown else "")
