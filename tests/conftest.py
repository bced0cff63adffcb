import os
from pathlib import Path

import pytest

import fastnn.namespace  # now, since tests are collected from the registry of ops
from fastnn.cuda.generations import GENERATIONS


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--emulate", action="store_true", help="run the GPU tests on an emulator (needs g++)")
    parser.addoption("--unpooled", action="store_true", help="give each GPU array an allocation of its exact size")
    parser.addoption("--generation", choices=list(GENERATIONS), help="choose GPU kernels as for this generation")


def pytest_configure(config):
    if generation := config.getoption("--generation"):
        GENERATIONS["auto"] = GENERATIONS[generation]
    if config.getoption("--emulate"):
        from tests import emulator

        emulator.install()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))
        elif config.getoption("--emulate") and any(map(item.get_closest_marker, ("real_gpu", "gpu_in_child"))):
            item.add_marker(pytest.mark.skip(reason="the emulator will not do"))
        elif item.get_closest_marker("gpu") and not fastnn.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {fastnn.cuda.probe()[1]}"))


@pytest.fixture(autouse=True)
def _seeded():
    fastnn.manual_seed(0)


@pytest.fixture(autouse=True)
def _unpooled(request):
    """In a pool, what lies past an array's end is allocated too, and compute-sanitizer sees no fault there."""
    if not request.config.getoption("--unpooled"):
        yield
        return
    import cupy

    from fastnn.cuda.runtime import Runtime

    pooled, kept = Runtime.allocate, []  # kept, since freeing memory would end the capture of a graph

    def allocate(runtime, size):
        if runtime.main.is_capturing() or size > runtime.free_and_total()[0]:
            return pooled(runtime, size)
        kept.append(cupy.cuda.Memory(size))
        return kept[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "allocate", allocate)
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _real_data(variable, fallback, name):
    path = Path(os.environ.get(variable, fallback))
    if not path.exists():
        pytest.skip(f"needs {name}: set {variable} to its path")
    return path


@pytest.fixture(scope="session")
def shakespeare():
    return _real_data("FASTNN_TEST_SHAKESPEARE", "data/tinyshakespeare.txt", "Tiny Shakespeare")


@pytest.fixture(scope="session")
def fashion_mnist():
    return _real_data("FASTNN_TEST_FASHION_MNIST", "/usr/share/datasets/fashion-mnist", "Fashion-MNIST")
