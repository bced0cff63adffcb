"""Keys that the rest of the config, or the data, leaves with nothing to do."""

import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from fastnn.config import Loaded
from fastnn.config.problems import ConfigError, Problem
from fastnn.data.base import Dataset
from fastnn.tasks import TASKS
from fastnn.trainer.settings import RunConfig

logger = logging.getLogger("fastnn")

Block = TypeVar("Block", bound=BaseModel)

# Files and commands that were written for version 0.1, which passed over idle keys, must still train.
_NEWER_TYPES = ("table", "chat", "image_table", "image_masks", "python")
_NEWER_KEYS = ("allow_other_tokenizer", "distill")


class _Idle(NamedTuple):
    block: str
    names: str
    cause: str  # the key that decides it
    reason: str


def check_idle_keys(loaded: Loaded[RunConfig], dataset: Dataset) -> RunConfig:
    """Refuses them. One that a later word made idle, as an override of a recipe may, is dropped with a warning."""
    config, problems = loaded.settings, []
    for block, names, cause, reason in _idle_keys(config, dataset):
        path = tuple(block.split("."))
        for key in ((*path, name) for name in names.split() if is_set(functools.reduce(getattr, path, config), name)):
            is_released = config.data.type not in _NEWER_TYPES and not {*key} & {*_NEWER_KEYS}
            if is_released or loaded.rank(key) < loaded.rank(tuple(cause.split("."))):
                logger.warning("%s has no effect, since %s.", ".".join(key), reason)
                config = config if is_released else _reset(config, key)  # or the run's own config.yaml would be refused
            else:
                problems.append(Problem(key, f"has no effect, since {reason}: leave it out"))
    if problems:
        raise ConfigError(problems)
    return config


def _reset(block: Block, key: tuple[str, ...]) -> Block:
    name, default = key[0], type(block).model_fields[key[0]].default
    return block.model_copy(update={name: _reset(getattr(block, name), key[1:]) if key[1:] else default})


def _idle_keys(config: RunConfig, dataset: Dataset) -> Iterator[_Idle]:
    values, sample = vars(config.data), config.train.sample
    is_pretrained = config.model.pretrained or config.model.pretrained_run
    if not TASKS[dataset.info.task].writes_text and sample.max_tokens:
        yield _Idle("train.sample", "prompt max_tokens temperature", "data.type", "this is not a language model")
    if not sample.max_tokens:
        yield _Idle("train.sample", "prompt temperature", "train.sample.max_tokens", "max_tokens is 0")
    if config.distill and dataset.info.target.holds == "amounts":
        yield _Idle("distill", "temperature", "data.task", "a regression has no logits")
    if not is_pretrained:
        yield _Idle("data", "allow_other_tokenizer", "model.pretrained", "the model is not pretrained")
    if "text" in values and not values["text"]:
        yield _Idle("data", "tokenizer vocab_size context", "data.text", "data.text names no column")
    elif "tokenizer" in values and config.data.type != "tokens":
        by_default = config.data.type == "chat" and not is_pretrained
        if (values["tokenizer"] or (by_default and "bpe")) != "bpe":
            yield _Idle("data", "vocab_size", "data.tokenizer", "data.tokenizer is not bpe")
    if values.get("text"):
        yield _Idle("data", "categorical", "data.text", "data.text is the model's only input")
    given = next((name for name in ("val_path", "val_images") if values.get(name)), None)
    if given or dataset.brings_validation:
        yield _Idle("data", "val_fraction split_seed", f"data.{given or 'path'}", "the validation set is given")
    if augment := values.get("augment"):
        for name, cause in ("padding_mode", "crop_padding"), ("erase_area", "erase"):
            if not getattr(augment, cause):
                yield _Idle("data.augment", name, f"data.augment.{cause}", f"{cause} is 0")
        if not (augment.mixup or augment.cutmix):
            yield _Idle("data.augment", "mix_probability", "data.augment.mixup", "mixup and cutmix are 0")


def is_set(block: BaseModel, name: str) -> bool:
    """To other than its default: a run's config.yaml spells every key out."""
    field = type(block).model_fields.get(name)
    return field is not None and getattr(block, name) != field.get_default(call_default_factory=True)
