"""Runs side by side: the settings that differ, and the results' mean and spread over seeds and folds."""

import json
import logging
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastnn.config import to_mapping, validate
from fastnn.errors import UserError
from fastnn.experiments.runs import Record, Run, is_number
from fastnn.tasks.metrics import metric as metric_named
from fastnn.terminal import aligned

_ALWAYS_RECORDED = ("val_loss", "val_accuracy", "best_val_loss", "best_val_accuracy", "step_ms")
_NOT_SETTINGS = ("seed", "name")
_WIDEST_CELL = 36
_MOST_SETTING_COLUMNS = 6
_UNSET = "–"


@dataclass
class Group:
    """Finished runs that differ only in their seeds and folds, or one run that has not finished."""

    settings: Record  # those that differ from some other group's
    runs: list[Run]

    def values(self, metric: str) -> list[float]:
        """One for each run, or none: a mean of some seeds would pass for a mean of all."""
        values: list[Any] = [run.summary.get(metric) for run in self.runs]
        return values if all(map(is_number, values)) else []

    def mean(self, metric: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(metric)) else None

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(values) if len(values := self.values(metric)) > 1 else None

    @property
    def status(self) -> str:
        run = self.runs[0]
        return run.status if run.status == "finished" else f"{run.status} at step {run.summary.get('step') or 0}"

    def record(self) -> Record:
        record: Record = {
            "settings": self.settings,
            "status": self.runs[0].status,
            "runs": [str(run.folder) for run in self.runs],
            "seeds": [run.config.get("seed") for run in self.runs],
        }
        if any(_fold(run) is not None for run in self.runs):
            record["folds"] = [_fold(run) for run in self.runs]
        for metric in dict.fromkeys([*_ALWAYS_RECORDED, *_scores(self.runs)]):
            record |= {metric: self.mean(metric), f"{metric}_std": self.spread(metric)}
        return record


def _scores(runs: Sequence[Run]) -> list[str]:
    """The keys of their summaries that hold a metric."""
    keys = (key for run in runs for key, value in run.summary.items() if is_number(value))
    return [key for key in dict.fromkeys(keys) if key.startswith(("val_", "best_val_"))]


def shown_metrics(runs: Sequence[Run]) -> dict[str, str]:
    """Keys of summary.json, and their titles: each last value, and the best of those that runs are chosen by."""
    chosen_by, keys = {"loss", "accuracy", *(run.summary.get("best_metric") for run in runs)}, _scores(runs)
    last = {key: f"val {metric_named(key[4:]).title}" for key in keys if key.startswith("val_")}
    best = {
        key: f"best {metric_named(key[9:]).title}" for key in keys if key.startswith("best_") and key[9:] in chosen_by
    }
    return last | best | {"step_ms": "ms a step"}


def differences(values: Sequence[Any], key: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each dotted key at which some of these configs differ, with their values there."""
    if all(value == values[0] for value in values):
        return
    prefix = f"{key}." if key else ""
    blocks = [value for value in values if value is not None]
    # Where some lack a block and the others agree, the block itself is the difference.
    if all(isinstance(block, dict) for block in blocks) and any(block != blocks[0] for block in blocks):
        for name in dict.fromkeys(name for block in blocks for name in block):
            if any(block.get(name) != blocks[0].get(name) for block in blocks):
                yield from differences([(value or {}).get(name) for value in values], prefix + name)
    elif all(isinstance(value, list) and len(value) == len(values[0]) and _is_nested(value) for value in values):
        for index, items in enumerate(zip(*values, strict=True)):
            yield from differences(items, f"{prefix}{index}")
    else:
        yield key, list(values)


def _is_nested(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list) for item in items)


def compare(runs: Sequence[Run]) -> list[Group]:
    """Finished groups first, from the best validation result down."""
    if len({frozenset(run.config) for run in runs}) > 1:  # they come from several releases
        for run in runs:
            run.config = _with_defaults(run.config)
    differing = dict(differences([_settings(run) for run in runs]))
    groups: list[Group] = []
    for index, run in enumerate(runs):
        settings = {key: values[index] for key, values in differing.items()}
        group = next((group for group in groups if _joins(run, group)), None)
        if group:
            group.runs.append(run)
        else:
            groups.append(Group(settings, [run]))
    _warn_of_changed_data(runs)
    aims = {_aim(run) for run in runs}
    name, higher_is_better = aims.pop() if len(aims) == 1 else ("loss", False)

    def rank(group: Group) -> tuple[bool, bool, float]:
        score = group.mean(f"best_val_{name}")
        return group.status != "finished", score is None, (score or 0) * (-1 if higher_is_better else 1)

    return sorted(groups, key=rank)


def _with_defaults(config: Record) -> Record:
    """A key that is newer than a run is no difference from one that has its default."""
    from fastnn.trainer.settings import RunConfig
    from fastnn.zoo.build import architecture_of

    try:
        settings = validate(RunConfig, config)
    except UserError:
        return config
    filled = to_mapping(settings)
    if settings.model.is_resolved:
        filled["model"] |= architecture_of(settings.model)[1].model_dump(mode="json")
    return filled


def _aim(run: Run) -> tuple[str, bool]:
    name, mode = str(run.summary.get("best_metric", "loss")), _block(run, "train").get("best_mode", "auto")
    return name, metric_named(name).higher_is_better if mode == "auto" else mode == "max"


def _block(run: Run, name: str) -> Record:
    return block if isinstance(block := run.config.get(name), dict) else {}


def _fold(run: Run) -> int | None:
    data = _block(run, "data")
    return (data.get("fold") or 0) if data.get("folds") else None


def _settings(run: Run) -> Record:
    settings = {name: value for name, value in run.config.items() if name not in _NOT_SETTINGS}
    return settings if _fold(run) is None else settings | {"data": _block(run, "data") | {"fold": None}}


def _joins(run: Run, group: Group) -> bool:
    # A seed and a fold that are run again give the same result, and counting it twice would shrink the spread.
    is_new = all(
        (run.config.get("seed"), _fold(run)) != (other.config.get("seed"), _fold(other)) for other in group.runs
    )
    return is_new and run.status == group.status == "finished" and _settings(run) == _settings(group.runs[0])


def _warn_of_changed_data(runs: Sequence[Run]) -> None:
    first: dict[str, Run] = {}
    for run in runs:
        # The seed and the model may decide the split and the tokenizer, and so the fingerprint.
        other = first.setdefault(json.dumps([run.config.get(key) for key in ("data", "seed", "model")]), run)
        if run.environment.get("data_fingerprint") != other.environment.get("data_fingerprint"):
            logging.getLogger("fastnn").warning("the data changed between %s and %s", other.name, run.name)


def show_setting(value: object) -> str:
    if isinstance(value, float):
        return repr(value).replace("e-0", "e-")
    text = _UNSET if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else ascii(text)


def _shortened(texts: list[str]) -> list[str]:
    """Long values keep their end, and are numbered if that alone does not tell them apart."""
    distinct = list(dict.fromkeys(texts))
    short = {text: text if len(text) <= _WIDEST_CELL else "…" + text[-_WIDEST_CELL:] for text in distinct}
    if len(set(short.values())) < len(distinct):
        short = {text: f"{short[text]} ({number})" for number, text in enumerate(distinct, start=1)}
    return [short[text] for text in texts]


def show_metric(metric: str, mean: float | None, spread: float | None = None) -> str:
    if mean is None:
        return _UNSET
    style = ".2f" if metric == "step_ms" else ".4f" if abs(mean) >= 0.01 or not mean else ".2e"
    style = ".2%" if metric_named(metric.removeprefix("best_").removeprefix("val_")).is_share else style
    return format(mean, style) + ("" if spread is None else f" ± {spread:{style}}")


def _setting_columns(groups: Sequence[Group]) -> dict[str, list[str]]:
    values = {key: [group.settings[key] for group in groups] for key in groups[0].settings}
    return {key: _shortened(list(map(show_setting, values[key]))) for key in values if not _implied(key, values)}


def _implied(key: str, values: dict[str, list[Any]]) -> bool:
    """That only AdamW has betas says nothing that `optimizer.type` does not, unless the betas differ too."""
    block = key.partition(".")[0]
    kind = f"{block}.name" if block == "model" else f"{block}.type"
    if key == kind or kind not in values:
        return False
    pairs = {(show_setting(of), show_setting(value)) for of, value in zip(values[kind], values[key], strict=True)}
    return len(pairs) == len({of for of, _ in pairs}) and len({value for _, value in pairs} - {_UNSET}) == 1


def labels(groups: Sequence[Group]) -> list[str]:
    """A short, distinct name for each group, for a legend."""
    columns = _setting_columns(groups)
    endings = [key.rpartition(".")[2] for key in columns]
    keys = endings if len(set(endings)) == len(endings) else list(columns)
    names = [
        ", ".join(f"{key}={cells[index]}" for key, cells in zip(keys, columns.values(), strict=True))
        for index in range(len(groups))
    ]
    brief = all(len(name) <= 60 for name in names)
    return [
        name if name and brief and names.count(name) == 1 else _name(group)
        for name, group in zip(names, groups, strict=True)
    ]


def _name(group: Group) -> str:
    return group.runs[0].name + (f" and {len(group.runs) - 1} more" if len(group.runs) > 1 else "")


def _folds_done(group: Group) -> str:
    folds, done = _block(group.runs[0], "data").get("folds"), len({_fold(run) for run in group.runs})
    return _UNSET if not folds else str(done) if done == folds else f"{done} of {folds}"


def tables(groups: Sequence[Group]) -> list[list[list[str]]]:
    """A heading and a row for each group. Settings too many for columns get a second table, with a row for each."""
    settings = _setting_columns(groups)
    numbers = [f"#{number}" for number in range(1, len(groups) + 1)]
    apart = len(settings) > max(_MOST_SETTING_COLUMNS, len(groups))
    columns = {"": numbers} if apart else dict(settings)
    runs = [run for group in groups for run in group.runs]
    columns["seeds"] = [str(len({run.config.get("seed") for run in group.runs})) for group in groups]
    if any(_fold(run) is not None for run in runs):
        columns["folds"] = [_folds_done(group) for group in groups]
    for metric, title in shown_metrics(runs).items():
        if any(group.values(metric) for group in groups):
            columns[title] = [show_metric(metric, group.mean(metric), group.spread(metric)) for group in groups]
    if any(group.status != "finished" for group in groups):
        columns["status"] = [group.status for group in groups]
    if apart or any(len(group.runs) == 1 for group in groups):
        columns["run"] = [_name(group) for group in groups]
    results = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    return [results, [["", *numbers], *([key, *cells] for key, cells in settings.items())]] if apart else [results]


def as_text(groups: Sequence[Group]) -> str:
    return "\n\n".join(map(aligned, tables(groups)))
