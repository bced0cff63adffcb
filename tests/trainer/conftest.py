import pytest

from tests.trainer import support


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The tiny CNN's run, never stopped. Tests only read it."""
    return support.train(tmp_path_factory.mktemp("unbroken")).folder


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start():
    """Starts a process that does not outlive the test."""
    started = []

    def start(line, **options):
        started.append(support.start(line, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
