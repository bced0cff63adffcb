import pytest

from fastnn.config import load, validate
from fastnn.errors import DeviceUnavailableError, UserError
from fastnn.trainer.settings import RunConfig


def test_all_problems_come_together_in_reading_order(write, refusal):
    write("base.yaml", "model: {name: mlp}\ndata: {type: digits}\nprecision: bf61")
    text = "extends: base.yaml\nlr: 0.1\noptimizer:\n  weight_deacy: 0.1\n  lr: -1\nseed: 1\nseed: 2"
    assert refusal(text, "train.steps=many").splitlines() == [
        "6 problems in the config:",
        "  base.yaml:3: precision: must be one of auto, fp32, tf32, bf16, fp16, fp8, but is 'bf61'; did you mean bf16?",
        "  run.yaml:2: lr: unknown key here; did you mean optimizer.lr?",
        "  run.yaml:4: optimizer.weight_deacy: unknown key; did you mean weight_decay?",
        "  run.yaml:5: optimizer.lr: must be at least 0, but is -1",
        "  run.yaml:7: seed: is given twice, on lines 6 and 7: keep one",
        "  override 'train.steps=many': train.steps: must be a whole number, but is 'many'",
    ]


@pytest.mark.parametrize(
    ("text", "start", "hint"),
    [
        ("optimizer:\n  learning_rate: 1", "2: optimizer.learning_rate", "did you mean lr?"),
        ("train:\n  Batch-Size: 1", "2: train.Batch-Size", "did you mean batch_size?"),
        ("max_iters: 1", "1: max_iters", "did you mean train.steps?"),
        ("train:\n  lr: 1", "2: train.lr", "did you mean optimizer.lr?"),
        ("train:\n  zebra: 1", "2: train.zebra", "the keys here are batch_size, "),
        ("optimizer.lr: 1", "1: optimizer.lr", "`optimizer: {lr: ...}`"),
        ("optimizer: {lr:0.1}", "1: optimizer.lr:0.1", "`lr: 0.1`"),
        ("optimizer:\n  lr:0.1", "1: optimizer", "space"),
        ("optimizer: {lr: 0,001}", "1: optimizer.001", "a comma ends a value"),
        ("optimizer:\n  lr: 0,001", "2: optimizer.lr", "write numbers as 0.5"),
        ("optimizer:\n  lr: 0.1# low", "2: optimizer.lr", "a space before its #"),
        ("optimizer:\n  lr:", "2: optimizer.lr", "must be a number, but is empty"),
        ("optimizer:\n  lr: .inf", "2: optimizer.lr", "finite"),
        ("optimizer:\n  type: adamww", "2: optimizer.type", "did you mean adamw?"),
        ("optimizer:\n  betas:\n    - 0.9\n    - 2", "4: optimizer.betas.1", "less than 1"),
        ("optimizer:\n  groups:\n    - match: {a: b}", "3: optimizer.groups.0.match", "must be text or a list"),
        ("data:\n  val_fraction: 0.1", "1: data.type", "is missing: give one of "),
        ("data:\n  type: csv\n  path: a.csv", "1: data.target", "is missing (the column to predict)"),
        ("data:\n  type: csv\n  path: a\n  taget: b", "4: data.taget", "did you mean target?"),
        ("data:\n  type: text\n  path: a\n  val_fraction: 10%", "4: data.val_fraction", "write 10% as 0.1"),
        ("data:\n  type: npz\n  path: ''", "3: data.path", "must be a path"),
        ('data:\n  type: npz\n  path: "sets\\01.npz"', "3: data.path", "a backslash starts an escape"),
        ("seed: 1\nname: ../outside", "2: name", "--out"),
        ("seed: 1\ntrain: [1]", "2: train", "must be a block"),
    ],
)
def test_one_mistake_gives_one_message(refusal, text, start, hint):
    message = refusal(text)
    assert message.startswith(f"run.yaml:{start}: ")
    assert hint in message
    assert "\n" not in message


def test_a_later_error_gets_its_line_once_and_keeps_its_class(write):
    loaded = load(write("run.yaml", "model: {name: mlp}\ndata: {type: digits}\ndevice: cuda"), RunConfig)
    with pytest.raises(DeviceUnavailableError) as caught, loaded.located(), loaded.located():
        raise DeviceUnavailableError("there is no GPU", ("device",))
    assert str(caught.value) == "run.yaml:3: device: there is no GPU"
    with pytest.raises(UserError, match=r"^no key$"), loaded.located():
        raise UserError("no key")


def test_each_problem_of_a_later_check_gets_its_own_line(write):
    loaded = load(write("run.yaml", "data: digits\nmodel:\n  file: x.py\n  class: x\n  b: y"), RunConfig)
    with pytest.raises(UserError, match=r"run.yaml:4: model.class: .*\n.*run.yaml:5: model.b: "), loaded.located():
        validate(dict[str, int], loaded.settings.model.options, ("model",))
