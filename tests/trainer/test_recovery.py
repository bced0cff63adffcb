"""Resuming after something else has changed: the data, the folder's files, the file system."""

import errno
import os
import shutil

import numpy as np
import pytest

import fastnn
from fastnn import infer
from fastnn.errors import RunError, UserError
from fastnn.trainer.folder import RunFolder
from tests.trainer.support import every_file, resume, rows, same_training, table_config, tensors, text_config, train


def with_samples(folder, count):
    """In batches of 2."""
    return table_config(folder, np.random.default_rng(count).normal(size=(count, 3)), steps=None, epochs=3)


@pytest.mark.parametrize(("samples", "end"), [(4, 19), (10, 25), (40, 55)])
def test_further_epochs_are_of_the_new_data(tmp_path, run, samples, end):
    assert train(run, None, with_samples(tmp_path, 10)).step == 15
    with_samples(tmp_path, samples)
    resume(run, {"train.epochs": 5}, allow_data_change=True, stop_after=17)
    assert resume(run).step == end
    assert [row["step"] for row in rows(run, "val")][3:] == [
        step for step in range(16, end + 1) if step % (samples // 2) == 0 or step == end
    ]
    assert resume(run, {"train.epochs": 6}).step == end + samples // 2


def test_epochs_that_are_done_count(tmp_path, run):
    train(run, None, table_config(tmp_path))
    with pytest.raises(UserError, match=r"has done 2\.4 epochs"):
        resume(run, {"train.epochs": 2})
    assert resume(run, {"train.epochs": 3}).step == 15


def test_paths_that_are_not_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    config = table_config(folder, report=True)
    train(folder / "run", None, config, stop_after=3)
    assert resume(folder / "run").status == "finished"
    assert resume(folder / "run/checkpoints/step-00000003", {"train.report": False}, out=folder / "branch").step == 12
    assert (folder / "run/report.html").exists()


@pytest.fixture
def stopped(tmp_path, run):
    """What the run would have become."""
    config = table_config(tmp_path) | {"device": "auto" if not fastnn.cuda.is_available() else "cpu"}
    train(run, None, config, stop_after=4)
    return train(tmp_path / "unbroken", None, config).folder


DAMAGE = {
    "lost": lambda path: path.unlink(),
    "empty": lambda path: path.write_text(""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeros": lambda path: path.write_bytes(bytes(4096)),
    "a list": lambda path: path.write_text("[1, 2]\n"),
    "other keys": lambda path: path.write_text('{"resumes": 3, "step": "x"}\n'),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.yaml", "env.json", "metrics.jsonl"])
def test_the_checkpoint_is_enough_and_the_file_is_named(run, stopped, caplog, name, damage):
    DAMAGE[damage](run / name)
    caplog.clear()
    assert resume(run).step == 12
    assert str(run / name) in "".join(record.message for record in caplog.records if record.levelname == "WARNING")
    assert all(np.array_equal(values, tensors(run)[key]) for key, values in tensors(stopped).items())
    assert (run / "config.yaml").read_text() == (stopped / "config.yaml").read_text()
    assert rows(run)[-9:] == rows(stopped)[-9:]


def test_a_damaged_file_is_kept_and_a_branch_leaves_it_alone(tmp_path, run, stopped):
    (run / "config.yaml").write_text("notes: [")
    before = every_file(run)
    assert resume(run, out=tmp_path / "branch").step == 12 and every_file(run) == before
    resume(run)
    assert (run / "damaged-1-config.yaml").read_text() == "notes: [" and same_training(run, stopped)


def test_a_resume_needs_no_published_model(tmp_path, run):
    config = text_config(tmp_path)
    infer.export_hf(infer.load(train(tmp_path / "base", None, config).folder, "cpu"), tmp_path / "published")
    config |= {"model": {"pretrained": str(tmp_path / "published")}, "data": config["data"] | {"tokenizer": None}}
    unbroken = train(tmp_path / "unbroken", None, config).folder
    train(run, None, config, stop_after=3)
    shutil.rmtree(tmp_path / "published")
    resume(run)
    assert same_training(run, unbroken)


def test_a_wrong_edit_of_the_config_is_refused(run, stopped):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("steps: 12", "stpes: 20"))
    with pytest.raises(UserError, match=r"config\.yaml:\d+: train\.stpes"):
        resume(run)


def test_a_sound_folder_gets_no_warning(tmp_path, run, stopped, caplog):
    resume(run, out=tmp_path / "branch", stop_after=4)
    caplog.clear()
    resume(tmp_path / "branch")
    resume(run)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_overrides_of_a_finished_run_are_named(stopped, caplog):
    resume(stopped, {"optimizer.lr": 0.5})
    assert "Not applied, since no step is left: optimizer.lr" in caplog.text


@pytest.mark.parametrize(
    ("function", "advice"), [("shutil.copystat", "the same command"), ("pathlib.Path.write_bytes", "--resume")]
)
def test_the_advice_works_when_a_branch_meets_a_full_disk(tmp_path, run, stopped, monkeypatch, function, advice):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    branch = tmp_path / "branch"
    with monkeypatch.context() as patch, pytest.raises(RunError, match=advice):
        patch.setattr(function, full)
        resume(run, out=branch)
    assert (resume(branch) if advice == "--resume" else resume(run, out=branch)).step == 12


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_branch_that_stops_at_once_still_gets_a_best_checkpoint(tmp_path, run):
    x = np.array([[1.0], [-1.0]] * 5)  # validation has the labels the other way round, so training makes it worse
    train(run, None, table_config(tmp_path, x, np.arange(10) % 2, x, 1 - np.arange(10) % 2, eval_every=1), stop_after=3)
    with pytest.raises(RunError):
        resume(run, {"optimizer.lr": 1e300}, out=tmp_path / "branch")
    assert resume(tmp_path / "branch", {"optimizer.lr": 0.1}).best_checkpoint.name == "step-00000004"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock(tmp_path, run, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    train(run, None, table_config(tmp_path), stop_after=3)
    held = RunFolder(run)
    killed = shutil.copytree(run, tmp_path / "killed")  # with the lock of a process that seems to be alive
    held.close()
    with pytest.raises(UserError, match="in use by another process") as raised:
        resume(killed)
    os.remove(str(raised.value).rpartition("remove ")[2])
    assert resume(killed).step == 12
