from pathlib import Path

import pytest
from click.testing import CliRunner

from fastnn.cli import cli

CONFIG = """\
device: cpu
data: digits
model:
  layers:
    - conv2d: {out_channels: 4, kernel_size: 3}
    - max_pool2d: {kernel_size: 2}
    - flatten
    - linear: {out_features: 10}
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(text, *overrides):
        Path("run.yaml").write_text(text)
        return CliRunner().invoke(cli, ["check", "--config", "run.yaml", *overrides])

    return check


def test_shapes_and_parameters_are_shown_and_nothing_is_written(check, tmp_path):
    result = check(CONFIG, "model.freeze=['0']")
    assert result.exit_code == 0, result.output
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[lines.index("input 1 × 8 × 8") + 1 :][:6] == [
        "0 (Conv2d) 4 × 6 × 6 40",
        "1 (MaxPool2d) 4 × 3 × 3 0",
        "2 (Flatten) 36 0",
        "3 (Linear) 10 370",
        "total 410",
        "of which frozen 40",
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]


def test_an_image_shrunk_to_nothing_names_the_line_and_the_shape(check):
    result = check(CONFIG.replace("max_pool2d: {kernel_size: 2}", "conv2d: {out_channels: 4, kernel_size: 7}"))
    assert result.exit_code == 2
    assert result.stderr.startswith("error: run.yaml:6: model.layers.1.conv2d: ")
    assert "4, 6, 6" in result.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data={type: npz, path: absent.npz}", "absent.npz"),
        ("optimizer.groups=[{match: head}]", "optimizer.groups.0.match"),
        ("precision=bf16", "cpu has no bf16"),
        ("precision=fp8", "cpu has no fp8, which needs a GPU from Ada or Hopper on"),
        ("device=cuda:99", "add device=cpu"),
    ],
)
def test_what_train_would_refuse_is_refused(check, override, message):
    result = check(CONFIG, override)
    assert result.exit_code == 2
    assert message in result.stderr
    assert "All is well" not in result.stdout


def test_a_model_too_large_is_shown_and_then_refused(check):
    result = check(CONFIG, "model.layers=[flatten, {linear: {out_features: 1000000000000}}, linear]")
    assert result.exit_code == 2
    assert "75,000,000,000,010" in result.stdout
    assert "too large" in result.stderr
