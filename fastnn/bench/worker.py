"""Measurements in processes of their own, so that start-up time and peak memory are each one's alone."""

import importlib
import json
import pkgutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from fastnn.core.children import python_module
from fastnn.errors import RunError, UserError
from fastnn.files import JsonObject

Result = dict[str, Any]


def in_new_process(task: str, **arguments: object) -> Result:
    """Run one of `_perform`'s tasks. Its UserError is raised here as that, and any other failure as a RunError."""
    with tempfile.TemporaryDirectory(prefix="fastnn-bench-") as folder:
        answer = Path(folder, "answer.json")
        job = json.dumps({"task": task, "arguments": arguments, "started": time.time()})
        command = python_module("fastnn.bench.worker", answer)
        # Standard output is for results alone, so whatever a library prints there goes to standard error.
        status = subprocess.run(**command, input=job.encode(), stdout=2, check=False).returncode
        if not answer.exists():
            raise RunError(f"its process ended with status {status}; -9 means that memory ran out")
        result = json.loads(answer.read_text())
    if "error" in result:
        raise (UserError if result["by_user"] else RunError)(result["error"])
    return result


def _perform(task: str, arguments: JsonObject, started: float) -> Result:
    if task == "fastnn":
        from fastnn.bench import measure as ours

        return ours.measure(**arguments, started=started)
    if ":" in task:  # module:function
        return pkgutil.resolve_name(task)(**arguments, started=started)
    if task in ("photos", "peer_photos"):
        module = importlib.import_module("fastnn.bench.photos" if task == "photos" else "fastnn.bench.peer.photos")
        return module.measure(**arguments, started=started)
    from fastnn.bench.peer import measure as peer

    return peer.precompile(**arguments) if task == "precompile" else peer.measure(**arguments, started=started)


def _main(answer: Path) -> None:
    try:
        result = _perform(**json.load(sys.stdin))
    except KeyboardInterrupt:
        return
    except (UserError, RunError) as error:
        result = {"error": str(error), "by_user": isinstance(error, UserError)}
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}".splitlines()[0], "by_user": False}
    answer.write_text(json.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
