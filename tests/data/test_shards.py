import pickle
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from fastnn.commands.prepare import command
from fastnn.data.base import IGNORED, Shard
from fastnn.data.text import prepare, shards
from fastnn.data.text.preprocessor import TextPreprocessor
from fastnn.data.text.tokenizers import ByteTokenizer
from fastnn.errors import UserError
from tests.data.helpers import opened, stored_and_loaded, training, validation


def llm_c(path, ids, mark=(20240520, 1), dtype="<u2"):
    path.write_bytes(np.array([*mark, len(ids)] + [0] * 253, "<i4").tobytes() + np.array(ids, dtype).tobytes())


def tokens(path, **settings):
    return opened(type="tokens", path=path, context=8, **settings)


def test_windows_come_from_every_shard_and_span_none(tmp_path, device):
    llm_c(tmp_path / "web_train_1.bin", range(30))
    llm_c(tmp_path / "web_train_2.bin", range(100, 105))
    llm_c(tmp_path / "web_train_3.bin", range(70_000, 70_020), (20240801, 7), "<u4")
    llm_c(tmp_path / "web_val_0.bin", range(200, 221))
    dataset = tokens(tmp_path)
    inputs, targets = training(dataset, 128, [0, 1, 127, 128, 900], device)
    np.testing.assert_array_equal(targets, inputs[..., :1] + np.arange(1, 9))
    np.testing.assert_array_equal(targets, inputs + 1)
    assert set(inputs[..., 0].ravel()) == {*range(22), *range(70_000, 70_012)}
    np.testing.assert_array_equal(training(dataset, 128, [900], shard=Shard(1, 2))[0][0], inputs[4, 64:])
    assert validation(dataset, 2, device)[1].ravel().tolist() == [*range(201, 221), *[IGNORED] * 4]
    assert validation(tokens(tmp_path, val_tokens=8))[1].ravel().tolist() == list(range(201, 209))


@pytest.mark.parametrize("settings", [{}, {"dtype": "uint32"}, {"vocab_size": 70_100}])
def test_an_id_of_70000_in_a_bare_file_is_kept_and_the_end_is_held_out(tmp_path, settings):
    np.arange(70_000, 70_100, dtype="<u4").tofile(tmp_path / "all.bin")
    dataset = tokens(tmp_path / "all.bin", val_fraction=0.08, **settings)
    assert validation(dataset)[1].ravel().tolist() == list(range(70_092, 70_100))
    assert training(dataset, 999, [0])[1].max() == 70_091


def test_nanogpts_characters_are_read_from_its_pickle(tmp_path):
    for name in ("train", "val"):
        np.array([0, 1, 2] * 9, "<u2").tofile(tmp_path / f"{name}.bin")
    meta = {"vocab_size": 4, "itos": dict(enumerate("\naé!")), "stoi": {c: n for n, c in enumerate("\naé!")}}
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
    tokenizer = stored_and_loaded(tokens(tmp_path), tmp_path / "checkpoint").tokenizer
    assert (tokenizer.size, tokenizer.decode([1, 2, 3, 0])) == (4, "aé!\n")


def test_an_id_past_the_vocabulary_is_named_at_the_start_or_when_it_is_read(tmp_path, monkeypatch, device):
    ids = np.full(200, 300, "<u2")
    ids[30] = 500
    ids.tofile(tmp_path / "train.bin")
    message = r"train\.bin: token 30 has the id 500, and the vocabulary has 500"
    with pytest.raises(UserError, match=message):
        tokens(tmp_path, vocab_size=500)
    monkeypatch.setattr(shards, "CHECKED_WHOLE", 10)
    monkeypatch.setattr(shards, "_PROBE_TOKENS", 2)
    dataset = tokens(tmp_path, vocab_size=500)
    with pytest.raises(UserError, match=message):
        training(dataset, 64, [0], device)


def test_short_cut_and_changed_shards(tmp_path):
    llm_c(path := tmp_path / "train.bin", range(8))
    with pytest.raises(UserError, match="needs at least 9"):
        tokens(tmp_path)
    llm_c(path, range(50))
    before = tokens(tmp_path)
    llm_c(path, range(1, 51))
    assert tokens(tmp_path).fingerprint != before.fingerprint
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="header promises 50 tokens"):
        tokens(tmp_path)
    with pytest.raises(UserError, match="cut short while in use"):
        training(before, 2, [0])


PEAK = """
import re, sys
from tests.data.helpers import opened, training
for name in sys.argv[1:]:
    training(opened(type="tokens", path=name, context=256, vocab_size=9, dtype="uint16"), 8, range(0, 640, 64))
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and /proc")
def test_memory_is_flat_in_the_size_of_the_corpus(tmp_path):
    files = [tmp_path / "1.bin", tmp_path / "2.bin"]
    for file, size in zip(files, (1 << 28, 1 << 40), strict=True):
        with file.open("wb") as sparse:
            sparse.truncate(size)
    printed = subprocess.run([sys.executable, "-c", PEAK, *files], capture_output=True, text=True, check=True).stdout
    for file in files:
        file.unlink()
    small, terabyte = map(int, printed.split())
    assert terabyte - small < 20_000  # KiB


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe"])
def test_prepared_shards_hold_the_text_and_their_tokenizer(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(prepare, "READ_WHOLE_BYTES", 100)
    texts = ["a long café line\n" * 40, "short\n"]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text, "utf-8")
    arguments = [f"{tmp_path}/*.txt", f"--out={tmp_path}/out", f"--tokenizer={tokenizer}", "--shard-tokens=100"]
    assert CliRunner().invoke(command, arguments, catch_exceptions=False).exit_code == 0
    ids = np.concatenate([np.fromfile(file, "<u2", offset=1024) for file in sorted(tmp_path.glob("out/*.bin"))])
    end = "<|endoftext|>" * (tokenizer == "bpe")
    assert tokens(tmp_path / "out").preprocessor.tokenizer.decode(ids) == end.join([*texts, ""])
    assert "already exists" in str(CliRunner().invoke(command, arguments).exception)


@pytest.mark.parametrize(("name", "fraction"), [("val.bin", 0.01), ("test.bin", 0.01), ("other.bin", 1)])
def test_a_shard_that_cannot_be_trained_on_is_evaluated_whole(tmp_path, name, fraction):
    np.arange(33, dtype=np.uint16).tofile(tmp_path / name)
    settings = {"type": "tokens", "path": tmp_path / name, "context": 8, "val_fraction": fraction}
    with pytest.raises(UserError, match="to train on"):
        opened(**settings)
    fitted = TextPreprocessor(ByteTokenizer(), 8)
    assert validation(opened(fitted=fitted, **settings))[1].ravel().tolist() == list(range(1, 33))
