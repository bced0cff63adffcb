import io
import shutil

import pytest

from fastnn.trainer.loggers import Logger
from fastnn.trainer.progress import Progress
from tests.trainer.support import resume, rows, text_config, train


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
