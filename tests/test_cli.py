import errno
import logging
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import fastnn
from fastnn.cli import cli, log
from fastnn.commands import schema
from fastnn.errors import RunError, UserError


def run(*arguments):
    return CliRunner().invoke(cli, arguments)


@pytest.fixture
def failing(monkeypatch):
    def failing(error, *arguments):
        def fail():
            raise error

        monkeypatch.setattr(schema.command, "callback", fail)
        return run(*arguments or ["schema"])

    return failing


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("wrong key"), 2, "error: wrong key\n"),
        (RunError("diverged"), 1, "error: diverged\n"),
        (FileNotFoundError(errno.ENOENT, "No such file", "a.csv"), 2, "error: a.csv: No such file\n"),
        (OSError(errno.ENOSPC, "No space left"), 1, "free some space"),
        (MemoryError("Unable to allocate 9 TiB"), 1, "(Unable to allocate 9 TiB): raise train.accumulate"),
        (KeyError("bug"), 1, "--debug shows the traceback"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (SystemExit(143), 143, ""),
    ],
)
def test_each_ending_has_its_status_and_no_traceback(failing, error, status, message):
    result = failing(error)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("arguments", [("--debug", "schema"), ("schema", "--debug")])
def test_debug_shows_the_traceback_and_keeps_the_status(failing, arguments):
    result = failing(UserError("wrong key"), *arguments)
    assert result.exit_code == 2
    assert "Traceback" in result.stderr
    assert log.level == logging.NOTSET


def test_every_command_has_help():
    listing = run("--help").stdout
    for name in cli.list_commands(None):
        assert f"\n  {name} " in listing
        assert run(name, "--help").exit_code == 0


def test_version():
    assert run("--version").stdout == f"fastnn {fastnn.__version__}\n"


def test_a_misspelled_command():
    result = run("trian")
    assert result.exit_code == 2
    assert "Did you mean 'train'?" in result.stderr


def test_a_setting_written_as_an_option():
    result = run("train", "--config", "digits-cnn", "--lr", "0.1")
    assert result.exit_code == 2
    assert "KEY=VALUE, as in optimizer.lr=3e-4" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digits-cnn", "seed=1"], "`--config digits-cnn`"),
        (["."], "`--resume .`"),
        (["--config", "digits-cnn", "--out", ""], "--out is empty"),
        (["--config", "configs/digits-cnn.yaml"], "did you mean digits-cnn?"),
        (["--config", "digits-cnn", "train.early_stopping=3"], "its keys are patience, min_delta"),
    ],
)
def test_a_slip_in_the_train_command_gets_its_mend(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("train", *arguments)
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize("name", ["sweep", "bench", "prepare"])
def test_a_command_that_cannot_share_its_work_refuses_several_ranks(name, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "1")
    assert run(name, "--help").exit_code == 0
    monkeypatch.setenv("PMI_SIZE", "2")
    result = run(name)
    assert result.exit_code == 2
    assert f"run `{name}` with no launcher" in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX pipes")
def test_a_closed_pipe_ends_quietly():
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run([sys.executable, "-m", "fastnn", "schema"], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (141, b"")
