"""From a `.cu` file to machine code, through NVRTC and a cache on disk. It needs no GPU."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from fastnn.core.cache import cache_root
from fastnn.errors import RunError
from fastnn.files import atomic

KERNELS = Path(__file__).parent / "kernels"
OVERLAP_FROM = 90  # the compute capability that brought programmatic dependent launch
_OPTIONS = ("--std=c++17", "-default-device", f"-I{KERNELS}")


def _nvrtc() -> ModuleType:
    from cupy.cuda import nvrtc

    return nvrtc


@functools.cache
def version() -> str:
    return ".".join(map(str, _nvrtc().getVersion()))


@functools.cache
def source_of(file: str) -> str:
    return (KERNELS / file).read_text(encoding="utf-8")


@functools.cache
def headers_digest() -> str:
    """CuPy's own cache would miss a change to one of our headers."""
    return hashlib.sha256("".join(source_of(path.name) for path in sorted(KERNELS.glob("*.cuh"))).encode()).hexdigest()


def overlapping(source: str) -> str:
    """Make each kernel safe to launch while the one before it is finishing, which hides the launch.

    Its first act is to wait for that one. `__restrict__` goes, since it would let a load move above the wait.
    """
    wait = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
    return re.sub(r"__global__[^{]*\{", lambda head: head[0] + wait, source).replace("__restrict__", "")


def compile_kernels(source: str, instances: Sequence[str], capability: int) -> tuple[bytes, list[str]]:
    """A cubin with these instances of kernel templates, and the names by which to find them there."""
    nvrtc = _nvrtc()
    program = nvrtc.createProgram(overlapping(source) if capability >= OVERLAP_FROM else source, "kernel.cu", [], [])
    try:
        for instance in instances:
            nvrtc.addNameExpression(program, instance)
        nvrtc.compileProgram(program, [*_OPTIONS, f"-arch=sm_{capability}{'a' * (capability == 90)}"])
        return nvrtc.getCUBIN(program), [nvrtc.getLoweredName(program, instance) for instance in instances]
    except nvrtc.NVRTCError as error:
        raise RunError(f"the CUDA kernel {instances[0]} does not compile:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def cached_kernel(source: str, instance: str, capability: int) -> tuple[bytes, str]:
    key = repr((overlapping(source), instance, capability, headers_digest(), version(), _OPTIONS[:-1]))
    path = cache_root() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
    if (entry := read_entry(path)) is None:
        binary, (name,) = compile_kernels(source, [instance], capability)
        write_entry(path, entry := name.encode() + b"\n" + binary)
    stored_name, _, binary = entry.partition(b"\n")
    return binary, stored_name.decode()


def read_entry(path: Path) -> bytes | None:
    """None for an entry that is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def write_entry(path: Path, content: bytes) -> None:
    # Without a cache, the next start is slower and no less right.
    with contextlib.suppress(OSError), atomic(path, durable=False) as partial:
        partial.write_bytes(hashlib.sha256(content).digest() + content)
