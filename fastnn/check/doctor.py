"""What is installed, what is missing, and the command that mends it."""

import platform
import shlex
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from packaging.requirements import Requirement

import fastnn
from fastnn import cuda
from fastnn.core.backend import get_backend
from fastnn.nn import functional

_CUDA_EXTRAS = {13: "cuda", 12: "cuda12"}
_CUPY_BUILDS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_NVIDIA_DISPLAY_CONTROLLER = ("0x10de", "0x03")  # PCI vendor, and the start of the class
_GET_A_DRIVER = "install NVIDIA's driver, 580 or newer (on Ubuntu: sudo ubuntu-drivers install), and restart"
_NEEDED_FOR = {
    "huggingface_hub": "hf: models and tokenizers",
    "mpi4py": "training on several GPUs",
    "onnx": "export to ONNX",
    "pillow_heif": "HEIC photos",
    "tensorboard": "train.tensorboard",
    "tokenizers": "bpe and published tokenizers",
}


class Finding(NamedTuple):
    state: Literal["ok", "absent", "problem"]  # what is absent is optional
    subject: str
    detail: str
    mend: str = ""


def examine() -> Iterator[Finding]:
    yield Finding("ok", "fastnn", f"{fastnn.__version__}, in {Path(fastnn.__file__).parent}")
    yield Finding("ok", "Python", f"{platform.python_version()}, on {platform.system()} {platform.machine()}")
    yield from filter(lambda finding: finding.state != "ok", map(_package, _requirements()))
    yield Finding("ok", "CPU", _described("cpu"))
    yield from _gpu()
    for requirement in _requirements("all"):
        finding = _package(requirement)
        if _version(requirement.name) is None:
            purpose = _NEEDED_FOR.get(requirement.name.replace("-", "_"), "an optional feature")
            finding = finding._replace(state="absent", detail=f"needed only for {purpose}")
        yield finding


def _requirements(extra: str = "") -> list[Requirement]:
    """Those of one extra, or else those that fastnn always needs."""
    checkout = Path(fastnn.__file__).parent.with_name("pyproject.toml")
    project = tomllib.loads(checkout.read_text("utf-8")).get("project", {}) if checkout.is_file() else {}
    if project.get("name") == "fastnn":
        lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    else:
        lines = [line for line in metadata.requires("fastnn") or [] if ("extra ==" in line) == bool(extra)]
    return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate({"extra": extra})]


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _install(*requirements: Requirement) -> str:
    """By their own names, never as fastnn[extra]: on PyPI that name is someone else's."""
    return _pip("install", *(str(requirement).partition(";")[0].strip() for requirement in requirements))


def _package(requirement: Requirement) -> Finding:
    version = _version(requirement.name)
    if version and requirement.specifier.contains(version, prereleases=True):
        return Finding("ok", requirement.name, version)
    detail = f"{version} is installed, and fastnn needs {requirement.specifier}" if version else "not installed"
    return Finding("problem", requirement.name, detail, _install(requirement))


def _described(device: str) -> str:
    facts = dict(get_backend(device).describe())
    memory = f"{get_backend(device).memory_info().total / 2**30:.0f} GiB"
    return ", ".join([facts.pop("name"), memory, *(f"{name} {value}" for name, value in facts.items())])


def _has_nvidia_card(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    return any(
        (vendor.read_text().strip(), vendor.with_name("class").read_text()[:4]) == _NVIDIA_DISPLAY_CONTROLLER
        for vendor in devices.glob("*/vendor")
    )


def _gpu() -> Iterator[Finding]:
    driver = cuda.driver_version()
    if driver is None and _has_nvidia_card():
        mend = f"{_GET_A_DRIVER}; in a container, start it with --gpus all"
        yield Finding("problem", "driver", "this machine has an NVIDIA card, but no driver for it was found", mend)
    elif driver is None:
        mend = "" if sys.platform == "darwin" else f"if there is an NVIDIA card, {_GET_A_DRIVER}"
        yield Finding("absent", "GPU", "no NVIDIA driver was found, so training runs on the CPU", mend)
    elif driver[0] < min(_CUDA_EXTRAS):
        detail = f"too old: it runs CUDA {driver[0]}.{driver[1]}, and fastnn needs {min(_CUDA_EXTRAS)} or newer"
        yield Finding("problem", "driver", detail, _GET_A_DRIVER)
    else:
        yield Finding("ok", "driver", f"runs CUDA {driver[0]}.{driver[1]}")
        yield from _cuda_libraries(min(driver[0], max(_CUDA_EXTRAS)))
        return
    for requirement in _requirements(_CUDA_EXTRAS[_installed_cuda() or max(_CUDA_EXTRAS)]):
        finding = _package(requirement)
        if _version(requirement.name):
            yield finding._replace(state="absent") if finding.state == "problem" else finding
        elif requirement.name.startswith("cupy"):
            yield Finding("absent", "CuPy", "not installed; a GPU needs it and cuDNN, which the `cuda` extra brings")
            return


def _installed_cuda() -> int | None:
    return next((major for major in _CUDA_EXTRAS if _version(f"cupy-cuda{major}x")), None)


def _cuda_libraries(newest: int) -> Iterator[Finding]:
    """`newest` is the newest CUDA that both the driver and fastnn know."""
    builds = [name for name in _CUPY_BUILDS if _version(name)]
    major = min(_installed_cuda() or newest, newest)
    wanted = _requirements(_CUDA_EXTRAS[major])
    if builds not in ([], ["cupy"], [f"cupy-cuda{major}x"]):
        cause = "overwrite one another" if len(builds) > 1 else f"is the wrong build: this needs one for CUDA {major}"
        # The builds of cuDNN share their files too.
        stale = [*builds, *(name for name in ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13") if _version(name))]
        mend = f"{_pip('uninstall', '-y', *stale)} && {_install(*wanted)}"
        yield Finding("problem", "CuPy", f"{' and '.join(builds)} {cause}", mend)
        return
    trials = list(_devices())
    works = all(trial.state == "ok" for trial in trials)
    # A library that pip does not know may have come from conda or a toolkit, so it counts only if the GPU fails.
    unfit = [each for each in wanted if _package(each).state != "ok" and (_version(each.name) or not works)]
    for requirement in unfit:
        yield _package(requirement)._replace(mend=_install(*unfit) if requirement is unfit[-1] else "")
    yield from (trial._replace(mend="") if unfit else trial for trial in trials)
    if len(trials) > 1:
        (nccl,) = _requirements(_CUDA_EXTRAS[major].replace("cuda", "nccl"))
        absent = Finding("absent", nccl.name, "needed only for training on several GPUs", _install(nccl))
        yield _package(nccl) if _version(nccl.name) else absent


def _devices() -> Iterator[Finding]:
    try:
        count, problem = cuda.probe()
    except Exception as error:  # a broken install fails in any way
        count, problem = 0, f"{type(error).__name__}: {error}"
    if not count:
        yield Finding("problem", "GPU", problem, "check that nvidia-smi lists it, and CUDA_VISIBLE_DEVICES")
    for device in (f"cuda:{index}" for index in range(count)):
        try:
            try_out(device)
            yield Finding("ok", device, _described(device))
        except Exception as error:
            mend = "check with nvidia-smi that it has memory free, and that LD_LIBRARY_PATH holds no other CUDA"
            yield Finding("problem", device, f"a small convolution failed: {type(error).__name__}: {error}", mend)


def try_out(device: str) -> None:
    """A convolution that a GPU gives to cuDNN, one of our own kernels and a GEMM, in the device's fastest type."""
    images, weight = np.ones((2, 16, 6, 6), np.float32), np.full((8, 16, 3, 3), 1 / 16, np.float32)
    x, w = (fastnn.tensor(values, device=device).to(get_backend(device).fastest_dtype) for values in (images, weight))
    rows = functional.conv2d(x, w).relu().reshape(16, 16)
    result = (rows @ rows).to(fastnn.float32).to("cpu").numpy()
    if not np.array_equal(result, np.full((16, 16), 16 * 9 * 9)):
        raise ArithmeticError(f"the result was {result.min()} to {result.max()}, and should be 1296")
