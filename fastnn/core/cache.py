"""Where downloads and compiled kernels are kept."""

import os
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("FASTNN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastnn"
