import pytest
from click.testing import CliRunner
from PIL import Image

from fastnn.cli import cli
from fastnn.terminal import aligned, escaped

TITLE = "\x1b]0;title\x07\x1b[2J\x9b"


def test_only_what_a_terminal_obeys_is_escaped():
    assert escaped(f"{TITLE}a\rb\u202e\udce9") == r"\x1b]0;title\x07\x1b[2J\x9ba\rb\u202e\udce9"
    assert escaped(plain := "猫\té 👩‍🔬\r\nC:\\data\n") == plain


def test_a_table_keeps_cells_as_typed_on_one_line_and_knows_wide_characters():
    rows = [["猫猫", "1.10"], [" a\n", "007"]]
    assert aligned(rows, right=[1]).split("\n") == ["猫猫  1.10", r" a\n   007"]


@pytest.mark.parametrize("debug", [[], ["--debug"]])
def test_no_command_passes_on_an_escape(tmp_path, monkeypatch, debug):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTNN_CACHE", "cache")
    for name in ("plain", TITLE):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (8, 8), (number, len(name), 0)).save(folder / f"{number}.png")
    config = ["--config", "digits-mlp", "data={type: image_folder, path: photos, size: 8}", "train.batch_size=2"]
    for status, *arguments in [
        (0, "check", *config),
        (0, "train", *config, "train.steps=1", "train.report=false", "--out", TITLE),
        (0, "predict", TITLE, "photos"),
        (2, "predict", TITLE, f"{TITLE}.png"),
        (0, "compare", TITLE),
        (2, "models", TITLE),
    ]:
        result = CliRunner().invoke(cli, [*debug, *arguments])
        assert result.exit_code == status, result.output
        assert r"\x1b]0;title" in result.output and not set("\x1b\x07\x9b") & set(result.output)
