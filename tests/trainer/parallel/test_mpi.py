"""Real ranks under a real mpiexec, on this machine."""

import copy
import importlib.util
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from fastnn.errors import UserError
from fastnn.trainer.checkpoint import list_checkpoints, read_checkpoint
from fastnn.trainer.parallel.launch import launched
from tests.tasks.support import config_of
from tests.tasks.test_own import own_data
from tests.trainer.support import (
    CNN,
    ENDLESS,
    assert_rows_close,
    command,
    finish,
    losses,
    own_model,
    resume,
    rows,
    same_training,
    saved_as_yaml,
    saved_steps,
    summary,
    table_config,
    tensors,
    train,
    wait_for,
)

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and an MPI: pip install mpi4py mpich"
)

# BatchNorm's statistics are per rank, so without it ranks must match one process. Mixup reaches across ranks.
PLAIN = copy.deepcopy(CNN)
PLAIN["model"]["layers"].remove("batch_norm2d")
PLAIN["data"]["augment"] |= {"flip": True, "mixup": 0.4}
PLAIN["train"]["eval_batch_size"] = 50


@pytest.fixture
def launch(start):
    started = []

    def launch(ranks, *arguments):
        started.append(start([MPIEXEC, "-n", str(ranks), *command(*arguments)]))
        return started[-1]

    yield launch
    for process in started:
        for rank in ranks_of(process).values() if process.poll() is None else ():
            rank.kill()


def ranks_of(launcher):
    children = psutil.Process(launcher.pid).children(recursive=True)
    ranks = {
        child: child.environ().get("PMI_RANK") or child.environ().get("OMPI_COMM_WORLD_RANK") for child in children
    }
    return {int(rank): child for child, rank in ranks.items() if rank}


def succeed(process):
    status, out, errors = finish(process)
    assert status == 0, errors
    return out, errors


def test_four_ranks_then_one_follow_one_processs_curve(tmp_path, run, launch):
    alone = train(tmp_path / "alone", None, PLAIN).folder
    config = saved_as_yaml(tmp_path, PLAIN)
    out, errors = succeed(launch(4, "--config", config, "train.accumulate=2", "--out", run, "--stop-after", 5))
    assert out.count("Stopped at step 5") == errors.count("4 ranks") == errors.count("val loss") == 1
    assert json.loads((run / "env.json").read_text())["world_size"] == 4
    resume(run)
    assert_rows_close(rows(run), rows(alone), rel=1e-5)
    assert [row["accuracy"] for row in rows(run, "val")] == [row["accuracy"] for row in rows(alone, "val")]


def test_sigterm_to_one_rank_saves_all_and_the_resume_is_exact(tmp_path, run, launch):
    arguments = ["--config", saved_as_yaml(tmp_path), ENDLESS | {"train.eval_every": 7}]
    process = launch(2, *arguments, "--out", run)
    wait_for(lambda: rows(run, "val"), process)
    ranks_of(process)[1].send_signal(signal.SIGTERM)
    assert finish(process)[0] == 143
    step = summary(run)["step"]
    assert summary(run)["status"] == "interrupted" and saved_steps(run)[-1] == rows(run)[-1]["step"] == step
    succeed(launch(2, "--resume", run, "--stop-after", step + 8))
    succeed(launch(2, *arguments, "--out", tmp_path / "unbroken", "--stop-after", step + 8))
    assert same_training(run, tmp_path / "unbroken") and rows(run) == rows(tmp_path / "unbroken")


def test_a_killed_rank_ends_the_job_and_leaves_the_checkpoints_whole(tmp_path, run, launch):
    train(run, ENDLESS, stop_after=1)  # so that this also resumes with more ranks
    process = launch(2, "--resume", run)
    wait_for(lambda: saved_steps(run)[-1] > 1, process)
    ranks = ranks_of(process)
    ranks[1].kill()
    assert finish(process)[0] != 0
    assert not psutil.wait_procs([ranks[0]], timeout=60)[1] or ranks[0].status() == psutil.STATUS_ZOMBIE
    step = max(read_checkpoint(folder, to_train=True).step for folder in list_checkpoints(run))
    assert resume(run, stop_after=step + 1).step == step + 1


# Which layer a sample meets depends on its values, so ranks use different parameters in a step.
BRANCHES = """
class Net(nn.Module):
    def __init__(self):
        self.up, self.down, self.calls = nn.Linear(3, 2), nn.Linear(3, 2), 0

    def forward(self, x):
        rows = [(self.up if x[row, 0].item() > 0 else self.down)(x[row : row + 1]) for row in range(len(x))]
        self.calls += self.training
        if self.calls == 11 and "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
            raise OSError("this rank's disk has gone")
        return fastnn.cat(rows)
"""


def test_a_model_that_branches_and_a_rank_that_fails(tmp_path, run, launch):
    x = np.random.default_rng(0).normal(size=(10, 3))
    config = table_config(tmp_path, x, None, x[:1], np.array([0]), eval_every=5)  # rank 0 has none to validate
    config["model"] = own_model(tmp_path, BRANCHES)
    status, _, errors = finish(launch(2, "--config", saved_as_yaml(tmp_path, config), "--out", run))
    assert status == 1 and errors.count("error: rank 1: this rank's disk has gone") == 1
    assert summary(run)["status"] == "failed" and "rank 1" in summary(run)["error"] and saved_steps(run) == [5, 10]
    alone = train(tmp_path / "alone", None, config, stop_after=10).folder
    assert_rows_close(rows(run), rows(alone), rel=1e-5)
    for name, values in tensors(run).items():
        np.testing.assert_allclose(values, tensors(alone)[name], atol=1e-6)


def test_a_batch_that_cannot_be_divided_is_one_clear_error(tmp_path, run, launch):
    status, _, errors = finish(launch(2, "--config", saved_as_yaml(tmp_path), "train.batch_size=15", "--out", run))
    assert status == 2 and errors.count("cannot be divided among 2 ranks: use 14 or 16") == 1
    assert "Traceback" not in errors and not run.exists()


def test_a_launcher_from_another_mpi_is_named(tmp_path, run, start):
    """The library does not hear from such a launcher, and starts as rank 0 of 1."""
    launcher = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    status, _, errors = finish(
        start(command("--config", saved_as_yaml(tmp_path), "--out", run), env=os.environ | launcher)
    )
    assert status == 2 and "different MPIs" in errors and not run.exists()


def test_without_a_launcher_mpi_is_never_imported(run, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")  # as in a batch script that does not call srun
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert launched() is None and train(run).status == "finished" and "mpi4py.MPI" not in sys.modules


def test_torchrun_is_refused(run, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="mpiexec"):
        train(run)


@pytest.mark.gpu
@pytest.mark.gpu_in_child
def test_two_ranks_share_one_gpu(tmp_path, run, launch):
    config = PLAIN | {"device": "cuda:0", "precision": "fp32"}
    alone = train(tmp_path / "alone", None, config).folder
    _, errors = succeed(launch(2, "--config", saved_as_yaml(tmp_path, config), "--out", run))
    assert "2 ranks share 1 GPU" in errors
    np.testing.assert_allclose(losses(run), losses(alone), rtol=1e-4)
    assert summary(run)["val_loss"] == pytest.approx(summary(alone)["val_loss"], rel=1e-4)


def test_ranks_log_an_own_tasks_terms_and_metrics_on_own_data_as_one_process_does(tmp_path, launch):
    (tmp_path / "task.py").write_text(
        "import fastnn, fastnn.nn.functional as F\n"
        "class Twice(fastnn.Task):\n"
        "    def loss(self, model, batch):\n"
        "        errors = F.cross_entropy(model(batch['input']), batch['target'], reduction='none')\n"
        "        return {'loss': errors, 'twice': 2 * errors}\n"
    )
    task = {"file": str(tmp_path / "task.py"), "class": "Twice"}
    config = config_of(own_data(tmp_path, noise=1.0, workers=1, balance="sampling"), task=task)
    train(tmp_path / "one", None, config)
    succeed(launch(2, "--config", saved_as_yaml(tmp_path, config), "--out", tmp_path / "two"))
    assert {"twice", "auc", "macro_f1"} <= rows(tmp_path / "two", "val")[0].keys()
    assert_rows_close(rows(tmp_path / "two"), rows(tmp_path / "one"), rel=1e-4)
