import pytest

from fastnn.core.cpu import CpuBackend


@pytest.fixture(autouse=True)
def compile_everything(monkeypatch):
    monkeypatch.setattr(CpuBackend, "least_to_compile", 0)
