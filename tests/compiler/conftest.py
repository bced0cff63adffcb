import pytest

from fastnn.compiler.interpret import interpret
from fastnn.compiler.steps import run_loop
from fastnn.core.cpu import CpuBackend


@pytest.fixture
def interpreted(monkeypatch):
    """The CPU runs fused loops in NumPy, so that a fault is a pass's and not a target's."""
    monkeypatch.setattr(CpuBackend, "compiles", True)
    monkeypatch.setitem(run_loop.forms, "cpu", lambda anchor, loop, arguments: interpret(loop, arguments))
