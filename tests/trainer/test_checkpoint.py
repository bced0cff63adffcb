import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.assemble import assemble
from fastnn.trainer.checkpoint import find_checkpoint, read_checkpoint
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.soak import run_differences
from tests.trainer.support import assert_rows_close, every_file, resume, rows, saved_steps, tensors, train

VERSION_1 = Path(__file__).parent / "version-1-run"


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def change_the_step(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 7}))


@pytest.fixture
def copy(unbroken, run):
    return shutil.copytree(unbroken, run)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", cut_in_half),
        ("model.safetensors", flip_a_bit),
        ("optimizer.safetensors", flip_a_bit),
        ("optimizer.safetensors", Path.unlink),
        ("preprocessor.json", cut_in_half),
        ("state.json", cut_in_half),
        ("state.json", change_the_step),
        ("state.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(unbroken, copy, caplog, name, damage):
    damage(copy / "checkpoints" / "step-00000008" / name)
    assert resume(copy).status == "finished"
    assert f"step-00000008 is damaged: {name}" in caplog.text and "using step-00000006" in caplog.text
    shutil.rmtree(copy / "checkpoints" / "damaged-1-step-00000008")
    assert run_differences(unbroken, copy) == []


def test_a_run_with_no_intact_checkpoint_is_left_alone(copy):
    for path in copy.glob("checkpoints/*/model.safetensors"):
        cut_in_half(path)
    before = every_file(copy)
    with pytest.raises(UserError, match=r"step-00000008 is damaged.*step-00000004 is damaged"):
        resume(copy)
    assert every_file(copy) == before


def test_a_newer_format_is_refused_and_not_passed_over(copy):
    state = copy / "checkpoints" / "step-00000008" / "state.json"
    state.write_text(json.dumps({"format_version": 2}))
    for use in (resume, find_checkpoint):
        with pytest.raises(UserError, match=r"format version 2.*up to version 1"):
            use(copy)


def test_a_kill_while_a_checkpoint_is_being_replaced_loses_nothing(unbroken, run):
    train(run, stop_after=2)
    (run / "checkpoints" / "step-00000002").rename(run / "checkpoints" / ".replaced-step-00000002")
    resume(run)
    assert json.loads((run / "env.json").read_text())["resumes"][0]["step"] == 2
    assert run_differences(unbroken, run) == []


def test_a_run_stands_for_its_best_checkpoint(run, caplog):
    train(run, stop_after=7)
    assert saved_steps(run) == [4, 6, 7]
    best = find_checkpoint(run)
    assert best.name == "step-00000004" and find_checkpoint(best) == best
    (best / "optimizer.safetensors").unlink()  # only training needs it
    assert find_checkpoint(run) == best and read_checkpoint(best).info.input_shape == (1, 8, 8)
    flip_a_bit(best / "model.safetensors")
    assert find_checkpoint(run).name == "step-00000007" and "step-00000004 is damaged" in caplog.text


@pytest.mark.parametrize("decay", [None, 0.7])
def test_saved_weights_are_the_models_whatever_their_layout_in_memory(run, decay):
    """Convolution weights lie channels-last, and safetensors ignores strides."""
    convolution = {"conv2d": {"out_channels": 3, "kernel_size": 3}}
    layers = [convolution, convolution, "flatten", {"linear": {"out_features": 10}}]
    train(run, {"model.layers": layers, "train.ema_decay": decay})
    setup = assemble(load(run / "config.yaml", RunConfig).settings)
    for _ in range(8):
        setup.step.run()
    saved, live = tensors(run), (setup.ema or setup.model).state_dict()
    assert saved.keys() == live.keys() and not live["1.weight"].array.flags.c_contiguous
    assert all(np.array_equal(saved[name], tensor.numpy()) for name, tensor in live.items())


def test_a_version_1_run_opens_and_resumes(run):
    """Never make this folder again: it stands for the runs that users have on their disks."""
    shutil.copytree(VERSION_1, run)
    checkpoint = read_checkpoint(find_checkpoint(run), to_train=True)
    assert (checkpoint.step, checkpoint.info.outputs) == (4, 10)
    assert resume(run).status == "finished"
    assert_rows_close(rows(run), rows(VERSION_1, name="unbroken.jsonl"), rel=1e-4)  # processors round differently
