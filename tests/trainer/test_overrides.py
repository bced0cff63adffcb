"""A key or an override takes effect, or is refused; one that another key makes idle is named."""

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


def test_idle_keys_are_named(table, tmp_path, caplog):
    train(tmp_path / "plain", None, table[0])
    assert "no effect" not in caplog.text
    train(tmp_path / "table", {"data.tokenizer": "byte", "train.sample.prompt": "a"}, table[0])
    train(tmp_path / "text", {"data.vocab_size": 300}, text_config(tmp_path, steps=1))
    train(tmp_path / "images", {"data.augment.erase_area": [0.1, 0.2]}, stop_after=1)
    train(tmp_path / "unfused", {"compute.fusion": False, "compute.recompute": True}, stop_after=1)
    assert [record.message for record in caplog.records if "no effect" in record.message] == [
        "train.sample.prompt has no effect, since this is not a language model.",
        "data.tokenizer has no effect, since data.text names no column.",
        "data.vocab_size has no effect, since data.tokenizer is not bpe.",
        "data.augment.erase_area has no effect, since erase is 0.",
        "compute.recompute has no effect, since compute.fusion is off.",
    ]
