"""A trained model's metrics, on its run's validation or test data, or on other data."""

import logging
import os
from collections.abc import Iterable
from contextlib import closing

from fastnn import config as configs
from fastnn.data.base import DataInfo, Dataset, ModelNeeds, Shard, Split
from fastnn.data.catalog import DataSettings
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.tasks.base import Evaluation, Task
from fastnn.trainer.assemble import choose_compute, choose_device
from fastnn.trainer.criterion import data_task, fitted_task
from fastnn.trainer.evaluate import Evaluator
from fastnn.trainer.overrides import check_eval
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.source import open_source
from fastnn.trainer.supplies import Supplies
from fastnn.zoo.architectures.causal import CausalTransformer

logger = logging.getLogger("fastnn")
_BASE = "model.pretrained="  # where the base of an adapter has moved to
_TOKENS_AT_ONCE = 4096  # for a published model, which has no batch size of its own


def evaluate(
    source: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    trust_code: bool = False,
    *,
    split: Split = "val",
    model: Module | None = None,
    data: object = None,
    task: Task | None = None,
) -> dict[str, float]:
    """The metrics of `evaluation`."""
    return evaluation(source, overrides, trust_code, split=split, model=model, data=data, task=task).metrics


def evaluation(
    source: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    trust_code: bool = False,
    *,
    split: Split = "val",
    model: Module | None = None,
    data: object = None,
    task: Task | None = None,
) -> Evaluation:
    """The data is prepared with the model's own classes, vocabulary and scaling, whatever the overrides name.

    A run that was given objects needs them here too: a `model` to load the weights into, and the `data` to score.
    """
    if split not in ("val", "test"):
        raise UserError(f"the split is val or test, not {split!r}")
    supplies = Supplies(model, {} if data is None else dict.fromkeys(("train", "val", split), data), task)
    overrides = list(overrides)
    bases = [each for each in overrides if each.startswith(_BASE)]
    overrides = [each for each in overrides if each not in bases]
    for override in overrides:
        if (key := override.partition("=")[0].lstrip("~")).partition(".")[0] == "model":
            raise UserError(f"{key}: the model is that of {source}, and cannot be changed")
    opened = open_source(source, trust_code, bases[-1].removeprefix(_BASE) if bases else None)
    is_run = "data" in opened.config
    if not is_run and not any(override.startswith("data") for override in overrides):
        raise UserError(f"{source} comes with no data: name some, such as `data.type=text data.path=book.txt`")
    stored = {key: value for key, value in opened.config.items() if key not in ("device", "precision")}
    loaded = configs.load(stored, RunConfig, overrides)
    config = loaded.settings
    with loaded.located():
        check_eval(stored if is_run else None, config)
        file = config.code_files.get("data")
        if file and data is None and not (trust_code or any(each.startswith("data.file=") for each in overrides)):
            raise UserError(f"the data is Python code, in {file}. Read it, then pass --trust-code to run it")
        backend = choose_device(config)
        trained = opened.load(backend, choose_compute(config, backend), frozen=True, made=model)
        longest = trained.context if getattr(config.data, "context", None) else trained.info.input_shape[0]
        packs = isinstance(trained.model, CausalTransformer)
        needs = ModelNeeds(longest if trained.info.input_kind == "tokens" else None, packs=packs)
        dataset = supplies.open_for(config, needs, trained.preprocessor)
        _require_fit(trained.info, dataset.info)
        judge = data_task(config, dataset)
        if config.train.threshold == "auto" and trained.thresholds:
            judge.decide_at(trained.thresholds)
        elif config.train.threshold == "auto" and split != "val":
            raise UserError("a threshold is chosen on the validation set alone: give a number", ("train", "threshold"))
        batch_size = config.train.eval_batch_size or max(1, config.train.batch_size // config.train.accumulate)
        if not is_run and judge.writes_text and not config.train.given(("batch_size", "eval_batch_size")):
            batch_size = max(1, _TOKENS_AT_ONCE // dataset.info.input_shape[0])
        if config.task:
            with closing(dataset.eval_batches("val", backend, 1, Shard())) as batches:
                judge = fitted_task(judge, config, trained.model, batches.specs, task)
        with closing(
            Evaluator(trained.model, judge, dataset, backend, trained.compute, batch_size, split=split)
        ) as evaluator:
            found = evaluator.run()
    _say_what_was_scored(found, config.data, dataset, any(override.startswith("data") for override in overrides))
    return found


def _say_what_was_scored(found: Evaluation, data: DataSettings, dataset: Dataset, is_other_data: bool) -> None:
    is_all = found.split == "val" and getattr(data, "val_fraction", 0) == 1
    own_file = None if is_all else getattr(data, f"{found.split}_path", None)
    place = own_file or dataset.source or f"the {data.type} data"
    part = "" if is_all else {"val": ", the validation split", "test": ", the test split"}[found.split]
    # Someone who names a test set may not expect it to be split.
    was_split = (
        is_other_data and found.split == "val" and getattr(data, "val_fraction", 1) < 1 and dataset.train_samples
    )
    advice = " For a data.path that is all test data, add data.val_fraction=1." if was_split else ""
    logger.info("Scored %s samples of %s%s.%s", f"{found.count:,}", place, part, advice)


def _require_fit(model: DataInfo, data: DataInfo) -> None:
    if (data.task, data.input_kind) != (model.task, model.input_kind):
        raise UserError(
            f"the model does {model.task} on {model.input_kind}, and this data is for {data.task} on {data.input_kind}",
            ("data",),
        )
    same_shape = data.input_shape == model.input_shape or data.input_kind == "tokens"
    if not same_shape or data.outputs > model.outputs:
        raise UserError(
            f"the model maps {model.input_shape} to {model.outputs} outputs, and this data has samples of "
            f"{data.input_shape} and needs {data.outputs}",
            ("data",),
        )
