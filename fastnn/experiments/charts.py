"""The report's pictures, as SVG. Text stays text in them, so the browser's fonts cover any class name."""

import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, PercentFormatter

COLOURS = ["#0b6fb8", "#e07b00", "#0a8f62", "#c43c3c", "#8458b3", "#8a5a44", "#d66bb0", "#6b7280", "#a3a015", "#1fa9bf"]

_MOST_POINTS = 400
_MOST_NAMED_CLASSES = 40
_MOST_NUMBERED_CLASSES = 20
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fastnn",
    "text.parse_math": False,  # or a class named $x$ would be typeset
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9ca3af",
    "xtick.color": "#4b5563",
    "ytick.color": "#4b5563",
    "grid.color": "#e5e7eb",
    "axes.axisbelow": True,
}


class Line(NamedTuple):
    points: Sequence[tuple[int, float]]
    colour: str
    marked: bool = False


def colour(index: int, count: int) -> str:
    if count <= len(COLOURS):
        return COLOURS[index]
    return matplotlib.colors.to_hex(matplotlib.colormaps["turbo"](0.05 + 0.9 * index / (count - 1)))


def _style() -> dict:
    """Over the defaults, not the user's matplotlibrc, which may ask for LaTeX or a dark page."""
    return {**{key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}, **_STYLE}


def _axes(width: float, height: float, left: float, bottom: float, right: float = 0.2) -> Axes:
    """Margins are in inches, and fixed: a layout engine would draw everything twice."""
    figure = Figure(figsize=(width, height))
    return figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 0.1) / height))


def _svg(axes: Axes) -> bytes:
    picture = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(missing from|does not support)")  # glyphs are the browser's job
        axes.figure.savefig(picture, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return picture.getvalue()


def _label(text: str, longest: int) -> str:
    text = "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def _plot(axes: Axes, line: Line) -> None:
    steps, values = np.array(line.points, dtype=np.float64).T
    if len(steps) > _MOST_POINTS:  # the mean of each stretch, over a band that keeps every spike in sight
        starts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(steps))
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
        axes.fill_between(steps, low, high, color=line.colour, alpha=0.2, linewidth=0)
    marked = len(steps) == 1 or (line.marked and len(steps) <= 40)
    axes.plot(steps, values, color=line.colour, linewidth=1.3, marker="o" if marked else "", markersize=3)


def curves(lines: Sequence[Line], scale: str) -> bytes:
    """`scale` is `share`, `from_zero`, or `wide`: logarithmic where the values span more than a decade."""
    with matplotlib.rc_context(_style()):
        axes = _axes(5.2, 3.0, left=0.72, bottom=0.45)
        for line in lines:
            _plot(axes, line)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        values = [value for line in lines for _, value in line.points]
        if scale == "wide" and 0 < 12 * min(values) < max(values):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            if 100 * min(values) < max(values):
                axes.minorticks_off()
            else:  # there may be only one power of ten in sight
                axes.yaxis.set_minor_locator(LogLocator(subs=[2, 5]))
                axes.yaxis.set_minor_formatter("{x:g}")
        elif scale == "share":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.yaxis.set_major_formatter(EngFormatter(sep="") if max(values) >= 1e4 else "{x:g}")
        if scale == "from_zero":
            axes.set_ylim(0, 1.08 * max(values) or 1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.set_xlim(left=0)
        axes.set_xlabel("step")
        axes.grid(which="both")
        return _svg(axes)


def results(names: Sequence[str], values: Sequence[Sequence[float]], colours: Sequence[str], share: bool) -> bytes:
    """A row for each group: a dot for each seed, and a bar at their mean."""
    with matplotlib.rc_context(_style()):
        names = [_label(name, 32) for name in names]
        axes = _axes(5.2, max(1.6, 0.5 + 0.28 * len(names)), left=0.3 + 0.072 * max(map(len, names)), bottom=0.35)
        for row, (seeds, shade) in enumerate(zip(values, colours, strict=True)):
            axes.plot(seeds, [row] * len(seeds), "o", color=shade, alpha=0.6, markersize=5)
            axes.plot([np.mean(seeds)], [row], "|", color=shade, markersize=16, markeredgewidth=2)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(PercentFormatter(1) if share else "{x:g}")
        axes.grid(axis="x")
        return _svg(axes)


def precision_recall(lines: Sequence[tuple[Sequence[float], Sequence[float], str]]) -> bytes:
    """Each line is its recalls, its precisions and its colour."""
    with matplotlib.rc_context(_style()):
        axes = _axes(5.2, 3.6, left=0.72, bottom=0.45)
        for recalls, precisions, shade in lines:
            axes.step([0, *recalls], [precisions[0], *precisions], color=shade, linewidth=1.3)
        axes.set(xlim=(0, 1.01), ylim=(0, 1.02), xlabel="recall", ylabel="precision")
        axes.grid()
        return _svg(axes)


def scatter(true: Sequence[float], predicted: Sequence[float]) -> bytes:
    """Perfect answers would lie on the diagonal."""
    with matplotlib.rc_context(_style()):
        axes = _axes(5.2, 3.6, left=0.85, bottom=0.45)
        ends = min(*true, *predicted), max(*true, *predicted)
        axes.plot(ends, ends, color="#9ca3af", linewidth=1)
        axes.plot(true, predicted, "o", color=COLOURS[0], alpha=0.5, markersize=3, markeredgewidth=0)
        axes.set(xlabel="true", ylabel="predicted")
        axes.grid()
        return _svg(axes)


def confusion(counts: np.ndarray, names: Sequence[str]) -> bytes:
    """Shaded by the share of each true class, on a square-root scale, so that rare mistakes show."""
    with matplotlib.rc_context(_style()):
        named = len(names) <= _MOST_NAMED_CLASSES
        names = [_label(name, 18) for name in names]
        longest = max(map(len, names)) if named else 3
        margin = 0.45 + 0.075 * longest
        side = margin + min(max(0.4 * len(names), 2.4), 6.5)
        axes = _axes(side, side, left=margin, bottom=margin, right=0.1)
        shades = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
        axes.imshow(shades, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        if named:
            axes.set_xticks(range(len(names)), names, rotation=90 if longest > 3 else 0)
            axes.set_yticks(range(len(names)), names)
        if len(names) <= _MOST_NUMBERED_CLASSES:
            for label, guess in zip(*np.nonzero(counts), strict=True):
                ink = "white" if shades[label, guess] > 0.6 else "#111827"
                axes.text(guess, label, str(counts[label, guess]), ha="center", va="center", fontsize=8, color=ink)
        axes.set_xlabel("guess")
        axes.set_ylabel("label")
        return _svg(axes)
