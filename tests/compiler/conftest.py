import pytest

from fastnn.core.backend import Backend
from fastnn.core.cpu import CpuBackend


@pytest.fixture
def interpreted(monkeypatch):
    """The CPU runs fused loops in NumPy, so that a fault is a pass's and not a target's."""
    monkeypatch.setattr(CpuBackend, "least_to_compile", 0)
    monkeypatch.setattr(CpuBackend, "packs_bits", True)
    monkeypatch.setattr(CpuBackend, "compiled_forms", Backend.compiled_forms)
