from pathlib import Path

import numpy as np
import pytest

from fastnn import shipped
from fastnn.config import load, validate
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig

TINY = {"model": {"name": "mlp"}, "data": {"type": "digits"}}


def test_the_fields_type_decides(settings):
    config = settings("name: 1.10\nseed: 010\ndata: {type: csv, path: 2024, target: no, ignore: [yes, no, 007, null]}")
    assert (config.name, config.seed, config.data.path.name, config.data.target) == ("1.10", 10, "2024", "no")
    assert config.data.ignore == ("yes", "no", "007", "null")
    assert settings("", "name=1.10", "seed=010") == settings("name: 1.10\nseed: 010")


@pytest.mark.parametrize(("text", "value"), [("yes", True), ("Off", False), ("TRUE", True), ("0", False)])
def test_switches(settings, text, value):
    assert settings(f"deterministic: {text}").deterministic is value


def test_large_whole_numbers_are_exact(settings):
    assert settings("seed: 9.007199254740993e15").seed == 9007199254740993


@pytest.mark.parametrize("text", ["null", "~", "", "None"])
def test_null(settings, text):
    assert settings(f"train:\n  clip_norm: {text}").train.clip_norm is None


def test_untyped_places_follow_yaml_1_2(settings):
    options = settings(
        "model: {file: x.py, class: X, a: 1e-3, b: 010, c: no, d: True, e: '1', f: 1:30, g: 2024-01-02}"
    ).model.options
    assert options == {
        "class": "X",
        "a": 0.001,
        "b": 10,
        "c": "no",
        "d": True,
        "e": "1",
        "f": "1:30",
        "g": "2024-01-02",
    }


def test_one_name_stands_for_a_list_of_one(settings):
    assert settings("model: {name: mlp, freeze: head}").model.freeze == ["head"]


@pytest.mark.parametrize("value", ["true", "2.5", "1e-1", ".nan", "10,000"])
def test_what_is_not_a_whole_number_is_never_rounded(refusal, value):
    assert "train.steps: must be a whole number" in refusal(f"train:\n  steps: {value}")


def test_python_values():
    overrides = {"seed": np.int64(3), "optimizer.lr": "1e-3", "train": {"steps": 1e4}, "optimizer.betas": (0.5, 0.6)}
    config = load(TINY, RunConfig, overrides).settings
    assert (config.seed, config.optimizer.lr, config.train.steps, config.optimizer.betas) == (
        3,
        1e-3,
        10000,
        (0.5, 0.6),
    )
    assert load(config, RunConfig).settings == config
    with pytest.raises(UserError, match="seed: must be a whole number"):
        load(TINY, RunConfig, {"seed": True})


def test_a_path_starts_from_where_it_was_written(write, tmp_path):
    write("bases/base.yaml", "model: {name: mlp}\ndata: {type: npz, path: ../sets/a.npz}")
    write("deep/mine/run.yaml", "extends: ../../bases/base.yaml")

    def path(*overrides):
        return load("deep/mine/run.yaml", RunConfig, overrides).settings.data.path

    assert path() == tmp_path / "sets/a.npz"
    assert path("data.path=b.npz") == tmp_path / "b.npz"
    assert path("data.path=~/b.npz") == Path.home() / "b.npz"
    assert path("data.path=bases\\base.yaml") == tmp_path / "bases/base.yaml"


def test_a_name_stays_a_name_unless_it_is_a_path(write, tmp_path):
    write("mine/words/tokenizer.json", "{}")
    text = "model: {pretrained: 'hf:a/b'}\ndata: {type: text, path: a.txt, tokenizer: words}"
    config = load(write("mine/run.yaml", text), RunConfig).settings
    assert (config.model.pretrained, config.data.tokenizer) == ("hf:a/b", str(tmp_path / "mine/words"))


def test_a_recipes_data_is_in_the_working_folder(write, tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "folder", lambda kind: tmp_path / "site" / kind)
    write("site/configs/table.yaml", "model: {name: mlp}\ndata: {type: npz, path: data/a.npz}")
    assert load("table", RunConfig).settings.data.path == tmp_path / "data/a.npz"


def test_validate_takes_any_annotation():
    assert validate(tuple[int, float], [1e2, "1e-2"]) == (100, 0.01)
    with pytest.raises(UserError) as caught:
        validate(dict[str, int], {"a": "x"}, ("model", 2))
    assert caught.value.key == ("model", 2, "a")
