"""A sweep's grid: every combination of its values, checked before any of them runs."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from fastnn.config import ConfigError, Problem, load
from fastnn.data.settings import SplitSettings
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig

MAX_RUNS = 1000


class Point(NamedTuple):
    overrides: tuple[str, ...]  # the grid's alone
    config: RunConfig

    @property
    def folder_name(self) -> str:
        """Such as `lr=0.01,seed=2`."""
        pairs = [override.split("=", 1) for override in self.overrides]
        endings = [key.rpartition(".")[2] for key, _ in pairs]
        keys = endings if len(set(endings)) == len(endings) else [key for key, _ in pairs]
        parts = [f"{key}={value[-40:]}" for key, (_, value) in zip(keys, pairs, strict=True)]
        return re.sub(r"[^A-Za-z0-9_.=,+-]+", "_", ",".join(parts))[:160].strip(".")


def split_values(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in re.findall(r"""(?<![^,\s\[{])(?:"[^"]*"|'[^']*')|.""", text, flags=re.DOTALL):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _axes(grids: Sequence[str], overrides: Sequence[str]) -> dict[str, list[str]]:
    fixed = {override.partition("=")[0].strip() for override in overrides}
    axes: dict[str, list[str]] = {}
    for grid in grids:
        key, _, text = (part.strip() for part in grid.partition("="))
        values = split_values(text)
        if not key or not all(values):
            raise UserError(f"--grid {grid}: write KEY=A,B,C with no spaces, as in --grid optimizer.lr=1e-3,1e-2")
        if key in axes or key in fixed:
            raise UserError(f"--grid {grid}: {key} is given twice; put all its values in one --grid")
        axes[key] = values
    for override in overrides:
        key, _, text = override.partition("=")
        if len(split_values(text)) > 1 and re.fullmatch(r"[-+.,\de]+", text):
            raise UserError(f"{override}: to try each value, put --grid before it")
    if (size := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise UserError(f"the grid has {size:,} runs, and the limit is {MAX_RUNS:,}: split it into several sweeps")
    return axes


def _depth(override: str) -> int:
    """A block is set before the keys inside it, or a grid over `optimizer` would wipe out `optimizer.lr`."""
    return len(re.findall(r"[.\[]", override.partition("=")[0]))


def plan(source: str, grids: Sequence[str], overrides: Sequence[str]) -> list[Point]:
    """The last --grid changes fastest, but for the folds."""
    axes = _axes(grids, overrides)
    points: list[Point] = []
    problems: dict[str, Problem] = {}
    for values in itertools.product(*axes.values()):
        chosen = tuple(f"{key}={value}" for key, value in zip(axes, values, strict=True))
        try:
            loaded = load(source, RunConfig, sorted([*overrides, *chosen], key=_depth))
        except ConfigError as error:
            problems |= {str(problem): problem for problem in error.problems}
            continue
        config = loaded.settings
        if "name" not in config.model_fields_set and loaded.path:
            config = config.model_copy(update={"name": re.sub(r"[^\w-]+", "-", loaded.path.stem)[:50]})
        if twin := next((point for point in points if point.config == config), None):
            raise UserError(f"{' '.join(twin.overrides)} and {' '.join(chosen)} are the same run: remove one value")
        points.append(Point(chosen, config))
    if problems:
        raise ConfigError(list(problems.values()))
    points = [each for point in points for each in _on_each_fold(point)]
    if not points[0].overrides:
        raise UserError("there is nothing to sweep: give --grid KEY=A,B,C, or set data.folds")
    if len(points) > MAX_RUNS:
        raise UserError(f"with its folds the grid has {len(points):,} runs, and the limit is {MAX_RUNS:,}")
    return points


def _on_each_fold(point: Point) -> list[Point]:
    data = point.config.data
    if not isinstance(data, SplitSettings) or data.folds is None or data.fold is not None:
        return [point]
    return [
        Point(
            (*point.overrides, f"data.fold={fold}"),
            point.config.model_copy(update={"data": data.model_copy(update={"fold": fold})}),
        )
        for fold in range(data.folds)
    ]
