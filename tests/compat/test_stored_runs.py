"""What users stored with a release opens whole: it evaluates, predicts and resumes as it did then."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

import fastnn
from fastnn.experiments.compare import compare
from fastnn.experiments.runs import find_runs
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


def test_a_released_regression_compares_with_a_new_one(released, tmp_path):
    old = shutil.copytree(released / "runs/table_values", tmp_path / "old")
    fastnn.train(old / "config.yaml", {"data.path": released / "table.csv"}, tmp_path / "new", stop_after=3)
    groups = compare(find_runs([old, tmp_path / "new"]))
    assert list(groups[0].settings) == ["data.path"]
    for metric, value in ("val_mae", 3282.47), ("best_val_rmse", 3650.17):
        assert [group.mean(metric) for group in groups] == pytest.approx([value] * 2, rel=1e-4)


@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_released_run(name, released, monkeypatch):
    monkeypatch.chdir(released)
    monkeypatch.setenv("FASTNN_CACHE", str(released / "cache"))
    expected = json.loads(Path("expected.json").read_text())[name]
    assert expected["metrics"][-1]["step"] == stored_runs.STEPS
    assert_holds(stored_runs.observe(name), expected, name)
