"""Real signals, real kills and real write failures."""

import os
import resource
import signal
import time

import pytest

from fastnn.errors import RunError, UserError
from fastnn.trainer.checkpoint import list_checkpoints, read_checkpoint
from fastnn.trainer.signals import Interrupted
from fastnn.trainer.soak import run_differences, soak
from tests.trainer.support import (
    ENDLESS,
    At,
    command,
    finish,
    own_model,
    resume,
    rows,
    same_training,
    saved_as_yaml,
    saved_steps,
    summary,
    table_config,
    train,
    wait_for,
)

# It reads a value, so it runs eagerly, and can act in the middle of a step or of an evaluation.
ACTS = """
class Net(nn.Linear):
    calls = 0

    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        x.sum().item()
        if self.training == {training} and os.path.exists({flag!r}):
            self.calls += 1
            if self.calls == {call}:
                {action}
        return super().forward(x)
"""


def acting_config(folder, training, call, action, **train):
    """The model acts while `folder` has a file named flag."""
    source = ACTS.format(training=training, call=call, action=action, flag=str(folder / "flag"))
    return table_config(folder, **train) | {"model": own_model(folder, source)}


def test_ctrl_c_saves_and_the_folder_is_locked_until_then(tmp_path, run, start):
    process = start(command("--config", saved_as_yaml(tmp_path), ENDLESS, "--out", run))
    wait_for(lambda: rows(run), process)
    assert summary(run)["status"] == "running"
    with pytest.raises(UserError, match="in use by another process"):
        resume(run)
    process.send_signal(signal.SIGINT)
    status, out, errors = finish(process)
    assert status == 130 and "Traceback" not in errors and f"fastnn train --resume {run}" in out
    step = rows(run)[-1]["step"]
    assert (summary(run)["status"], summary(run)["step"], saved_steps(run)[-1]) == ("interrupted", step, step)
    resume(run, stop_after=step + 3)
    assert same_training(run, train(tmp_path / "unbroken", ENDLESS, stop_after=step + 3).folder)


@pytest.mark.parametrize(("training", "call"), [(True, 2), (False, 2), (False, 5), (False, 13)])
def test_sigterm_in_a_step_or_an_evaluation_resumes_exactly(tmp_path, run, training, call):
    """Each evaluation is 5 calls. The 13th is in the one that ends the run."""
    config = acting_config(tmp_path, training, call, "signal.raise_signal(signal.SIGTERM)", eval_every=4)
    config["train"]["keep_checkpoints"] = 1
    unbroken = train(tmp_path / "unbroken", None, config).folder
    (tmp_path / "flag").touch()
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted) as stop:
        train(run, None, config)
    assert (stop.value.code, stop.value.result.status) == (143, "interrupted")
    assert signal.getsignal(signal.SIGTERM) == handler
    if not training:
        assert (stop.value.result.step, len(rows(run, "val"))) == {2: (4, 0), 5: (4, 1), 13: (12, 2)}[call]
    (tmp_path / "flag").unlink()
    resume(run, trust_code=True)
    assert run_differences(unbroken, run) == []


def test_a_second_ctrl_c_does_not_wait_for_the_step(tmp_path, run, start):
    stuck = tmp_path / "stuck"
    action = f"open({str(stuck)!r}, 'w').close(); __import__('time').sleep(1000)"
    config = acting_config(tmp_path, True, 4, action, checkpoint_every=2)
    (tmp_path / "flag").touch()
    process = start(command("--config", saved_as_yaml(tmp_path, config), "--out", run))
    wait_for(lambda: stuck.exists() and saved_steps(run), process)
    process.send_signal(signal.SIGINT)
    while "Ctrl-C again" not in (line := process.stderr.readline()):
        assert line
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert finish(process)[0] == 130 and summary(run)["status"] == "interrupted"
    (tmp_path / "flag").unlink()
    assert saved_steps(run) == [2] and resume(run, trust_code=True).step == 12


def test_a_failed_save_exits_1_and_prunes_nothing(tmp_path, run, start):
    keep_one = {"train.keep_checkpoints": 1}
    train(run, keep_one, stop_after=2)

    def limit_file_size():  # the weights fit, and the optimizer's state does not
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    status, _, errors = finish(start(command("--resume", run), preexec_fn=limit_file_size))
    assert status == 1 and "cannot write" in errors and "step-00000004" in errors and "Traceback" not in errors
    assert os.listdir(run / "checkpoints") == ["step-00000002"]
    assert (summary(run)["status"], summary(run)["last_checkpoint"]) == ("failed", "checkpoints/step-00000002")
    resume(run)
    assert run_differences(train(tmp_path / "unbroken", keep_one).folder, run) == []


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_the_log_fails_the_run(unbroken, run):
    def fill_the_disk():
        (run / "metrics.jsonl").rename(run / "so-far")
        (run / "metrics.jsonl").symlink_to("/dev/full")

    with pytest.raises(RunError, match=r"metrics\.jsonl: No space left"):
        train(run, loggers=[At(4, fill_the_disk, "val")])
    assert [read_checkpoint(folder, to_train=True).step for folder in list_checkpoints(run)] == [4, 2]
    (run / "so-far").replace(run / "metrics.jsonl")
    resume(run)
    assert run_differences(unbroken, run) == []


@pytest.mark.parametrize(
    ("device", "kills"), [("cpu", 2), pytest.param("cuda", 1, marks=[pytest.mark.gpu, pytest.mark.gpu_in_child])]
)
def test_seeded_kills(tmp_path, device, kills):
    assert soak(tmp_path, kills, seed=1, device=device).total() == kills
