"""Which keys can still change once a model is trained. No key is passed over in silence."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fastnn.config import ConfigError, Problem, load, to_mapping
from fastnn.config.loader import Source
from fastnn.config.nodes import dotted
from fastnn.errors import Key
from fastnn.trainer.idle_keys import is_set
from fastnn.trainer.settings import RunConfig

logger = logging.getLogger("fastnn")


def _keys(block: str, names: str) -> list[Key]:
    return [(block, name) for name in names.split()]


# The checkpoint's preprocessor holds what these decided, whatever a config says later.
_FITTED = _keys("data", "tokenizer vocab_size standardize standardize_targets")
_FITTED += _keys("data", "text categorical ignore label_separator classes")
_SPLIT = _keys("data", "val_fraction split_seed folds fold group")
_SOURCES = _keys("data", "path val_path images val_images file")
_FIXED_ON_RESUME = [
    # The weights, the optimizer's state, the sample order and the best so far stand on these.
    *[("model",), ("seed",), ("data", "type")],
    *_keys("optimizer", "type class"),
    *_keys("train", "best_metric best_mode"),
    # A new split would evaluate the model on what it has trained on.
    *_SPLIT,
    *_FITTED,
    *_keys("data", "size crop_fraction mean std fit interpolation value_range ignore_index"),  # `eval` applies these
]
# None of these shapes a weight.
_FREE_IN_MODEL = {
    "file",
    "pretrained",
    "pretrained_run",
    "p",
    "dropout",
    "attention_dropout",
    "head_dropout",
    "drop_path",
}
_ONLY_FOR_TRAINING = [
    ("name",),
    ("optimizer",),
    ("schedule",),
    ("distill",),
    ("train",),
    *_keys("data", "augment balance"),
]
_ALSO_FOR_EVAL = _keys("train", "batch_size accumulate eval_batch_size threshold best_metric")


class Change(NamedTuple):
    key: Key
    before: object
    after: object

    @property
    def dotted(self) -> str:
        return dotted(self.key)

    def is_under(self, keys: Iterable[Key]) -> bool:
        return any(self.key[: len(start)] == start for start in keys)


def differences(before: object, after: object, key: Key = ()) -> Iterator[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from differences(before.get(name), after.get(name), (*key, name))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from differences(*pair, (*key, index))
    elif before != after:
        yield Change(key, before, after)


def changes_since(stored: Source, config: RunConfig) -> list[Change]:
    """`stored` is loaded, so that keys which are newer than it have their defaults."""
    return list(differences(to_mapping(load(stored, RunConfig).settings), to_mapping(config)))


def check_resume(changes: Sequence[Change], config: RunConfig) -> None:
    fixed = [*_FIXED_ON_RESUME, *_fitted(config), *[("train", "batch_size")] * bool(config.train.epochs)]
    problems = [
        Problem(
            each.key,
            f"the checkpoint has {each.before!r}, and a resumed run cannot have {each.after!r}: start a new run",
        )
        for each in changes
        if each.is_under(fixed) and not (each.key[0] == "model" and each.key[-1] in _FREE_IN_MODEL)
    ]
    if problems:
        raise ConfigError(problems)


def check_eval(stored: Source | None, config: RunConfig) -> None:
    """`stored` is the config of the model's run. A published model has none."""
    changes = changes_since(stored or {"model": config.model, "data": "digits"}, config)
    other_type = stored is None or any(each.key == ("data", "type") for each in changes)
    if other_type:  # so every key of `data` differs, and some must be given
        changes = [each for each in changes if each.key[0] != "data"]
    if other_type and is_set(config.data, "tokenizer"):
        logger.warning("data.tokenizer has no effect: the model's own tokenizer is used.")
    problems = []
    for each in changes:
        if each.is_under(_fitted(config)):
            problems.append(Problem(each.key, f"the model was trained with {each.before!r}, and that cannot change"))
        elif each.is_under(_ONLY_FOR_TRAINING) and not each.is_under(_ALSO_FOR_EVAL):
            problems.append(Problem(each.key, "is for training, and changes nothing in an evaluation: leave it out"))
    if problems:
        raise ConfigError(problems)
    is_same_data = not other_type and not any(each.is_under(_SOURCES) for each in changes)
    if is_same_data and (moved := [each.dotted for each in changes if each.is_under([("seed",), *_SPLIT])]):
        message = "With another %s, the samples that are held out may be ones that the model trained on."
        logger.warning(message, " and ".join(moved))


def _fitted(config: RunConfig) -> list[Key]:
    if config.data.type == "python":  # its keys are the arguments of the user's class
        return []
    return [*_FITTED, *[("data", "context")] * hasattr(config.data, "text")]  # a table's texts are padded to one length
