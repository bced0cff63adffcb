"""Tasks: what a model must give, what it is trained on, how it is judged, and how its answers are read."""

from fastnn.tasks.base import Task
from fastnn.tasks.catalog import TASKS, build_task

__all__ = ["TASKS", "Task", "build_task"]
