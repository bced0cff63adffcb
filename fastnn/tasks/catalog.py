"""The built-in tasks, which are found among this package's modules, and the choice of one for a run."""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from fastnn.data.base import DataInfo, Preprocessor
from fastnn.nn.objective import LossSettings
from fastnn.tasks.base import Task, Threshold


def _named_tasks() -> Iterator[type[Task]]:
    for found in pkgutil.iter_modules([str(Path(__file__).parent)]):
        for each in vars(importlib.import_module(f"{__package__}.{found.name}")).values():
            if isinstance(each, type) and issubclass(each, Task) and "name" in vars(each):
                yield each


TASKS = {task.name: task for task in _named_tasks()}


def build_task(
    info: DataInfo, preprocessor: Preprocessor, loss: LossSettings | None = None, threshold: Threshold = None
) -> Task:
    """The task that the data is for."""
    task = TASKS[info.task]()
    task.bind(info, preprocessor, loss or LossSettings(), threshold)
    return task
