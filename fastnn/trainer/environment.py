"""env.json: what a run ran on."""

import os
import platform
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np

import fastnn
from fastnn.files import JsonObject
from fastnn.trainer import disk
from fastnn.trainer.assemble import TrainSetup
from fastnn.trainer.folder import ENV
from fastnn.trainer.world import World

FORMAT_VERSION = 1
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
EXACTNESS = ("device_name", "precision", "world_size", "versions")  # a change in these changes the last bits


def read(folder: Path) -> JsonObject:
    """Empty if the file is missing, or not as fastnn writes it."""
    env = disk.read_json(folder / ENV)
    resumes = env.get("resumes")
    sound = isinstance(resumes, list) and all(isinstance(each, dict) for each in resumes)
    shapes = isinstance(env.get("chosen_automatically", {}), dict) and isinstance(env.get("first_step", 0), int)
    return env if sound and shapes else {}


def describe_process(setup: TrainSetup, world: World) -> JsonObject:
    libraries = setup.backend.describe()
    name = libraries.pop("name")
    own = {"fastnn": fastnn.__version__, "python": platform.python_version(), "numpy": np.__version__}
    threads = {key: os.environ[key] for key in THREAD_VARIABLES if key in os.environ}
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": sys.argv,
        "versions": own | libraries | world.describe(),
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "device": setup.backend.device,
        "device_name": name,
        "precision": setup.compute.precision,
        "world_size": world.size,
        "threads": {"cores": os.cpu_count()} | threads,
        "git_commit": _git_commit(),
        "data_fingerprint": setup.dataset.fingerprint,
    }


def _git_commit() -> str | None:
    """Of the repository that the command was run in."""
    try:
        found = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=2, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return found.stdout.strip()
