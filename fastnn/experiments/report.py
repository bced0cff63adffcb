"""report.html: one run, or several laid over one another, in a file that needs nothing else."""

import datetime
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastnn.experiments import charts, compare
from fastnn.experiments.page import Html, document, join, picture, section, table, tag
from fastnn.experiments.runs import Record, Run, is_number
from fastnn.trainer.disk import SCRATCH

_REFRESH_SECONDS = 20
_MOST_SAMPLES = 100


class _Chart(NamedTuple):
    title: str
    log: str
    metric: str
    scale: str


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
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    body = _one_run(runs[0]) if len(runs) == 1 else _many_runs(runs, title)
    live = len(runs) == 1 and runs[0].status in ("starting", "running") and path.parent == runs[0].folder
    page = document(title, body, _REFRESH_SECONDS if live else None)
    partial = path.with_name(f"{SCRATCH}{os.getpid()}-{path.name}")
    try:
        partial.write_text(page, "utf-8", errors="replace")
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _figure(title: Any, svg: bytes, *legend: Html) -> Html:
    return tag("figure", tag("figcaption", title, *legend), picture(svg, title), class_="chart")


def _key(name: str, colour: str) -> Html:
    return tag("span", tag("i", style=f"background: {colour}"), name, class_="key")


def _curves(wanted: Sequence[_Chart], coloured: Sequence[tuple[Run, str]]) -> Iterator[Html]:
    by_tokens = all(run.curve("timing", _TOKEN_RATE.metric) for run, _ in coloured)
    for chart in [*wanted, _TOKEN_RATE if by_tokens else _SAMPLE_RATE]:
        lines = [
            charts.Line(run.curve(chart.log, chart.metric), colour, chart.log == "val") for run, colour in coloured
        ]
        if lines := [line for line in lines if line.points]:
            yield _figure(chart.title, charts.curves(lines, chart.scale))


def _one_run(run: Run) -> Iterator[Html]:
    yield tag("h1", run.name, tag("span", run.status, class_=f"status {run.status}"))
    if error := run.summary.get("error"):
        yield tag("pre", error, class_="failed")
    facts = (tag("div", tag("span", name, class_="note"), tag("b", value)) for name, value in _facts(run.summary))
    yield tag("div", *facts, class_="facts")

    blue, orange = charts.COLOURS[:2]
    figures = list(_curves(_OTHER_CHARTS, [(run, blue)]))
    losses = {
        "training": charts.Line(run.curve("train", "loss"), blue),
        "validation": charts.Line(run.curve("val", "loss"), orange, marked=True),
    }
    if losses := {name: line for name, line in losses.items() if line.points}:
        legend = (_key(name, line.colour) for name, line in losses.items())
        figures.insert(0, _figure("Loss", charts.curves(list(losses.values()), "wide"), *legend))
    yield section("Curves", tag("div", *figures, class_="pair") if figures else "Nothing has been logged yet.")
    yield from _classes(run.evaluation)
    if run.samples:
        yield section("Samples", *_samples(run.samples))
    environment = tag("div", table([("", ""), *_flat(run.environment)]), class_="wrapped")
    yield tag("div", section("Config", tag("pre", run.config_text)), section("Environment", environment), class_="pair")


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


def _classes(evaluation: Record) -> Iterator[Html]:
    if evaluation.get("format", 1) != 1:
        yield section("Classes", "A newer release of fastnn wrote this run's evaluation.json; upgrade to see it.")
        return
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
        matrix = tag("figure", picture(charts.confusion(counts, shown), "Confusion matrix"))
        scores = table([["class", "precision", "recall", "F1", "samples"], *rows])
        yield section(f"Classes, at step {evaluation.get('step')}", tag("div", matrix, scores, class_="pair"))
    if mistakes := evaluation.get("mistakes"):
        rows = [
            [each.get("name") or str(each["sample"]), name(each["label"]), name(each["guess"]), f"{each['loss']:.2f}"]
            for each in mistakes
        ]
        listing = table([["validation sample", "label", "guess", "loss"], *rows])
        if all(each.get("png") for each in mistakes):
            cards = (_mistake(each["png"], *row) for each, row in zip(mistakes, rows, strict=True))
            listing = tag("div", *cards, class_="mistakes")
        yield section("Worst mistakes", listing)


def _mistake(png: str, sample: str, label: str, guess: str, loss: str) -> Html:
    image = tag("img", src=f"data:image/png;base64,{png}", alt=f"validation sample {sample}")
    verdict = tag("div", tag("b", label), " taken for ", tag("b", guess))
    notes = [f"loss {loss}"] if sample.isdigit() else [f"loss {loss}", sample]
    return tag("figure", image, verdict, *(tag("div", note, class_="note") for note in notes))


def _samples(samples: list[Record]) -> Iterator[Html]:
    """Newest first. Of a long run's, an even spread."""
    chosen = np.unique(np.linspace(0, len(samples) - 1, _MOST_SAMPLES).round().astype(int))[::-1]
    unfolded = {chosen[0], chosen[len(chosen) // 2], chosen[-1]}
    for index in chosen:
        parts = tag("summary", f"step {samples[index]['step']:,}"), tag("pre", samples[index].get("text", ""))
        yield tag("details", *parts, open="") if index in unfolded else tag("details", *parts)


def _many_runs(runs: Sequence[Run], title: str) -> Iterator[Html]:
    groups = compare.compare(runs)
    names = compare.labels(groups)
    colours = [charts.colour(index, len(groups)) for index in range(len(groups))]
    (heading, *rows), *settings = compare.tables(groups)
    yield tag("h1", title)
    yield table([["", *heading], *([_key("", colour), *row] for colour, row in zip(colours, rows, strict=True))])
    yield from map(table, settings)
    yield tag("p", "Only the settings that differ. ± is the standard deviation over seeds.", class_="note")

    results = []
    for metric, caption in ("val_loss", "Last validation loss"), ("val_accuracy", "Last validation accuracy"):
        if shown := [index for index, group in enumerate(groups) if group.values(metric)]:
            values = [groups[index].values(metric) for index in shown]
            svg = charts.results([names[i] for i in shown], values, [colours[i] for i in shown], "accuracy" in metric)
            results.append(_figure(caption, svg))
    if results:
        yield section("Results", tag("div", *results, class_="pair"))

    coloured = [(run, colour) for group, colour in zip(groups, colours, strict=True) for run in group.runs]
    figures = _curves([_TRAIN_LOSS, _VAL_LOSS, *_OTHER_CHARTS], coloured)
    yield section("Curves", tag("p", *map(_key, names, colours)), tag("div", *figures, class_="pair"))
    configs = (tag("details", tag("summary", run.name), tag("pre", run.config_text)) for run in runs)
    yield section("Configs", join(configs))
