import json

import jsonschema
import pytest
from click.testing import CliRunner

from fastnn import shipped
from fastnn.cli import cli
from fastnn.config import load, to_mapping
from fastnn.trainer.settings import RunConfig


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(cli, ["schema"]).stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("recipe", shipped.files("configs"))
def test_recipes_fit(validator, recipe):
    config = load(recipe, RunConfig).settings
    validator.validate(to_mapping(config))
    validator.validate(to_mapping(config, defaults=False))


def test_a_file_that_extends_another_fits(validator):
    validator.validate({"extends": "digits-cnn", "optimizer": {"lr": 0.1}, "data": "digits", "model": "mlp"})


@pytest.mark.parametrize(
    "config", [{"lr": 1}, {"optimizer": {"weight_deacy": 1}}, {"train": {"steps": 0}}, {"data": {"type": "x"}}]
)
def test_mistakes_do_not_fit(validator, config):
    assert not validator.is_valid(config)


def test_keys_carry_their_help(validator):
    assert "optimizer step" in validator.schema["$defs"]["TrainSettings"]["properties"]["batch_size"]["description"]
