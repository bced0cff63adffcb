"""A key or an override takes effect, or is refused."""

import pytest

from fastnn import infer
from fastnn.errors import UserError
from tests.trainer.support import resume, text_config, train


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    (folder / "t.csv").write_text("a,note,y\n" + "".join(f"{n},say {n % 3},{'pq'[n % 2]}\n" for n in range(20)))
    data = {"type": "csv", "path": str(folder / "t.csv"), "target": "y"}
    config = {"device": "cpu", "model": "mlp", "data": data, "train": {"batch_size": 4, "steps": 2, "report": False}}
    return config, train(folder / "run", None, config, stop_after=1).folder


@pytest.mark.parametrize("override", ["data.ignore=[a]", "data.categorical=[a]", "data.text=note", "data.context=4"])
def test_what_the_preprocessor_holds_cannot_change(table, override):
    key = override.partition("=")[0]
    with pytest.raises(UserError, match=f"{key}: the model was trained with"):
        infer.evaluate(table[1], [override])
    with pytest.raises(UserError, match=f"{key}: the checkpoint has"):
        resume(table[1], [override], allow_data_change=True)


@pytest.mark.parametrize("override", ["optimizer.lr=1", "train.steps=9", "train.ema_decay=0.5", "data.balance=weights"])
def test_eval_refuses_what_only_training_reads(table, override):
    with pytest.raises(UserError, match=f"{override.partition('=')[0]}: is for training"):
        infer.evaluate(table[1], [override])


def test_eval_takes_what_it_reads_and_what_the_run_had(table):
    overrides = ["train.eval_batch_size=1", "compute.fusion=false", "train.steps=2", "data.ignore=[]"]
    assert infer.evaluate(table[1], overrides) == pytest.approx(infer.evaluate(table[1]))


def test_eval_keeps_the_models_tokenizer_and_says_so(tmp_path, run, caplog):
    train(run, None, text_config(tmp_path, steps=1))
    with pytest.raises(UserError, match=r"data\.tokenizer: the model was trained with 'char'"):
        infer.evaluate(run, ["data.tokenizer=byte"])
    infer.export_hf(infer.load(run, "cpu"), tmp_path / "exported")
    infer.evaluate(tmp_path / "exported", ["data.type=text", f"data.path={tmp_path}/text.txt", "data.tokenizer=byte"])
    assert "data.tokenizer has no effect" in caplog.text


def test_eval_says_when_another_split_may_hold_training_samples(table, caplog):
    infer.evaluate(table[1], ["train.eval_batch_size=1"])
    assert "trained on" not in caplog.text
    infer.evaluate(table[1], ["seed=3"])
    assert "With another seed" in caplog.text


@pytest.mark.parametrize(
    ("config", "key", "value", "reason"),
    [
        ("table", "data.tokenizer", "byte", "data.text names no column"),
        ("table", "train.sample.prompt", "a", "this is not a language model"),
        ("table", "model.freeze_statistics", True, "the model has no BatchNorm"),
        ("text", "data.allow_other_tokenizer", True, "the model is not pretrained"),
    ],
)
def test_an_idle_override_is_refused(config, key, value, reason, table, tmp_path):
    with pytest.raises(UserError, match=f"{key}: has no effect, since {reason}"):
        newer = table[0] | {"data": table[0]["data"] | {"type": "table"}}
        train(tmp_path / "run", {key: value}, newer if config == "table" else text_config(tmp_path, steps=1))
    assert not (tmp_path / "run").exists()


def test_an_idle_override_that_the_release_took_still_trains(tmp_path, caplog):
    assert train(tmp_path / "run", {"data.vocab_size": 300}, text_config(tmp_path, steps=1)).status == "finished"
    assert "data.vocab_size has no effect, since data.tokenizer is not bpe." in caplog.text


def test_an_idle_key_in_a_file_is_refused_unless_the_release_took_it_or_an_override_made_it_so(table, tmp_path, caplog):
    def config(**data):
        return table[0] | {"data": table[0]["data"] | {"val_fraction": 0.3, **data}}

    path = table[0]["data"]["path"]
    with pytest.raises(UserError, match=r"data\.val_fraction: has no effect"):
        train(tmp_path / "new", None, config(type="table", val_path=path))
    train(tmp_path / "old", None, config(val_path=path))
    train(tmp_path / "overridden", {"data.val_path": path}, config(type="table"), stop_after=1)
    assert resume(tmp_path / "overridden").status == "finished"
    assert caplog.text.count("data.val_fraction has no effect, since the validation set is given.") == 2
