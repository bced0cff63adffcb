"""Plans are built in threads, and never while work is being launched."""

import time
from dataclasses import dataclass

import pytest

from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.plan import Launchable, Plan
from fastnn.errors import RunError
from tests.emulator import EmulatedRuntime


@dataclass(frozen=True)
class Named(Launchable):
    name: str


class LoggingRuntime(EmulatedRuntime):
    def __init__(self):
        super().__init__()
        self.log = []

    def build(self, launchable):
        if launchable.name == "broken":
            raise RunError("it does not compile")
        if launchable.name == "slow":
            time.sleep(0.1)
        self.log.append(f"built {launchable.name}")
        return Plan(
            lambda arguments, workspace, stream: stream.submit(lambda: self.log.append(f"ran {launchable.name}"))
        )


def work_on(backend, name):
    return lambda: backend.execute(Named(name), None, [])


@pytest.mark.parametrize("earlier_runs", [0, 1, 2], ids=["eager", "captured", "replayed"])
def test_a_launch_waits_for_builds_that_it_does_not_need(earlier_runs):
    backend = CudaBackend(LoggingRuntime())
    step = backend.replayable(work_on(backend, "quick"))
    for _ in range(earlier_runs):
        step()
    backend.rehearse(work_on(backend, "slow"))
    step()
    assert "built slow" in backend.runtime.log
    assert backend.runtime.log[-1] == "ran quick"


def test_a_failed_build_raises_only_where_it_is_needed():
    backend = CudaBackend(LoggingRuntime())
    backend.rehearse(work_on(backend, "broken"))
    work_on(backend, "quick")()
    assert backend.runtime.log == ["built quick", "ran quick"]
    with pytest.raises(RunError, match="does not compile"):
        work_on(backend, "broken")()
