import json
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from fastnn.bench import ceilings, ops
from fastnn.bench.ceilings import Ceilings
from fastnn.bench.profile import by_op, kernel_rows, unfused
from fastnn.cli import cli
from fastnn.core import dtypes
from fastnn.core.backend import Timing, get_backend
from fastnn.core.op import OPS, Spec

TINY = ["gpt-mini", "model.depth=1", "model.width=16", "model.context=8", "--seconds", "0.01"]


def bench(*arguments):
    result = CliRunner().invoke(cli, ["bench", *arguments])
    rows = [json.loads(line) for line in result.stdout.splitlines()] if "--json" in arguments else result.stdout
    return result.exit_code, rows, result.stderr


def test_both_engines_report_the_promised_keys():
    status, rows, _ = bench(*TINY, "--device", "cpu", "--json", "--profile", "--against", "torch", "--modes", "eager")
    assert status == 0
    assert [(row["workload"], row["engine"], row["device"]) for row in rows] == [
        ("gpt-mini", engine, "cpu") for engine in ("fastnn", "torch-eager")
    ]
    ours, theirs = rows
    assert all(row[key] > 0 for row in rows for key in ("ms", "startup_s", "peak_gib", "share_of_peak"))
    assert ours["tokens_per_s"] == pytest.approx(12 * 8 / ours["ms"] * 1000)
    assert theirs["speedup"] == pytest.approx(theirs["ms"] / ours["ms"])
    assert theirs["parameters"] == ours["parameters"]
    kernels = {row["op"]: [kernel["kernel"] for kernel in row["kernels"]] for row in ours["profile"]}
    assert "gemm" in kernels["linear backward"]
    assert {row["why"] for row in ours["unfused"]} == {"the step is too small to compile, or compute.fusion is off"}


def test_a_failing_peer_is_named_and_fastnn_never_imports_it(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken install')")
    command = [
        sys.executable,
        "-m",
        "fastnn",
        "bench",
        "--config",
        "digits-cnn",
        "--seconds",
        "0.01",
        "--device",
        "cpu",
    ]
    options = ["model={name: convnet}", "--against", "torch", "--modes", "eager,compile"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run([*command, *options], env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].split()[:2] == ["digits-cnn", "fastnn"]
    assert "not measured: digits-cnn torch-eager, digits-cnn torch-compile" in done.stderr


def test_a_step_that_diverges_is_not_a_result():
    status, rows, errors = bench(*TINY, "--device", "cpu", "--json", "optimizer.lr=1e30")
    assert (status, rows) == (1, [])
    assert "optimizer.lr" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet"], "resnet18-32"),
        (["cnn-small", "optimizer.lrr=1"], "optimizer.lr"),
        (["cnn-small", "data.type=mnist"], "--config"),
        (["--modes", "eager"], "--against"),
        (["--against", "torch", "--modes", "lazy"], "eager, compile, graph"),
        (["--ops", "tanh2"], "softmax"),
        (["--ops", "--profile"], "--profile"),
        (["--ops", "train.steps=1"], "precision"),
    ],
)
def test_a_wrong_command_line_says_what_is_right(arguments, message):
    status, _, errors = bench(*arguments)
    assert status == 2
    assert message in errors


def test_ops_are_timed_both_ways(monkeypatch):
    monkeypatch.setattr(ceilings, "_COPIED_BYTES", 1 << 20)
    monkeypatch.setattr(ops, "_SMALL_DEVICE_DIVISOR", 1024)
    status, rows, _ = bench("--ops", "relu", "--device", "cpu", "--json")
    assert status == 0
    assert [(row["op"], row["launches"]) for row in rows] == [("relu", 1), ("relu backward", 1)]
    assert "relu backward" in bench("--ops", "relu", "--device", "cpu")[1]


@pytest.mark.parametrize("case", ops.choose_cases([]), ids=str)
def test_every_large_case_fits_its_op_whole_and_in_part(case):
    for each in (case, ops.part_of(case, 32)):
        specs = [Spec(x.shape, np.dtype(getattr(x, "dtype", "f4"))) if hasattr(x, "shape") else x for x in each.inputs]
        assert case.op.infer(*specs)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "layer_norm", "pooled_norm", "embedding"])
def test_ops_with_several_outputs_or_integer_inputs_can_be_timed(name, device):
    case = next(OPS[name].cases())
    rows = ops.case_rows(case, get_backend(device), dtypes.float32, Ceilings(1, 1))
    assert {row["op"] for row in rows} == {name, f"{name} backward"}


def test_a_profile_sums_launches_and_holds_each_to_its_own_ceiling():
    launches = [Timing("linear", "gemm", 0.001, 10**6, 10**9)] * 2 + [Timing("linear", "add", 0.006, 3 * 10**6, 0)]
    (row,) = by_op(kernel_rows(lambda: launches, Ceilings(peak_tflops=2, peak_gbs=4)))
    assert (row["op"], row["launches"], row["ms"]) == ("linear", 3, pytest.approx(8))
    assert {each["kernel"]: each["share_of_peak"] for each in row["kernels"]} == {"add": 0.125, "gemm": 0.5}


@pytest.mark.parametrize("generated", ["fused_rows", "run_loop"])
def test_a_profile_says_why_an_op_is_unfused_on_either_device(generated):
    kernels = {"gelu": generated, "cat": generated, "sort": "sort", "add+layer_norm": generated}
    launches = [Timing(op, kernel, 0.001, 10**6, 0, "net.py:7") for op, kernel in kernels.items()]
    rows = unfused(by_op(kernel_rows(lambda: launches, Ceilings(peak_tflops=2, peak_gbs=4))), is_compiled=True)
    assert {row["op"]: row["why"][:14] for row in rows} == {
        "gelu": "its neighbours",
        "cat": "a copy: the ke",
        "sort": "it has a kerne",
    }


@pytest.mark.slow
def test_the_peer_compiles_and_a_warmed_start_is_labelled(device):
    status, rows, _ = bench(*TINY, "--device", device, "--json", "--against", "torch", "--precompile")
    assert status == 0
    assert [row.get("compile_cache") for row in rows] == [None, None, "warm", *["warm"] * (device == "cuda")]
