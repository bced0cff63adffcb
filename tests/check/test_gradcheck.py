import json

import numpy as np
import pytest
from click.testing import CliRunner

from fastnn.check.gradcheck import check_op
from fastnn.cli import cli
from fastnn.core import arrays
from fastnn.core.backend import get_backend
from fastnn.core.cases import Case, Floats
from fastnn.core.op import OPS

CNN = """
data: {type: digits}
model:
  layers:
    - conv2d: {out_channels: 4, kernel_size: 3, padding: 1}
    - batch_norm2d
    - relu
    - max_pool2d: {kernel_size: 2}
    - flatten
    - dropout: {p: 0.3}
    - linear: {out_features: 10}
"""
GPT = """
data: {type: text, path: text.txt}
model: {name: gpt, depth: 1, heads: 2, width: 8, context: 6, dropout: 0.2}
"""


def gradcheck(*arguments):
    result = CliRunner().invoke(cli, ["gradcheck", "--device", "cpu", *arguments])
    rows = [json.loads(line) for line in result.stdout.splitlines()] if "--json" in arguments else result.stdout
    return result.exit_code, rows, result.stderr


def spoil(monkeypatch, name, change=lambda g: arrays.pointwise(arrays.MULTIPLY, g, 1.01)):
    """Make an op's backward pass act on a changed gradient."""
    right = OPS[name].backward

    def changed(g):
        return tuple(map(changed, g)) if isinstance(g, tuple) else None if g is None else change(g)

    monkeypatch.setattr(OPS[name], "backward", lambda op, ctx, *given: right(op, ctx, *changed(given)))


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
        (tmp_path / "model.yaml").write_text(text)
        return str(tmp_path / "model.yaml")

    return write


def test_every_registered_op_passes():
    status, rows, _ = gradcheck("--json")
    assert [row for row in rows if not row["passed"] or row["max_error"] > 1e-7] == []
    assert (status, [row["op"] for row in rows]) == (0, sorted(OPS))
    unprobed = {row["op"] for row in rows if not row["probes"]}
    assert {"eq", "detach"} <= unprobed
    assert not {name for name in unprobed if any(getattr(OPS[name], "derivatives", ()))}


def test_an_op_without_a_gradient_is_not_counted_as_checked():
    status, text, _ = gradcheck("eq", "relu")
    assert status == 0
    assert [" ".join(line.split()[:2]) for line in text.splitlines()[:2]] == ["eq no", "relu ok"]
    assert text.splitlines()[2] == "1 passed; 1 had no gradient to check"


@pytest.mark.parametrize("name", ["relu", "max_pool2d", "conv2d", "embedding", "attention", "layer_norm"])
def test_a_backward_that_is_one_percent_off_fails_and_is_named(name, monkeypatch):
    spoil(monkeypatch, name)
    status, rows, errors = gradcheck("tanh", name, "--json")
    assert (status, [row["passed"] for row in rows]) == (1, [True, False])
    assert 0.005 < rows[1]["max_error"] < 0.05
    assert f"wrong gradient: {name}" in errors


def test_one_wrong_element_among_many_is_found(monkeypatch):
    monkeypatch.setattr(OPS["clone"], "cases", lambda: [Case(OPS["clone"](), (1000,))])
    spoil(monkeypatch, "clone", lambda g: np.where(np.arange(1000) == 617, 0, g))
    verdict = check_op("clone", get_backend("cpu"))
    assert not verdict.passed
    assert "random direction" in verdict.worst


@pytest.mark.parametrize("change", [lambda g: g * np.nan, lambda g: g * 0, lambda g: g.missing])
def test_a_backward_that_gives_nan_or_nothing_or_raises_fails(change, monkeypatch):
    spoil(monkeypatch, "exp", change)
    status, (row,), _ = gradcheck("exp", "--json")
    assert (status, row["passed"]) == (1, False)


def test_inputs_next_to_a_kink_pass_and_still_show_a_fault(monkeypatch):
    near_zero = Floats((50,), between=(-3e-6, 3e-6))
    monkeypatch.setattr(OPS["relu"], "cases", lambda: [Case(OPS["relu"](), near_zero)])
    assert check_op("relu", get_backend("cpu")).passed
    spoil(monkeypatch, "relu")
    assert not check_op("relu", get_backend("cpu")).passed


@pytest.mark.parametrize(
    ("text", "parameter", "fused"),
    [(CNN, "0.weight", "pooled_norm"), (GPT, "h.0.attn.c_attn.weight", "linear_cross_entropy")],
    ids=["cnn", "gpt"],
)
def test_a_whole_model_is_checked_as_it_is_fused(text, parameter, fused, config, monkeypatch):
    status, rows, _ = gradcheck("--config", config(text), "--json")
    assert status == 0
    assert parameter in [row["op"] for row in rows]
    spoil(monkeypatch, fused)
    status, rows, _ = gradcheck("--config", config(text), "--json")
    assert status == 1
    assert {parameter, fused} <= {row["op"] for row in rows if not row["passed"]}
    assert gradcheck("--config", config(text), "compute.fusion=false")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["rellu"], "did you mean relu"), (["seed=1"], "--config"), (["digits-cnn"], "--config digits-cnn")],
)
def test_a_wrong_command_line_says_what_is_right(arguments, message):
    status, _, errors = gradcheck(*arguments)
    assert status == 2
    assert message in errors


@pytest.mark.gpu
def test_it_passes_and_fails_on_a_gpu_too(monkeypatch):
    assert gradcheck("tanh", "max_pool2d", "transfer", "--device", "cuda")[0] == 0
    spoil(monkeypatch, "tanh")
    assert not check_op("tanh", get_backend("cuda")).passed
