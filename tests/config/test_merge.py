import pytest

from fastnn.config import load
from fastnn.errors import UserError
from fastnn.trainer.settings import RunConfig

BASE = """\
seed: 1
model: {name: mlp, dropout: 0.1}
data: {type: digits}
optimizer: {type: sgd, lr: 0.5, momentum: 0.9}
train: {epochs: 3, batch_size: 16}
"""
LAYERS = "model:\n  layers:\n    - conv2d: {out_channels: 4}\n    - relu\n    - residual: [gelu, dropout]"


def test_blocks_merge_and_the_last_word_wins(write, settings):
    write("a.yaml", BASE)
    write("b.yaml", "seed: 2\noptimizer: {lr: 0.25}")
    config = settings("extends: [a.yaml, b.yaml]\ntrain: {batch_size: 32}", "optimizer.nesterov=true")
    assert (config.seed, config.train.epochs, config.train.batch_size) == (2, 3, 32)
    assert (config.optimizer.lr, config.optimizer.momentum, config.optimizer.nesterov) == (0.25, 0.9, True)


def test_an_empty_block_changes_nothing(write, settings):
    write("a.yaml", BASE)
    assert settings("extends: a.yaml\ntrain:\n  # epochs: 9").train.epochs == 3


def test_a_recipe_can_be_extended(settings):
    assert settings("extends: digits-cnn\nseed: 7") == load("digits-cnn", RunConfig, ["seed=7"]).settings
    assert load({"extends": "digits-cnn", "seed": 7}, RunConfig).settings.seed == 7


def test_an_alternative_replaces_the_other(write, settings, refusal):
    write("a.yaml", BASE)
    for config in settings("extends: a.yaml\ntrain: {steps: 5}"), settings(BASE, "train.steps=5"):
        assert (config.train.steps, config.train.epochs) == (5, None)
    train = settings(BASE, "train.steps=5", "train.epochs=2").train
    assert (train.steps, train.epochs) == (None, 2)
    assert "steps and epochs replace one another" in refusal("train: {steps: 5, epochs: 2}")


def test_another_kind_of_model_drops_the_old_ones_arguments(settings):
    model = settings(BASE, "model.context=4", "model.layers=[flatten]").model
    assert (model.name, model.layers, model.options) == (None, ["flatten"], {"context": 4})
    assert settings("model: {file: x.py, class: X, size: 3}", "model.name=mlp").model.options == {}


def test_another_type_keeps_only_the_keys_that_it_has(settings, refusal, caplog):
    caplog.set_level("INFO")
    for override in "optimizer.type=adam", "optimizer={type: adam}":
        optimizer = settings(BASE, override).optimizer
        assert (optimizer.type, optimizer.lr) == ("adam", 0.5)
    assert "no momentum" in caplog.text
    assert settings(BASE, "optimizer=adam").optimizer.lr == 1e-3  # a scalar replaces the block
    assert "only of sgd" in refusal(BASE, "optimizer.type=adam", "optimizer.momentum=0.5")
    assert "momentun" in refusal(BASE.replace("momentum", "momentun"), "optimizer.type=adam")


def test_keys_can_be_set_on_a_type_given_alone(settings):
    optimizer = settings("optimizer: sgd", "optimizer.momentum=0.5").optimizer
    assert (optimizer.type, optimizer.momentum) == ("sgd", 0.5)
    assert settings(LAYERS, "model=resnet18").model.name == "resnet18"
    assert settings("model: mlp", "model.dropout=0.1") == settings("model: {name: mlp, dropout: 0.1}")


@pytest.mark.parametrize(
    ("override", "index", "layer"),
    [
        ("model.layers.0.conv2d.out_channels=8", 0, {"conv2d": {"out_channels": 8}}),
        ("model.layers[0].out_channels=8", 0, {"conv2d": {"out_channels": 8}}),
        ("model.layers.0={linear: {bias: false}}", 0, {"linear": {"bias": False}}),
        ("model.layers.1=gelu", 1, "gelu"),
        ("model.layers.-1.residual.1.p=0.2", 2, {"residual": ["gelu", {"dropout": {"p": 0.2}}]}),
        ("model.layers.3=flatten", 3, "flatten"),
        ("~model.layers.0", 0, "relu"),
    ],
)
def test_list_items(settings, override, index, layer):
    assert settings(LAYERS, override).model.layers[index] == layer


def test_a_key_can_be_removed(settings):
    assert settings(BASE, "~optimizer.momentum").optimizer.momentum == 0
    assert settings(BASE, "~model.dropout").model.options == {}


@pytest.mark.parametrize("text", ["ROMEO: hi # there", "*", "a=b", "1e3"])
def test_an_overrides_text_needs_no_quotes(settings, text):
    assert settings("", f"train.sample.prompt={text}").train.sample.prompt == text


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("seed", "write KEY=VALUE"),
        ("optimizer.lr=", "no value follows"),
        ("train..steps=1", "not a dotted key"),
        ("=1", "not a dotted key"),
        ("model.layers.7.p=1", "list of 3 items"),
        ("model.layers.relu=1", "list of 3 items"),
        ("optimizer.betas.0=0.5", "give the whole of it"),
        ("optimizer.betas=[0.5, 0.6", "close the bracket"),
        ("~model.layer", "did you mean layers"),
        ("lr=0.1", "did you mean optimizer.lr"),
        ("optimiser.lr=0.1", "did you mean optimizer"),
        ("seed.x=1", "must be a whole number"),
    ],
)
def test_a_wrong_override_is_quoted(refusal, override, hint):
    message = refusal(LAYERS, override)
    assert message.startswith(f"override '{override}': ")
    assert hint in message


def test_faults_of_extends(write, refusal):
    write("base.yaml", "extends: run.yaml")
    assert (
        refusal("extends: base.yaml") == "base.yaml:1: extends: goes round in a circle: run.yaml → base.yaml → run.yaml"
    )
    assert refusal("\nextends: bsae.yaml").startswith("run.yaml:2: extends: there is no config file")
    assert refusal("extends: bsae.yaml").endswith("did you mean base.yaml?")
    for number in range(20):
        write(f"{number}.yaml", f"extends: [{number + 1}.yaml, {number + 1}.yaml]")
    write("20.yaml", BASE)
    assert "at most 32 files" in refusal("extends: 0.yaml")


def test_a_missing_config_suggests_one(write):
    for name in "digit-cnn", "digits-cnn.yaml":  # the second may be an edited copy, in another folder
        with pytest.raises(UserError, match=r"did you mean digits-cnn\?"):
            load(name, RunConfig)
    write("run/config.yaml", BASE)
    with pytest.raises(UserError, match=r"did you mean run.config.yaml\?"):
        load("run", RunConfig)


def test_a_file_replaces_a_block_of_another_type(settings):
    own = settings("optimizer: {type: sgd, momentum: 0.5}", "optimizer.class=Mine", "optimizer.file=mine.py").optimizer
    assert (own.type, own.class_name, own.model_extra) == ("python", "Mine", {})


def test_an_override_that_a_later_one_would_wipe_out_is_refused(settings, refusal):
    assert "override 'optimizer.lr=0.5': would be undone" in refusal("", "optimizer.lr=0.5", "optimizer=sgd")
    assert settings("", "optimizer=sgd", "optimizer.lr=0.5").optimizer.lr == 0.5
    assert settings("", "optimizer.lr=0.5", "optimizer={type: sgd}").optimizer.lr == 0.5
