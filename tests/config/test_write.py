import json
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fastnn import shipped
from fastnn.config import dump, load, to_mapping
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig

seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)

AWKWARD = [
    "1e3",
    "1.10",
    "010",
    "1_0",
    "no",
    "null",
    "~",
    "",
    "<<",
    "0o7",
    "“a”",
    "a\xa0b",
    "1e−3",
    " a",
    "a: #b",
    "=",
    "\t#",
]
texts = st.sampled_from(AWKWARD) | st.text(max_size=8) | st.text("01e.-_'\" \n#:\xa0“”", max_size=5)
numbers = st.integers(-(2**70), 2**70) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
configs = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**63 - 1),
        "model": st.fixed_dictionaries({"file": st.just("x.py"), "class": st.just("X"), "value": values}),
        "data": st.fixed_dictionaries({"type": st.just("csv"), "path": st.just("a b/1e3"), "target": texts}),
        "optimizer": st.fixed_dictionaries({"type": st.sampled_from(["sgd", "adamw"]), "lr": st.floats(0, 1e30)}),
        "train": st.dictionaries(st.sampled_from(["steps", "epochs"]), st.integers(1, 10**6), max_size=1),
    }
)


def read(text, overrides=()):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(text, "utf-8")
        return load(Path(folder, "config.yaml"), RunConfig, overrides).settings


def exactly(config):
    """Tells 1 from 1.0 and from True, which == does not."""
    return json.dumps(to_mapping(config))


@seeded
@given(configs)
def test_a_resolved_config_loads_back_equal(mapping):
    config = load(mapping, RunConfig).settings
    assert json.dumps(config.model.options["value"]) == json.dumps(mapping["model"]["value"])
    assert exactly(read(dump(config))) == exactly(read(dump(config, defaults=False))) == exactly(config)
    assert json.dumps(yaml.safe_load(dump(config))) == exactly(config)  # other programs read it alike


@seeded
@given(st.data())
def test_a_damaged_config_loads_or_is_refused_in_words(data):
    text = shipped.files("configs")["digits-cnn"].read_text("utf-8")
    start = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text("{}[]:,-&*!|>?#'\"\n\t 1a", max_size=3))
    try:
        read(text[:start] + damage + text[start + data.draw(st.integers(0, 12)) :])
    except UserError as error:
        assert "config.yaml" in str(error)


def test_a_rate_stays_a_float():
    config = read("model: {name: mlp}\ndata: digits\noptimizer: {lr: 1e-3}", ["optimizer.eps=1e-8"])
    optimizer = read(dump(config)).optimizer
    assert (optimizer.lr, optimizer.eps) == (0.001, 1e-8)


@pytest.mark.parametrize("recipe", shipped.files("configs"))
def test_recipes_round_trip(recipe):
    config = load(recipe, RunConfig).settings
    assert read(dump(config)) == config
