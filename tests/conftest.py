import os
from pathlib import Path

import pytest

import fastnn


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--emulate", action="store_true", help="run the GPU tests on an emulator (needs g++)")


def pytest_configure(config):
    if config.getoption("--emulate"):
        from tests import emulator

        emulator.install()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))
        elif item.get_closest_marker("real_gpu") and config.getoption("--emulate"):
            item.add_marker(pytest.mark.skip(reason="the emulator will not do"))
        elif item.get_closest_marker("gpu") and not fastnn.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {fastnn.cuda.probe()[1]}"))


@pytest.fixture(autouse=True)
def _seeded():
    fastnn.manual_seed(0)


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
