"""The promise that a stopped run, resumed, is the unbroken one; and what may change on the way."""

import json
import shutil

import numpy as np
import pytest
import yaml

from fastnn.errors import UserError
from fastnn.trainer.soak import run_differences
from tests.trainer.support import (
    command,
    every_file,
    finish,
    losses,
    own_model,
    resume,
    rows,
    same_training,
    saved_steps,
    summary,
    table_config,
    tensors,
    text_config,
    train,
)


def test_three_steps_then_five_in_a_new_process(unbroken, run, start):
    stopped = train(run, stop_after=3)
    assert (stopped.status, stopped.step, stopped.val_loss) == ("interrupted", 3, None)
    assert stopped.last_checkpoint == run / "checkpoints" / "step-00000003"
    status, _, errors = finish(start(command("--resume", run)))
    assert status == 0, errors
    assert run_differences(unbroken, run) == []


def test_a_stop_at_every_step(tmp_path, run, device):
    unbroken = train(tmp_path / "unbroken", {"device": device, "train.keep_checkpoints": 1}).folder
    train(run, {"device": device, "train.keep_checkpoints": 1}, stop_after=1)
    for step in range(2, 9) if device == "cpu" else (4, 8):
        assert resume(run, stop_after=step).step == step
    assert run_differences(unbroken, run) == []


@pytest.mark.parametrize("stop", [3, 5])
def test_the_sample_order_survives_a_stop_in_an_epoch_and_at_its_end(tmp_path, run, stop):
    config = table_config(tmp_path)
    train(run, None, config, stop_after=stop)
    resume(run)
    assert same_training(train(tmp_path / "unbroken", None, config).folder, run)


def test_a_tied_head_stays_one_parameter(tmp_path, run):
    config = text_config(tmp_path)
    train(run, None, config, stop_after=3)
    resume(run)
    unbroken = train(tmp_path / "unbroken", None, config).folder
    assert same_training(unbroken, run) and rows(unbroken, name="samples.jsonl") == rows(run, name="samples.jsonl")
    vocabulary = len(set((tmp_path / "text.txt").read_text()))
    assert [values.shape for values in tensors(run).values()].count((vocabulary, 16)) == 1


@pytest.mark.parametrize("kind", ["sgd", "adam", "radam", "rmsprop", "adagrad", "adadelta", "lion", "muon"])
def test_every_optimizer_resumes_exactly(tmp_path, run, kind):
    config = table_config(tmp_path, steps=7) | {"optimizer": {"type": kind, "lookahead": {"k": 2}}}
    config["model"]["layers"][:0] = [{"linear": {"out_features": 4}}] * 2
    train(run, None, config, stop_after=3)
    resume(run)
    assert same_training(train(tmp_path / "unbroken", None, config).folder, run)


def test_the_best_from_before_the_stop_stays_best(tmp_path, run):
    x = np.array([[1.0], [-1.0]] * 5)  # validation has the labels the other way round, so training makes it worse
    config = table_config(tmp_path, x, np.arange(10) % 2, x, 1 - np.arange(10) % 2, eval_every=1, keep_checkpoints=1)
    first = train(run, None, config, stop_after=2)
    last = resume(run)
    assert last.best_val_loss == first.best_val_loss == rows(run, "val")[0]["loss"] < last.val_loss
    assert saved_steps(run) == [1, 12] and last.best_checkpoint.name == "step-00000001"


def test_steps_past_the_last_checkpoint_are_logged_once(unbroken, run):
    """As after a kill at step 6, with a checkpoint at 4, in the middle of a line and of a save."""
    train(run, stop_after=6)
    (run / "checkpoints" / "step-00000006").rename(run / "checkpoints" / ".partial-step-00000006")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "spl')
    resume(run)
    assert run_differences(unbroken, run) == []


def test_a_run_killed_before_its_first_checkpoint_starts_again(unbroken, run):
    train(run, stop_after=1)
    shutil.rmtree(run / "checkpoints")
    (run / "summary.json").unlink()
    resume(run)
    assert run_differences(unbroken, run) == []


def test_a_run_killed_after_its_last_checkpoint_gets_its_summary(unbroken, run):
    shutil.copytree(unbroken, run)
    (run / "summary.json").write_text(json.dumps(summary(run) | {"status": "running", "step": 6}))
    assert resume(run).status == "finished" and run_differences(unbroken, run) == []


def test_a_finished_run_stays_as_it_is_unless_it_is_lengthened(unbroken, run):
    shutil.copytree(unbroken, run)
    before = every_file(run)
    for overrides in (None, {"optimizer.lr": 0.5}, {"train.steps": 5}):
        result = resume(run, overrides)
        assert (result.status, result.val_loss) == ("finished", summary(run)["val_loss"])
    assert every_file(run) == before
    assert resume(run, {"train.steps": 11}).step == 11
    assert [row["step"] for row in rows(run, "train")] == list(range(1, 12))
    assert [row["step"] for row in rows(run, "val")] == [4, 8, 11]


def test_a_new_rate_is_applied_and_recorded(tmp_path, run):
    train(run, {"optimizer.momentum": 0}, table_config(tmp_path), stop_after=3)
    before = tensors(run)
    resume(run, {"optimizer.lr": 0.01}, stop_after=4)
    moved = np.sqrt(sum(np.square(values - before[name]).sum() for name, values in tensors(run).items()))
    assert moved == pytest.approx(0.01 * rows(run)[-1]["grad_norm"], rel=1e-3)
    resume(run)
    assert [row["lr"] for row in rows(run, "train")] == [0.1] * 3 + [0.01] * 9
    assert yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"] == 0.01
    resumes = json.loads((run / "env.json").read_text())["resumes"]
    assert [(each["step"], each["changes"]) for each in resumes] == [
        (3, {"optimizer.lr": {"from": 0.1, "to": 0.01}}),
        (4, {}),
    ]


def test_changes_that_cannot_apply_are_refused_with_the_difference(tmp_path, run):
    train(run, None, text_config(tmp_path), stop_after=3)
    before = every_file(run)
    for overrides, difference in [
        ({"model.width": 32}, r"model\.width.* 16.* 32"),
        ({"model.heads": 4}, r"model\.heads.* 2.* 4"),
        ({"seed": 1}, r"seed.* 0.* 1"),
        ({"optimizer.type": "adam"}, r"optimizer\.type.*adamw.*adam"),
        ({"data.tokenizer": "byte"}, r"data\.tokenizer.*char.*byte"),
        ({"data.val_fraction": 0.5}, r"data\.val_fraction.*0\.1.*0\.5"),
        ({"data.context": 4}, r"no longer fits|has changed"),
        ({"train.steps": 2}, r"train\.steps.*step 3"),
    ]:
        with pytest.raises(UserError, match=difference):
            resume(run, overrides)
    assert every_file(run) == before
    assert resume(run, {"model.dropout": 0.0, "train.accumulate": 2}).status == "finished"


def test_changed_data_is_refused_unless_allowed_and_moved_data_is_not(tmp_path, run, caplog):
    train(run, None, table_config(tmp_path, eval_every=2), stop_after=3)
    moved = (tmp_path / "data.npz").rename(tmp_path / "moved.npz")
    assert resume(run, {"data.path": str(moved)}, stop_after=4).step == 4
    table_config(tmp_path, np.random.default_rng(1).normal(size=(10, 3)) * 9)
    (tmp_path / "data.npz").replace(moved)
    with pytest.raises(UserError, match=r"moved\.npz has changed.*--allow-data-change"):
        resume(run)
    scaling = (run / "checkpoints" / "step-00000004" / "preprocessor.json").read_bytes()
    result = resume(run, allow_data_change=True)
    assert result.best_val_loss == min(row["loss"] for row in rows(run, "val") if row["step"] > 4)
    assert (result.last_checkpoint / "preprocessor.json").read_bytes() == scaling and "afresh" in caplog.text


def test_the_average_can_be_turned_on_and_off_without_touching_training(unbroken, run):
    train(run, {"train.ema_decay": None}, stop_after=2)
    resume(run, {"train.ema_decay": 0.9}, stop_after=5)
    resume(run, {"train.ema_decay": None})
    assert losses(run) == losses(unbroken)
    trained = tensors(unbroken, "optimizer")
    assert all(np.array_equal(values, trained[f"trained/{name}"]) for name, values in tensors(run).items())


def test_a_checkpoint_branches_into_a_new_run(unbroken, run):
    before = every_file(unbroken)
    resume(unbroken / "checkpoints" / "step-00000004", out=run)
    assert rows(run) == [row for row in rows(unbroken) if row["step"] > 4]
    assert run_differences(unbroken, run) == ["metrics.jsonl"] and every_file(unbroken) == before


def test_resuming_runs_no_code_unless_asked(tmp_path, run, caplog):
    source = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
"""
    train(run, None, table_config(tmp_path) | {"model": own_model(tmp_path, source)}, stop_after=3)
    own_model(tmp_path, source + f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    for source in (run, run / "checkpoints" / "step-00000003"):
        with pytest.raises(UserError, match=r"net\.py.*--trust-code"):
            resume(source)
    assert not (tmp_path / "ran").exists()
    assert resume(run, trust_code=True).status == "finished"
    assert (tmp_path / "ran").exists() and "net.py has changed" in caplog.text


def test_what_is_not_a_run_is_named(tmp_path):
    with pytest.raises(UserError, match="missing does not exist"):
        resume(tmp_path / "missing")
    with pytest.raises(UserError, match="holds no run"):
        resume(tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("given", ["", "cnn", "cnn-1/checkpoints", "cnn-1/config.yaml"])
def test_a_path_near_a_run_names_the_run(given, unbroken, tmp_path):
    shutil.copytree(unbroken, tmp_path / "cnn-1")
    with pytest.raises(UserError, match=r"Did you mean .*cnn-1\?$"):
        resume(tmp_path / given)


def test_a_stop_that_lies_behind_is_not_passed_over(run, caplog):
    train(run, stop_after=3)
    before = every_file(run)
    with pytest.raises(UserError, match=r"at step 3 already.*for 2 more, give 5"):
        resume(run, {"train.steps": 20}, stop_after=2)
    assert every_file(run) == before
    assert resume(run, stop_after=3).step == 3 and "trains no further" in caplog.text


@pytest.mark.gpu
def test_a_run_moves_between_the_gpu_and_the_cpu(unbroken, run):
    train(run, {"device": "cuda"}, stop_after=2)
    resume(run, {"device": "cpu"}, stop_after=5)
    resume(run, {"device": "cuda"})
    np.testing.assert_allclose(losses(run), losses(unbroken), rtol=0.02)  # bf16 against fp32
    processes = [(env := json.loads((run / "env.json").read_text())), *env["resumes"]]
    assert [each["precision"] == "fp32" for each in processes] == [False, True, False]


@pytest.mark.gpu
def test_the_loss_scale_resumes_and_stays_behind_on_the_gpu(tmp_path, run):
    config = table_config(tmp_path, outputs=2, steps=6) | {"device": "cuda", "precision": "fp16"}
    config["data"]["standardize"] = False
    table_config(tmp_path, np.random.default_rng(0).normal(size=(10, 3)) * 8)  # so that the first gradients overflow
    unbroken = train(tmp_path / "unbroken", None, config).folder
    first = rows(unbroken)[0]
    assert first["grad_norm"] is None and first["loss_scale"] == 2**15
    train(run, None, config, stop_after=2)
    shutil.copytree(run, tmp_path / "cpu")
    resume(run)
    assert same_training(unbroken, run)
    resume(tmp_path / "cpu", {"device": "cpu", "precision": "fp32"})
    assert tensors(tmp_path / "cpu", "optimizer")["control"][1] == 1
