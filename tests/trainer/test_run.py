"""The run folder, and the promise that a run repeats."""

import json
import math
import os
import re
import sys

import numpy as np
import pytest
import yaml

import fastnn
from fastnn.config import load
from fastnn.core.backend import get_backend
from fastnn.data.base import Shard
from fastnn.errors import UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.folder import make_folder
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.soak import run_differences
from fastnn.trainer.supplies import Supplies
from tests.trainer.support import (
    CNN,
    command,
    every_file,
    finish,
    losses,
    rows,
    same_training,
    saved_as_yaml,
    saved_steps,
    summary,
    table_config,
    tensors,
    text_config,
    train,
)


def test_the_folder_holds_what_the_interface_names(unbroken):
    assert [row["step"] for row in rows(unbroken, "train")] == list(range(1, 9))
    assert all(row.keys() == {"step", "split", "loss", "lr", "grad_norm"} for row in rows(unbroken, "train"))
    rates = [0.005, 0.01] + [0.005 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]
    assert [row["lr"] for row in rows(unbroken, "train")] == pytest.approx(rates)
    early, last = rows(unbroken, "val")
    assert (early["step"], last["step"]) == (4, 8)
    expected = {
        "status": "finished",
        "step": 8,
        "val_loss": last["loss"],
        "val_accuracy": last["accuracy"],
        "best_val_loss": last["loss"],
        "last_checkpoint": "checkpoints/step-00000008",
        "best_checkpoint": "checkpoints/step-00000008",
    }
    assert summary(unbroken).items() >= expected.items()
    assert saved_steps(unbroken) == [4, 6, 8]
    env = json.loads((unbroken / "env.json").read_text())
    assert (env["device"], env["world_size"], env["versions"]["numpy"]) == ("cpu", 1, np.__version__)
    assert env["data_fingerprint"] and env["command"] == sys.argv
    config = yaml.safe_load((unbroken / "config.yaml").read_text())
    assert (config["precision"], config["seed"], config["train"]["keep_checkpoints"]) == ("fp32", 0, 3)
    assert all(row["samples_per_second"] > 0 for row in rows(unbroken, name="timing.jsonl"))
    modes = {path.stat().st_mode for path in (unbroken / "checkpoints" / "step-00000008").iterdir()}
    assert modes == {(unbroken / "config.yaml").stat().st_mode}


def test_a_runs_own_config_repeats_it_in_another_process(unbroken, tmp_path, start):
    process = start(command("--config", unbroken / "config.yaml", "train.report=true"), cwd=tmp_path)
    status, out, errors = finish(process)
    assert status == 0, errors
    (again,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"run-\d{8}-\d{6}", again.name)
    assert same_training(unbroken, again) and rows(unbroken) == rows(again)
    assert "Finished at step 8 of 8" in out and f"fastnn predict runs/{again.name}" in out
    assert "step 8/8: val loss" in errors and "\r" not in errors and "warning" not in errors
    assert "finished" in (again / "report.html").read_text()


def test_the_same_seed_gives_the_same_bytes_and_another_does_not(tmp_path, device):
    first, second, other = (
        train(tmp_path / name, {"device": device, "seed": seed}).folder
        for name, seed in zip("abc", [1, 1, 2], strict=True)
    )
    assert run_differences(first, second) == []
    assert {"metrics.jsonl", "checkpoints/step-00000008/model.safetensors"} <= set(run_differences(first, other))


def test_watching_a_run_does_not_change_it(unbroken, run):
    train(run, {"train.log_every": 10, "train.eval_every": 1, "train.checkpoint_every": 100})
    assert rows(run, "train") == rows(unbroken, "train")[-1:]
    assert all(np.array_equal(values, tensors(unbroken)[name]) for name, values in tensors(run).items())


def test_samples_do_not_change_training(tmp_path):
    config = text_config(tmp_path)
    silent = train(tmp_path / "silent", {"train.sample.max_tokens": 0}, config).folder
    talking = train(tmp_path / "talking", {"train.sample.prompt": "1 a"}, config).folder
    assert same_training(silent, talking) and not (silent / "samples.jsonl").exists()
    samples = rows(talking, name="samples.jsonl")
    assert [row["step"] for row in samples] == [2, 4, 6]
    assert all(row["text"].startswith("1 a") and len(row["text"]) > 3 for row in samples)


def test_a_prompt_that_cannot_be_encoded_is_refused_before_training(tmp_path, run):
    with pytest.raises(UserError, match=r"train\.sample\.prompt.*Z"):
        train(run, {"train.sample.prompt": "Z"}, text_config(tmp_path))
    assert not run.exists()


@pytest.mark.parametrize("switch", [{"train.accumulate": 3}, {"compute.fusion": False, "compute.replay": False}])
def test_other_ways_to_run_a_batch_follow_the_same_curve(tmp_path, switch):
    config = text_config(tmp_path, sample={"max_tokens": 0})
    whole, other = train(tmp_path / "a", None, config).folder, train(tmp_path / "b", switch, config).folder
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([row[key] for row in rows(each, "train")] for each in (whole, other)), rtol=1e-5)


def test_micro_batches_are_weighed_by_their_targets(tmp_path):
    """One micro-batch has 1 target that counts, and the other 9."""

    def first_step(accumulate):
        config = load(table_config(tmp_path, np.eye(18), batch_size=18, accumulate=accumulate), RunConfig).settings
        dataset = Supplies().open_data(config)
        inputs = dataset.train_batches(get_backend("cpu"), 18, 0, Shard()).batch(np.zeros(2, np.int64))["input"].numpy()
        dataset.splits["train"].targets[inputs.argmax(1)[1:9]] = -100
        setup = assemble(config, dataset)
        logits = setup.model(fastnn.tensor(inputs)).numpy().astype(np.float64)
        labels = dataset.splits["train"].targets[inputs.argmax(1)]
        each = (np.log(np.exp(logits).sum(1)) - logits[np.arange(18), labels.clip(0)])[labels >= 0]
        setup.step.run()
        return setup.step.collect()()[0].loss, each, setup.optimizer.flat.values.copy()

    (_, _, whole), (loss, each, accumulated) = first_step(1), first_step(2)
    assert len(each) == 10 and loss == pytest.approx(each.mean(), rel=1e-6)
    assert loss != pytest.approx((each[0] + each[1:].mean()) / 2, rel=1e-3)
    np.testing.assert_allclose(accumulated, whole, atol=1e-7)


def test_epochs_set_the_length_and_the_evaluations(tmp_path, run):
    result = train(run, {"train.epochs": 3}, table_config(tmp_path))
    assert result.step == 15 and [row["step"] for row in rows(run, "val")] == [5, 10, 15]


def test_batch_norm_never_meets_a_leftover_single_sample(tmp_path, run):
    config = table_config(tmp_path, np.random.default_rng(0).normal(size=(17, 1, 5, 5)), batch_size=16)
    convolution = {"conv2d": {"out_channels": 4, "kernel_size": 5}}
    config["model"]["layers"][:0] = [convolution, "batch_norm2d", "flatten"]
    assert train(run, {"train.epochs": 3}, config).step == 3 and np.isfinite(losses(run)).all()
    with pytest.raises(UserError, match=r"cannot train on 1 sample"):
        train(tmp_path / "single", {"train.accumulate": 16}, config)


def test_too_little_data_is_an_error_and_leaves_no_folder(tmp_path, run):
    with pytest.raises(UserError, match=r"train\.batch_size.*10 training samples"):
        train(run, {"train.batch_size": 11, "train.epochs": 1}, table_config(tmp_path))
    with pytest.raises(UserError, match="context"):
        train(run, {"model.context": 4096}, text_config(tmp_path))
    assert not run.exists()


def test_a_run_is_never_overwritten(unbroken):
    before = every_file(unbroken)
    with pytest.raises(UserError, match="already holds a run"):
        train(unbroken)
    assert every_file(unbroken) == before


def test_out_may_hold_other_files_but_not_be_one(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is a file"):
        train(tmp_path / "notes.txt")
    with pytest.raises(UserError, match="cannot make"):
        train(tmp_path / "notes.txt" / "run")
    assert train(tmp_path).status == "finished" and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["../up", "/tmp/x", "a/b", "a\\b", "..", "", " ", "C:x", "a\0b", "é" * 101])
def test_a_name_cannot_lead_outside_runs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="name"):
        fastnn.train({**CNN, "name": name})
    assert os.listdir(tmp_path) == []


def test_runs_are_named_after_the_file_and_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fastnn.train(saved_as_yaml(tmp_path)).folder.name.startswith("tiny-")
    assert len({make_folder("same", None) for _ in range(3)}) == 3


@pytest.mark.parametrize("arguments", [{}, {"config": CNN, "resume": "."}])
def test_it_takes_a_config_or_a_run(arguments):
    with pytest.raises(UserError, match=r"either --config.*or --resume"):
        fastnn.train(**arguments)


def test_a_run_that_ends_inside_its_warm_up_says_so(tmp_path, caplog):
    train(tmp_path / "whole", {"train.steps": 2})
    assert "warm-up" not in caplog.text
    train(tmp_path / "cut", {"train.steps": 1})
    assert "end inside its warm-up of 2" in caplog.text


def test_the_report_runs_no_file_of_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as for the `fastnn` script
    (tmp_path / "click.py").write_text("open('ran', 'w')")
    assert (train("run", {"train.steps": 1, "train.report": True}).folder / "report.html").exists()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_first_recipe_reaches_98_percent(run, seed):
    assert train(run, {"seed": seed, "train.report": False}, "digits-cnn").val_accuracy >= 0.98
