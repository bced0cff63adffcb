"""Our `.cu` files, compiled for the host."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path

from fastnn.cuda import compiler

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / f"fastnn-emulator-{os.getuid()}"
# A vector load from a misaligned address stops the process, as it would stop a GPU.
FLAGS = "-std=c++17 -shared -fPIC -w -fno-strict-aliasing -fno-exceptions -U_FORTIFY_SOURCE -fsanitize=alignment"
FLAGS += " -fsanitize-undefined-trap-on-error -fvisibility-inlines-hidden -fno-gnu-unique -pipe"
_loading = threading.Lock()


def _shared_library(source, *flags):
    headers = compiler.headers_digest() + (HERE / "hopper.cuh").read_text()
    digest = hashlib.sha256(f"{source}{flags}{FLAGS}{headers}".encode()).hexdigest()
    path = CACHE / f"{digest}.so"
    if not path.exists():
        CACHE.mkdir(mode=0o700, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *FLAGS.split(), *flags, f"-I{HERE}", f"-I{compiler.KERNELS}", "-x", "c++", "-", "-o", draft]
        built = subprocess.run(command, input=source, text=True, capture_output=True)
        assert built.returncode == 0, built.stderr[:4000]
        draft.replace(path)
    return str(path)


@functools.cache
def _load_scheduler():
    return ctypes.CDLL(_shared_library((HERE / "threads.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)


def host_kernel(launchable):
    """Returns `start(grid, block, parameters)`."""
    with _loading:
        _load_scheduler()
    entry = f"""
        extern "C" void start(void** parameters, const unsigned* extents) {{
            run_grid([](void** values) {{ call({launchable.instance}, values); }}, parameters, extents);
        }}"""
    source = (HERE / "device.h").read_text() + launchable.source + entry
    heavy = "hopper.cuh" in launchable.source or "flash_backward.cuh" in launchable.source
    level = "-O2" if heavy else "-O0"  # the others take longer to optimise than to run
    library = ctypes.PyDLL(_shared_library(source, level, "-Wl,-Bsymbolic"))  # PyDLL holds the GIL: one grid at a time

    def start(grid, block, parameters):
        assert block[0] * block[1] * block[2] <= 1024 and max(grid[1:]) <= 65535
        library.start(parameters, (ctypes.c_uint * 6)(*grid, *block))

    return start
