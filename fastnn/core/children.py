"""Starting fastnn's own modules in other processes."""

import os
import sys
from typing import Any


def python_module(name: str, *arguments: object) -> dict[str, Any]:
    """The `args` and `env` with which `subprocess` runs a module that imports what this process does.

    A plain `python -m` looks in the working folder first, and so would run a user's random.py.
    """
    command = [sys.executable, "-P", "-m", name, *map(str, arguments)]
    return {"args": command, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
