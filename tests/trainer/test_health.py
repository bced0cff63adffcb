"""Failures say what to do."""

import math
import sys

import numpy as np
import pytest

from fastnn.config import load
from fastnn.errors import OutOfMemoryError, RunError, UserError
from fastnn.step.train import Record
from fastnn.trainer import memory
from fastnn.trainer.health import check_skipped
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.supplies import Supplies
from tests.trainer.support import (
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
    tensors,
    train,
)

# Its count falls by 1 in each training step, and is below 0 in the fifth.
COUNTS_DOWN = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("count", fastnn.tensor([4.5]))

    def forward(self, x):
        if self.training:
            self.count.copy_(self.count - 1)
        return super().forward(x) * self.count.sqrt()
"""


@pytest.fixture
def diverging(tmp_path):
    return table_config(tmp_path, checkpoint_every=2, log_every=3) | {"model": own_model(tmp_path, COUNTS_DOWN)}


def test_a_nan_loss_names_the_step_and_keeps_the_last_good_checkpoint(diverging, run, device):
    with pytest.raises(RunError, match=r"diverged at step 5: the loss is nan.*--detect-anomaly"):
        train(run, {"device": device, "precision": "fp32"}, diverging)
    assert saved_steps(run) == [2, 4] and all(np.isfinite(each).all() for each in tensors(run).values())
    assert (summary(run)["status"], summary(run)["step"]) == ("failed", 4) and "step 5" in summary(run)["error"]
    assert [row["step"] for row in rows(run)] == [3]
    with pytest.raises(RunError, match=r"step 5.*first op to make NaN was `sqrt`"):
        resume(run, detect_anomaly=True, trust_code=True)


def test_divergence_exits_1_without_a_traceback(tmp_path, run, start):
    status, out, errors = finish(start(command("--config", saved_as_yaml(tmp_path), "optimizer.lr=1e30", "--out", run)))
    assert (status, out) == (1, "") and "diverged at step 2" in errors
    assert "Traceback" not in errors and "RuntimeWarning" not in errors


def test_a_nan_that_only_backward_makes_is_found_there(tmp_path, run):
    source = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return (super().forward(x) * 0).sqrt()
"""
    config = table_config(tmp_path) | {"model": own_model(tmp_path, source)}
    with pytest.raises(
        RunError, match=r"step 1: the gradient's norm is nan.*`mul backward`.*infinity was `sqrt backward`"
    ):
        train(run, None, config, detect_anomaly=True)


def test_looking_for_anomalies_changes_nothing(unbroken, run):
    assert same_training(unbroken, train(run, detect_anomaly=True).folder)


def test_an_update_that_overflows_is_not_saved(tmp_path, run):
    config = table_config(tmp_path, np.random.default_rng(0).normal(size=(10, 3)) * 1e6, checkpoint_every=1)
    with pytest.raises(RunError, match=r"step 1: 0\.weight is no longer finite"):
        train(run, {"optimizer.lr": 1e38, "data.standardize": False}, config, stop_after=1)
    assert saved_steps(run) == [] and summary(run)["status"] == "failed"


def test_a_gradient_that_overflows_in_fp16_is_normal_while_the_scale_can_fall():
    overflowed = Record(7, 1.0, math.inf, 1.0, 1024.0, False)
    assert check_skipped(overflowed, True, None) is None
    for record, scaled in [
        (overflowed, False),
        (overflowed._replace(loss=math.inf), True),
        (overflowed._replace(loss_scale=2.0**-15), True),
    ]:
        with pytest.raises(RunError, match="step 7"):
            check_skipped(record, scaled, None)


@pytest.mark.parametrize(("split", "error"), [("train", RunError), ("val", UserError)])
def test_ignoring_every_target_is_never_a_success(tmp_path, run, monkeypatch, split, error):
    config = table_config(tmp_path)
    dataset = Supplies().open_data(load(config, RunConfig).settings)
    dataset.splits[split].targets[:] = -100
    monkeypatch.setattr(Supplies, "open_data", lambda self, config: dataset)
    with pytest.raises(error, match="ignored"):
        train(run, None, config)
    assert summary(run)["status"] == "failed"


def test_a_model_too_large_is_refused_before_it_is_allocated(tmp_path, run, device):
    config = table_config(tmp_path)
    config["model"]["layers"][:0] = [{"linear": {"out_features": 1_000_000}}] * 2
    with pytest.raises(UserError, match=r"model.*1,000,007,000,002 parameters.*11,175\.9 GiB"):
        train(run, {"device": device}, config)
    assert not run.exists()


HUNGRY = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        y = super().forward(x)
        wide = y.unsqueeze(-1).expand(-1, -1, {width}).exp()
        return (wide @ wide.transpose(1, 2)).mean(-1)  # a GEMM's operand cannot be fused away
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])])
def test_out_of_memory_says_what_was_asked_for_and_what_to_do(tmp_path, run, device):
    x = np.random.default_rng(0).normal(size=(512, 3))
    config = table_config(tmp_path, x, batch_size=512) | {"model": own_model(tmp_path, HUNGRY.format(width=2**30))}
    with pytest.raises(OutOfMemoryError, match=r"out of memory.*(4\.00 TiB|4,194,304 MiB).*train\.accumulate=2"):
        train(run, {"device": device, "precision": "fp32"}, config)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux grants memory that it lacks")
def test_memory_that_the_system_would_grant_and_then_kill_for_is_refused(tmp_path, run, monkeypatch):
    import resource

    monkeypatch.setattr(memory, "host_room", lambda: 300 << 20)
    config = table_config(tmp_path, batch_size=8) | {"model": own_model(tmp_path, HUNGRY.format(width=2**24))}
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(OutOfMemoryError, match=r"1\.00 GiB"):
        train(run, None, config)
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
