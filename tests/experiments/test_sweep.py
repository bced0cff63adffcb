import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from filelock import FileLock

import fastnn
from fastnn.cli import cli
from fastnn.errors import UserError
from fastnn.experiments import grid
from fastnn.experiments.grid import plan, split_values

CONFIG = """\
device: cpu
model: {layers: [flatten, linear]}
data: digits
train: {steps: 12, report: false}
"""
FOLDER = Path("runs/tiny-sweep")


@pytest.fixture(autouse=True)
def _config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(CONFIG)


def sweep(*arguments):
    return CliRunner().invoke(cli, ["sweep", "--config", "tiny.yaml", *arguments])


def summary(name):
    return json.loads((FOLDER / name / "summary.json").read_text())


def weights(folder):
    return max(folder.glob("checkpoints/step-*/model.safetensors")).read_bytes()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.005)


def test_values_are_split_outside_brackets_and_quotes():
    assert split_values("1, [2,3],{a: 1, b: [4]},'x,y',it's,z") == [
        "1",
        "[2,3]",
        "{a: 1, b: [4]}",
        "'x,y'",
        "it's",
        "z",
    ]


def test_the_grid_is_every_combination():
    points = plan("tiny.yaml", ["optimizer.lr=1e-3,0.1", "seed=1,2"], ["train.steps=5"])
    assert [(point.config.optimizer.lr, point.config.seed) for point in points] == [
        (1e-3, 1),
        (1e-3, 2),
        (0.1, 1),
        (0.1, 2),
    ]
    assert (points[0].folder_name, points[0].config.train.steps) == ("lr=1e-3,seed=1", 5)


def test_a_value_cannot_lead_out_of_the_sweeps_folder():
    (point,) = plan("tiny.yaml", ["train.sample.prompt=../../a b"], [])
    assert point.folder_name == "prompt=.._.._a_b"


@pytest.mark.parametrize(
    ("grids", "overrides", "message"),
    [
        (["seed"], [], "write KEY=A,B,C"),
        (["seed=1,"], [], "write KEY=A,B,C"),
        (["seed=1", "seed=2"], [], "given twice"),
        (["seed=1,2"], ["optimizer.lr=0.1,0.2"], "put --grid before it"),
        (["optimizer.lr=1e-3,0.001"], [], "the same run"),
        (
            ["seed=0,1", "optimizer.lr=0.1,x"],
            [],
            "^override 'optimizer.lr=x': optimizer.lr: must be a number, but is 'x'$",
        ),
        ([f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcd"], [], "10,000 runs"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_run(grids, overrides, message):
    with pytest.raises(UserError, match=message):
        plan("tiny.yaml", grids, overrides)


def test_a_failed_run_spares_the_rest_and_other_settings_are_refused():
    result = sweep("--grid", "optimizer.lr=1e38,0.01")
    assert result.exit_code == 1
    assert "1 of 2 runs failed: lr=1e38" in result.stderr
    assert (summary("lr=1e38")["status"], summary("lr=0.01")["status"]) == ("failed", "finished")
    assert "failed at step" in result.stdout

    before = (FOLDER / "lr=0.01/summary.json").stat().st_mtime_ns
    assert sweep("--grid", "optimizer.lr=1e-2").exit_code == 0  # the same point, spelled otherwise
    changed = sweep("--grid", "optimizer.lr=0.01", "train.steps=13")
    assert changed.exit_code == 2
    assert "train.steps was 12 and is 13" in changed.stderr
    assert (FOLDER / "lr=0.01/summary.json").stat().st_mtime_ns == before


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_a_sweep_that_is_killed_or_stopped_goes_on_to_the_same_weights():
    arguments = ["--grid", "seed=0,1", "train.steps=600"]
    command = [sys.executable, "-m", "fastnn", "sweep", "--config", "tiny.yaml", *arguments]

    def has_begun(name):
        return lambda: any((FOLDER / name).glob("metrics.jsonl"))

    with subprocess.Popen(command) as process:
        wait_for(has_begun("seed=0"), process)
        process.kill()
    with subprocess.Popen(command, start_new_session=True) as process:
        wait_for(has_begun("seed=1"), process)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.returncode == 130
    assert (summary("seed=0")["status"], summary("seed=1")["status"]) == ("finished", "interrupted")

    result = sweep(*arguments)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1].split()[:3:2] == ["2", "±"]
    assert (FOLDER / "report.html").exists()
    for seed in 0, 1:
        unbroken = fastnn.train("tiny.yaml", {"seed": seed, "train.steps": 600}, out=Path(f"unbroken{seed}"))
        assert weights(FOLDER / f"seed={seed}") == weights(unbroken.folder)


def test_a_run_of_the_users_own_code_is_resumed():
    Path("own.py").write_text("")
    fastnn.train("tiny.yaml", ["model.file=own.py"], out=FOLDER / "seed=0", stop_after=5)
    assert sweep("--grid", "seed=0", "model.file=own.py").exit_code == 0
    assert summary("seed=0")["step"] == 12


def test_two_sweeps_cannot_share_a_folder():
    FOLDER.mkdir(parents=True)
    with FileLock(FOLDER / ".sweep.lock"):
        result = sweep("--grid", "seed=0")
    assert result.exit_code == 2
    assert "is in use by another process" in result.stderr


def test_a_grid_over_a_block_keeps_the_overrides_inside_it():
    points = grid.plan("digits-cnn", ["optimizer=sgd,adam"], ["optimizer.lr=0.5"])
    assert [(each.config.optimizer.type, each.config.optimizer.lr) for each in points] == [("sgd", 0.5), ("adam", 0.5)]
