import json

import pytest

from fastnn.config import load, to_mapping
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig

CLEAN = """\
name: café  # the run
model:
  layers:
    - flatten
    - linear: {out_features: 10}
data:
  type: digits

optimizer: {type: adamw, lr: 0.001}
train:
  steps: 10000
"""

SAVED = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "two marks": "\ufeff\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": CLEAN.rstrip(),
    "trailing blanks": CLEAN.replace("\n", " \t\n"),
    "tab after colon": CLEAN.replace(": ", ":\t"),
    "tab before comment": CLEAN.replace("data:", "\t# the data\ndata:"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "zero-width space": CLEAN.replace("steps", "\u200bsteps"),
    "curly quotes": CLEAN.replace("café", "“café”"),
    "document markers": f"---\n{CLEAN}...\n---\n",
    "all indented": "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    "exponents": CLEAN.replace("0.001", "1e-3").replace("10000", "1e4"),
    "typeset minus": CLEAN.replace("0.001", "1E−3"),
    "underscores": CLEAN.replace("10000", "10_000"),
    "quoted numbers": CLEAN.replace("0.001", '"1e-3"').replace("10000", "'10000'"),
    "capitals": CLEAN.replace("adamw", "AdamW").replace("digits", "Digits"),
    "default type": CLEAN.replace("type: adamw, ", ""),
    "type alone": CLEAN.replace("data:\n  type: digits", "data: digits"),
    "empty block": CLEAN + "compute:\n  # fusion: false\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_equals_the_clean_one(write, form):
    settings = load(write("saved.yaml", SAVED[form]), RunConfig).settings
    assert settings == load(write("clean.yaml", CLEAN), RunConfig).settings
    assert (settings.name, settings.optimizer.lr, settings.train.steps) == ("café", 0.001, 10000)


def test_escapes_that_json_and_python_write(settings):
    assert settings(r'train: {sample: {prompt: "\ud83d\ude00"}}').train.sample.prompt == "😀"
    assert settings(r'data: {type: npz, path: "caf\uDCE9.npz"}').data.path.name == "caf\udce9.npz"


def test_an_anchor_may_be_defined_again(settings):
    assert settings("seed: &n 1\ntrain: {steps: &n 2, log_every: *n}").train.log_every == 2


def test_json_is_read_too(write):
    settings = load(write("clean.yaml", CLEAN), RunConfig).settings
    text = json.dumps({"$schema": "schema.json", **to_mapping(settings)}, indent="\t")
    assert load(write("run.json", text), RunConfig).settings == settings


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_lines_are_counted_as_an_editor_does(refusal, ending):
    assert refusal(ending.join(["# one", "", "seed: x"])).startswith("run.yaml:3: seed")


def test_quoted_text_and_literal_blocks_keep_their_blanks(settings):
    assert settings("data: {type: npz, path: 9\u202fAM.npz}").data.path.name == "9\u202fAM.npz"
    assert settings('train: {sample: {prompt: "a\xa0b\u200b"}}').train.sample.prompt == "a\xa0b\u200b"
    assert (
        settings("train:\n  sample:\n    prompt: |\n      if x:\n      \t# y\n").train.sample.prompt == "if x:\n\t# y\n"
    )


def test_a_key_given_twice_names_both_lines(refusal):
    message = refusal("optimizer:\n  lr: 0.1\nseed: 1\noptimizer:\n  lr: 0.2")
    assert message == "run.yaml:4: optimizer: is given twice, on lines 1 and 4: keep one"


def test_anchors_and_merge_keys(settings):
    text = (
        "model:\n  layers:\n    - conv2d: &c {out_channels: 4, kernel_size: 3}\n    - conv2d: {<<: *c, kernel_size: 1}"
    )
    assert settings(text, "model.layers.0.out_channels=8").model.layers == [
        {"conv2d": {"out_channels": 8, "kernel_size": 3}},
        {"conv2d": {"out_channels": 4, "kernel_size": 1}},
    ]


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        ("train:\n\tsteps: 5", 2, "spaces, not tabs"),
        ("seed: 1\nname:x\ndevice: cpu", 2, "space after the colon"),
        ("seed: 1\nname = x\ndevice: cpu", 2, "with a colon"),
        ("seed: 1\ntrain: {steps: 5\ndevice: cpu", 2, "close the bracket"),
        ('seed: 1\nname: "x\ndevice: cpu', 2, "close the bracket or the quote"),
        ('seed: 1\nname: "C:\\data"', 2, "backslash"),
        ("train:\n    steps: 5\n  epochs: 1", 3, "indentation"),
        ("model:\n  freeze: [*.bias]", 2, "quote text that starts with *"),
        ("```yaml\nseed: 1", 1, "Markdown"),
        ("seed: 1\n---\nseed: 2", 3, "second document"),
        ("seed: 1\nname: a\x00b", 2, "control character"),
        ("seed: 1\nname: {{ name }}", 2, "plain name"),
    ],
)
def test_bad_yaml_names_the_line_and_the_mend(refusal, text, line, hint):
    message = refusal(text)
    assert message.startswith(f"run.yaml:{line}:")
    assert hint in message


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"", "is empty"),
        (b"# nothing\n", "is empty"),
        (b"- a\n", "is a list"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x08\0\0\0\x08\x08", "not a text"),
    ],
)
def test_what_is_not_a_config_is_named(write, content, hint):
    with pytest.raises(UserError, match=f"^odd.yaml: .*{hint}"):
        load(write("odd.yaml", content), RunConfig)


def test_yaml_never_runs_code(refusal, tmp_path):
    assert "never runs code" in refusal("name: !!python/object/apply:os.mkdir [made]")
    assert "never runs code" in refusal("", "model.layers=[!!python/object/apply:os.mkdir [made]]")
    assert not (tmp_path / "made").exists()


_DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
_CHAINED = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param("#" * (1 << 20), "larger than 1 MiB", id="size"),
        pytest.param("a: " + "[" * 100_000, "nested more than 64", id="nesting"),
        pytest.param(_DOUBLING, "more than 100,000 values", id="aliases"),
        pytest.param(_CHAINED, "nested more than 64", id="nesting through aliases"),
        pytest.param("a: &a [*a]", "contains itself", id="alias of itself"),
        pytest.param("seed: " + "9" * 5000, "whole number", id="digits"),
        pytest.param("seed: 1e999999999", "whole number", id="exponent"),
        pytest.param("optimizer: {lr: " + "9" * 399 + "}", "number", id="past a float"),
    ],
)
def test_limits(refusal, text, limit):
    assert limit in refusal(text)


def test_a_mapping_that_contains_itself_is_refused():
    config = {}
    config["model"] = config
    with pytest.raises(UserError, match="contains itself"):
        load(config, RunConfig)
