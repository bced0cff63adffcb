"""report.html: one run, or several laid over one another, in a file that needs nothing else."""

import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnn.experiments import charts, compare
from fastnn.experiments.page import render
from fastnn.experiments.runs import Record, Run, is_number
from fastnn.files import atomic
from fastnn.tasks.metrics import Counts, metric

_REFRESH_SECONDS = 20
_MOST_SAMPLES = 100
_SHARES = {"precision": "precision", "recall": "recall", "f1": "F1", "iou": "IoU"}


class _Chart(NamedTuple):
    title: str
    log: str
    metric: str
    scale: str


class _Figure(NamedTuple):
    title: str
    svg: bytes
    legend: Sequence[tuple[str, str]] = ()  # names and colours


_TRAIN_LOSS = _Chart("Training loss", "train", "loss", "wide")
_OPTIMIZER_CHARTS = [
    _Chart("Learning rate", "train", "lr", "from_zero"),
    _Chart("Gradient norm", "train", "grad_norm", "wide"),
]
_TOKEN_RATE = _Chart("Throughput, tokens a second", "timing", "tokens_per_second", "from_zero")
_SAMPLE_RATE = _Chart("Throughput, samples a second", "timing", "samples_per_second", "from_zero")


def write_report(runs: Sequence[Run], path: Path) -> None:
    """Whole or not at all, since a browser may be reloading it."""
    live = runs[0].status in ("starting", "running") and path.parent == runs[0].folder
    page = _one_run(runs[0], live) if len(runs) == 1 else _many_runs(runs)
    with atomic(path, durable=False) as partial:
        partial.write_text(page, "utf-8", errors="replace")


def _curves(wanted: Sequence[_Chart], coloured: Sequence[tuple[Run, str]]) -> Iterator[_Figure]:
    by_tokens = all(run.curve("timing", _TOKEN_RATE.metric) for run, _ in coloured)
    for chart in [*wanted, _TOKEN_RATE if by_tokens else _SAMPLE_RATE]:
        lines = [
            charts.Line(run.curve(chart.log, chart.metric), colour, chart.log == "val") for run, colour in coloured
        ]
        if lines := [line for line in lines if line.points]:
            yield _Figure(chart.title, charts.curves(lines, chart.scale))


def _validation_chart(name: str) -> _Chart:
    return _Chart(f"Validation {metric(name).title}", "val", name, "share" if metric(name).is_share else "wide")


def _together(title: str, lines: dict[str, charts.Line], scale: str) -> Iterator[_Figure]:
    if lines := {name: line for name, line in lines.items() if line.points}:
        legend = [(name, line.colour) for name, line in lines.items()]
        yield _Figure(title, charts.curves(list(lines.values()), scale), legend)


def _curves_of_one(run: Run) -> Iterator[_Figure]:
    """Each term of the loss, in training and validation; the scores that run from 0 to 1, together; then the rest."""
    blue, orange = charts.COLOURS[:2]
    of_optimizer = {"loss_scale", *(chart.metric for chart in _OPTIMIZER_CHARTS)}
    terms = dict.fromkeys(["loss", *(name for name in run.logged("train") if name not in of_optimizer)])
    for name in terms:
        training, validation = (
            charts.Line(run.curve("train", name), blue),
            charts.Line(run.curve("val", name), orange, True),
        )
        yield from _together(
            "Loss" if name == "loss" else name, {"training": training, "validation": validation}, "wide"
        )
    others = [name for name in run.logged("val") if name not in terms]
    scores = [name for name in others if metric(name).higher_is_better and name != "r2"]
    if len(scores) > 1:
        lines = [
            charts.Line(run.curve("val", name), colour, True)
            for name, colour in zip(scores, charts.COLOURS, strict=False)
        ]
        yield from _together(
            "Validation", dict(zip((metric(name).title for name in scores), lines, strict=False)), "share"
        )
        others = [name for name in others if name not in scores]
    yield from _curves([*map(_validation_chart, others), *_OPTIMIZER_CHARTS], [(run, blue)])


def _one_run(run: Run, live: bool) -> str:
    newer = run.evaluation.get("format", 1) != 1
    evaluation = {} if newer else run.evaluation
    return render(
        "run.html",
        title=run.name,
        refresh_seconds=_REFRESH_SECONDS if live else None,
        run=run,
        facts=_facts(run),
        curves=list(_curves_of_one(run)),
        samples=_chosen_samples(run.samples),
        environment=list(_flat(run.environment)),
        newer_evaluation=newer,
        judged=list(_judged(evaluation)),
        scores=_scores(evaluation),
        mistakes=_mistakes(evaluation),
        colours=evaluation.get("colours") or {},
        batch=evaluation.get("batch") or [],
    )


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    summary = run.summary
    step, steps = summary.get("step"), summary.get("steps")
    if is_number(step):
        of = f" of {steps:,}" if is_number(steps) and steps != step else ""
        yield "step, stopped early" if summary.get("stopped_early") else "step", f"{step:,}{of}"
    for key, title in compare.shown_metrics([run]).items():
        if is_number(summary.get(key)):
            yield title, compare.show_metric(key, summary[key])
    if is_number(seconds := summary.get("seconds")):
        yield "time", f"{seconds:.1f} s" if seconds < 100 else str(datetime.timedelta(seconds=round(seconds)))
    if is_number(summary.get("parameters")):
        yield "parameters", f"{summary['parameters']:,}"


def _flat(record: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, " ".join(map(str, value)) if isinstance(value, list) else compare.show_setting(value)


def _class_name(evaluation: Record, label: int | str) -> str:
    names = evaluation.get("class_names") or []
    return str(names[label] if isinstance(label, int) and label < len(names) else label)


def _judged(evaluation: Record) -> Iterator[_Figure]:
    """Whichever of these the task has put into evaluation.json."""
    if counts := evaluation.get("confusion"):
        names = [_class_name(evaluation, number) for number in range(len(counts))]
        yield _Figure("Confusion matrix", charts.confusion(np.array(counts, np.int64), names))
    if curves := list(zip(evaluation.get("curves") or [], charts.COLOURS, strict=False)):
        svg = charts.precision_recall([(each["recall"], each["precision"], colour) for each, colour in curves])
        legend = [(f"{each['name']} (AP {each['average_precision']:.2f})", colour) for each, colour in curves]
        yield _Figure("Precision-recall curves, weakest first", svg, legend)
    for each in evaluation.get("scatters") or []:
        yield _Figure(f"Predicted against true: {each['name']}", charts.scatter(each["true"], each["predicted"]))


def _scores(evaluation: Record) -> list[list[str]]:
    """A heading, and a row for each class or target."""
    scores = evaluation.get("scores")
    if not scores and evaluation.get("confusion"):
        counts = np.array(evaluation["confusion"], np.int64)
        names = [_class_name(evaluation, number) for number in range(len(counts))]
        scores = Counts(counts.diagonal(), counts.sum(0), counts.sum(1)).per_class(names)
    if not scores:
        return []

    def cell(key: str, value: float) -> str:
        return format(value, ".1%" if key in _SHARES else "," if key == "support" else ".4g")

    heading = ["", *(_SHARES.get(key) or metric(key).title for key in next(iter(scores.values())))]
    return [heading, *([name, *(cell(*pair) for pair in row.items())] for name, row in scores.items())]


def _mistakes(evaluation: Record) -> list[Record]:
    return [
        {
            "name": each.get("name") or f"sample {each['sample']}",
            "verdict": [_class_name(evaluation, each[key]) for key in ("label", "guess") if key in each],
            "loss": f"{each['loss']:.3g}",
            "png": each.get("png"),
            "masks": each.get("masks") or {},
        }
        for each in evaluation.get("mistakes") or []
    ]


def _chosen_samples(samples: list[Record]) -> list[Record]:
    """Newest first. Of a long run's, an even spread."""
    places = np.linspace(len(samples) - 1, 0, min(len(samples), _MOST_SAMPLES)).round().astype(int)
    return [samples[place] for place in places]


def _many_runs(runs: Sequence[Run]) -> str:
    groups = compare.compare(runs)
    names = compare.labels(groups)
    colours = [charts.colour(index, len(groups)) for index in range(len(groups))]
    results = []
    leading = [name for run in runs for name in (*run.logged("val")[:2], run.summary.get("best_metric", "loss"))]
    for name in (drawn := dict.fromkeys(["loss", *leading])):
        if shown := [index for index, group in enumerate(groups) if group.values(f"val_{name}")]:
            values = [groups[index].values(f"val_{name}") for index in shown]
            svg = charts.results([names[i] for i in shown], values, [colours[i] for i in shown], metric(name).is_share)
            results.append(_Figure(f"Last validation {metric(name).title}", svg))
    coloured = [(run, colour) for group, colour in zip(groups, colours, strict=True) for run in group.runs]
    return render(
        "runs.html",
        title=f"{len(runs)} runs",
        refresh_seconds=None,
        runs=runs,
        names=names,
        colours=colours,
        tables=compare.tables(groups),
        results=results,
        curves=_curves([_TRAIN_LOSS, *map(_validation_chart, drawn), *_OPTIMIZER_CHARTS], coloured),
    )
