"""What users stored with a release opens whole: it evaluates, predicts and resumes as it did then."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.compat import stored_runs


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "runs-0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_holds(today, then, place):
    """Keys may be added. Numbers may differ by rounding, since another CPU sums in another order."""
    if isinstance(then, dict):
        assert then.keys() <= today.keys(), place
        for key, value in then.items():
            assert_holds(today[key], value, f"{place}.{key}")
    elif isinstance(then, list):
        assert len(today) == len(then), place
        for index, value in enumerate(then):
            assert_holds(today[index], value, f"{place}.{index}")
    else:
        assert today == (pytest.approx(then, rel=1e-4, abs=1e-6) if isinstance(then, float) else then), place


@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_released_run(name, released, monkeypatch):
    monkeypatch.chdir(released)
    monkeypatch.setenv("FASTNN_CACHE", str(released / "cache"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert expected["metrics"][-1]["step"] == stored_runs.STEPS
    assert_holds(stored_runs.observe(name), expected, name)
