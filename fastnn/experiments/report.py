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

_REFRESH_SECONDS = 20
_MOST_SAMPLES = 100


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
_VAL_LOSS = _Chart("Validation loss", "val", "loss", "wide")
_OTHER_CHARTS = [
    _Chart("Validation accuracy", "val", "accuracy", "share"),
    _Chart("Validation mean absolute error", "val", "mae", "wide"),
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


def _one_run(run: Run, live: bool) -> str:
    blue, orange = charts.COLOURS[:2]
    figures = list(_curves(_OTHER_CHARTS, [(run, blue)]))
    losses = {
        "training": charts.Line(run.curve("train", "loss"), blue),
        "validation": charts.Line(run.curve("val", "loss"), orange, marked=True),
    }
    if losses := {name: line for name, line in losses.items() if line.points}:
        legend = [(name, line.colour) for name, line in losses.items()]
        figures.insert(0, _Figure("Loss", charts.curves(list(losses.values()), "wide"), legend))
    newer = run.evaluation.get("format", 1) != 1
    return render(
        "run.html",
        title=run.name,
        refresh_seconds=_REFRESH_SECONDS if live else None,
        run=run,
        facts=_facts(run.summary),
        curves=figures,
        samples=_chosen_samples(run.samples),
        environment=list(_flat(run.environment)),
        newer_evaluation=newer,
        **({} if newer else _classes(run.evaluation)),
    )


def _facts(summary: Record) -> Iterator[tuple[str, str]]:
    step, steps = summary.get("step"), summary.get("steps")
    if is_number(step):
        of = f" of {steps:,}" if is_number(steps) and steps != step else ""
        yield "step, stopped early" if summary.get("stopped_early") else "step", f"{step:,}{of}"
    for metric, title in compare.METRICS.items():
        if is_number(summary.get(metric)):
            yield title, compare.show_metric(metric, summary[metric])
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


def class_scores(counts: np.ndarray) -> list[tuple[float | None, float | None, float | None, int]]:
    """Precision, recall, F1 and samples of each class, from counts by label and guess. None where it is 0 ÷ 0."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    columns = zip(counts.diagonal().tolist(), counts.sum(axis=0).tolist(), counts.sum(axis=1).tolist(), strict=True)
    return [
        (share(right, guessed), share(right, samples), share(2 * right, guessed + samples), samples)
        for right, guessed, samples in columns
    ]


def _classes(evaluation: Record) -> Record:
    parts: Record = {}
    names = evaluation.get("class_names") or []

    def name(number: int) -> str:
        return str(names[number] if number < len(names) else number)

    if evaluation.get("confusion"):
        counts = np.array(evaluation["confusion"], dtype=np.int64)
        shown = [name(number) for number in range(len(counts))]
        rows = [
            [label, *("–" if score is None else f"{score:.1%}" for score in scores), f"{samples:,}"]
            for label, (*scores, samples) in zip(shown, class_scores(counts), strict=True)
        ]
        parts["confusion"] = charts.confusion(counts, shown)
        parts["scores"] = [["class", "precision", "recall", "F1", "samples"], *rows]
    if mistakes := evaluation.get("mistakes"):
        parts["mistakes"] = [
            [each.get("name") or str(each["sample"]), name(each["label"]), name(each["guess"]), f"{each['loss']:.2f}"]
            for each in mistakes
        ]
        parts["pngs"] = [each["png"] for each in mistakes] if all(each.get("png") for each in mistakes) else []
    return parts


def _chosen_samples(samples: list[Record]) -> list[Record]:
    """Newest first. Of a long run's, an even spread."""
    places = np.linspace(len(samples) - 1, 0, min(len(samples), _MOST_SAMPLES)).round().astype(int)
    return [samples[place] for place in places]


def _many_runs(runs: Sequence[Run]) -> str:
    groups = compare.compare(runs)
    names = compare.labels(groups)
    colours = [charts.colour(index, len(groups)) for index in range(len(groups))]
    results = []
    for metric, caption in ("val_loss", "Last validation loss"), ("val_accuracy", "Last validation accuracy"):
        if shown := [index for index, group in enumerate(groups) if group.values(metric)]:
            values = [groups[index].values(metric) for index in shown]
            svg = charts.results([names[i] for i in shown], values, [colours[i] for i in shown], "accuracy" in metric)
            results.append(_Figure(caption, svg))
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
        curves=_curves([_TRAIN_LOSS, _VAL_LOSS, *_OTHER_CHARTS], coloured),
    )
