"""A trained model's metrics, on its run's validation data or on other data."""

import logging
import os
from collections.abc import Iterable

from fastnn import config as configs
from fastnn.data import open_dataset
from fastnn.data.base import DataInfo, ModelNeeds
from fastnn.data.catalog import DataSettings
from fastnn.errors import UserError
from fastnn.infer.source import open_source
from fastnn.nn.objective import build_objective
from fastnn.trainer.assemble import choose_compute, choose_device
from fastnn.trainer.evaluate import Evaluator
from fastnn.trainer.settings import RunConfig
from fastnn.zoo.architectures.causal import CausalTransformer

logger = logging.getLogger("fastnn")
_BASE = "model.pretrained="  # where the base of an adapter has moved to
_TOKENS_AT_ONCE = 4096  # for a published model, which has no batch size of its own


def evaluate(
    source: str | os.PathLike[str], overrides: Iterable[str] = (), trust_code: bool = False
) -> dict[str, float]:
    """The data is prepared with the model's own classes, vocabulary and scaling, whatever the overrides name."""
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
        backend = choose_device(config)
        trained = opened.load(backend, choose_compute(config, backend), frozen=True)
        longest = trained.context if getattr(config.data, "context", None) else trained.info.input_shape[0]
        packs = isinstance(trained.model, CausalTransformer)
        needs = ModelNeeds(longest if trained.info.input_kind == "tokens" else None, packs=packs)
        dataset = open_dataset(config.data, needs, config.seed, fitted=trained.preprocessor)
        _require_fit(trained.info, dataset.info)
        if dataset.train_samples > 0 and any(override.startswith("data") for override in overrides):
            _say_which_part(config.data)
        batch_size = config.train.eval_batch_size or max(1, config.train.batch_size // config.train.accumulate)
        if (
            not is_run
            and dataset.info.task == "language_model"
            and not config.train.given(("batch_size", "eval_batch_size"))
        ):
            batch_size = max(1, _TOKENS_AT_ONCE // dataset.info.input_shape[0])
        objective = build_objective(config.loss, dataset.info.task)
        return Evaluator(trained.model, objective, dataset, backend, trained.compute, batch_size).run().metrics


def _say_which_part(data: DataSettings) -> None:
    """Someone who names a test set may not expect it to be split."""
    if getattr(data, "val_fraction", 1) < 1:
        part = getattr(data, "val_path", None) or "only the validation part"
        logger.info("Evaluating %s. For a data.path that is all test data, add data.val_fraction=1.", part)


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
