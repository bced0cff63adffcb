import io
import os
import shutil
import sys
import threading

import pytest

from fastnn.errors import UserError
from fastnn.trainer import loggers
from fastnn.trainer.loggers import Logger
from fastnn.trainer.progress import Progress
from tests.trainer.support import At, resume, rows, text_config, train


class Recorder(Logger):
    def __init__(self):
        self.calls, self.rows, self.texts = [], [], []

    def start(self, folder, config, step):
        self.calls.append((folder, config["train"]["steps"], step))

    def log_metrics(self, step, split, metrics):
        self.rows.append({"step": step, "split": split, **metrics})

    def log_text(self, step, text):
        self.texts.append({"step": step, "text": text})

    def finish(self, result):
        self.calls.append(result.status)


def test_a_logger_gets_what_the_files_get(tmp_path, run):
    recorder = Recorder()
    train(run, None, text_config(tmp_path), stop_after=3, loggers=[recorder])
    resume(run, loggers=[recorder])
    assert recorder.calls == [(run, 6, 0), "interrupted", (run, 6, 3), "finished"]
    assert (recorder.rows, recorder.texts) == (rows(run), rows(run, name="samples.jsonl"))


def test_tensorboard_reads_each_step_once_after_a_kill(tmp_path, run):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(run, None, text_config(tmp_path, tensorboard=True), stop_after=3)
    shutil.rmtree(run / "checkpoints" / "step-00000003")
    resume(run)
    events = accumulator.EventAccumulator(str(run / "tensorboard")).Reload()
    for split, name in [("train", "loss"), ("train", "lr"), ("val", "accuracy")]:
        read = [(event.step, event.value) for event in events.Scalars(f"{split}/{name}")]
        assert read == [(row["step"], pytest.approx(row[name])) for row in rows(run, split)]
    last = events.Tensors("sample")[-1].tensor_proto.string_val[0].decode()
    assert last.split() == rows(run, name="samples.jsonl")[-1]["text"].split()


@pytest.mark.parametrize("method", ["start", "log_metrics", "log_text", "finish"])
def test_a_logger_that_fails_is_dropped_and_the_others_go_on(tmp_path, run, caplog, method):
    failing, recorder = Recorder(), Recorder()
    setattr(failing, method, lambda *_: 1 / 0)
    assert train(run, None, text_config(tmp_path), loggers=[failing, recorder]).status == "finished"
    assert recorder.rows == rows(run) and caplog.text.count("Recorder failed (ZeroDivisionError") == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_tensorboard_is_one_warning(run, caplog):
    pytest.importorskip("tensorboard")

    def fill_the_disk():
        (events,) = (run / "tensorboard").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")

    assert train(run, {"train.tensorboard": True}, loggers=[At(2, fill_the_disk)]).status == "finished"
    assert sum("No space left" in message for message in caplog.messages) == 1


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return pytest.importorskip("mlflow")


def test_a_resumed_run_is_one_run_in_mlflow(tmp_path, run, mlflow):
    train(run, {"train.loggers": "mlflow"}, text_config(tmp_path), stop_after=3)
    client, run_id = mlflow.MlflowClient(), (run / "mlflow-run-id").read_text()
    assert client.get_run(run_id).info.status == "KILLED"
    resume(run, {"optimizer.lr": 0.5})
    (logged,) = client.search_runs([client.get_experiment_by_name("fastnn").experiment_id])
    assert (logged.info.status, logged.data.params["model.width"]) == ("FINISHED", "16")
    assert logged.data.tags["optimizer.lr"] == "0.5"
    for split in ("train", "val"):
        history = [(each.step, each.value) for each in client.get_metric_history(run_id, f"{split}/loss")]
        assert history == [(row["step"], row["loss"]) for row in rows(run, split)]
    assert len(client.list_artifacts(run_id, "samples")) == 3


def test_mlflow_failing_or_never_answering_does_not_hold_a_run(tmp_path, mlflow, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    assert train(tmp_path / "failing", {"train.loggers": ["mlflow"]}).status == "finished"
    assert "MLflowLogger failed" in caplog.text and "nonsense" in caplog.text
    answer = threading.Event()
    monkeypatch.setattr(mlflow, "MlflowClient", answer.wait)
    monkeypatch.setitem(loggers._PATIENCE_SECONDS, "finished", 0.05)
    assert train(tmp_path / "silent", {"train.loggers": ["mlflow"]}).status == "finished"
    answer.set()
    assert "has not answered" in caplog.text


def test_wandb_offline_gets_every_row(tmp_path, run, monkeypatch, caplog):
    quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
    for name, value in (quiet | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    try:
        train(run, {"train.loggers": ["wandb"]}, text_config(tmp_path), stop_after=3)
        resume(run)
    finally:
        wandb.teardown()
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(run / 'wandb-run-id').read_text()}.wandb"}
    logged = b"".join(file.read_bytes() for file in files)
    assert all(str(row["loss"]).encode() in logged for row in rows(run)) and b"val/loss" in logged
    assert "failed" not in caplog.text


def test_a_client_that_is_not_installed_is_refused_before_training(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"train\.loggers.*pip install wandb"):
        train(run, {"train.loggers": ["wandb"]})
    assert not run.exists()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_bar_with_the_loss_the_rate_and_the_time_left(monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    progress = Progress(0, 200)
    progress.advance(50, 1.5, 3e-4, 0.5)
    progress.say("an evaluation")
    progress.close()
    assert "50/200, loss 1.5000, lr 3.00e-04, 500.00 ms/step, 1 min 15 s left" in terminal.getvalue()
    assert "an evaluation\n" in terminal.getvalue()


class BrokenPipe(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


def test_a_closed_pipe_does_not_end_a_run(run, monkeypatch):
    monkeypatch.setattr("sys.stderr", BrokenPipe())
    assert train(run).status == "finished"
