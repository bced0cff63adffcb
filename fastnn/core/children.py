"""Starting fastnn's own modules in other processes."""

import os
import sys
from typing import TypedDict


class Command(TypedDict):
    args: list[str]
    env: dict[str, str]


def python_module(name: str, *arguments: object) -> Command:
    """The `args` and `env` with which `subprocess` runs a module that imports what this process does.

    A plain `python -m` looks in the working folder first, and so would run a user's random.py.
    """
    command = [sys.executable, "-P", "-m", name, *map(str, arguments)]
    return {"args": command, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
