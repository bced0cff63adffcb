import gzip
import json

import numpy as np
import pytest
from PIL import Image

from fastnn.data import load_preprocessor, published_preprocessor
from fastnn.data.base import IGNORED, ModelNeeds, Shard
from fastnn.data.text import corpus, pieces, tokenizers
from fastnn.errors import UserError
from tests.data.chats import write_lines
from tests.data.helpers import opened, read_all, stored_and_loaded, training, validation

PROSE = "".join(f"Line {number}: the café’s fox jumps.\n" for number in range(40))
UNSPACED = "".join(map(chr, 0x4E00 + np.random.default_rng(0).integers(23, size=1500)))
DISTINCT = "".join(map(chr, range(0x100, 0x100 + 300)))  # each character's id is its place


@pytest.fixture
def text(tmp_path):
    def make(content=PROSE, context=8, **settings):
        (tmp_path / "a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return opened(ModelNeeds(context=context), type="text", path=tmp_path / "a.txt", **settings)

    return make


def test_training_windows_start_anywhere_and_never_reach_the_held_out_end(text, device):
    inputs, targets = training(text(DISTINCT), 512, [0, 1, 2, 255, 256, 257], device)
    np.testing.assert_array_equal(inputs, inputs[..., :1] + np.arange(8))
    np.testing.assert_array_equal(targets, inputs + 1)
    assert set(inputs[..., 0].ravel()) == set(range(270 - 8))
    np.testing.assert_array_equal(training(text(DISTINCT), 512, [256], shard=Shard(1, 2))[0][0], inputs[4, 256:])


def test_validation_predicts_every_held_out_token_once(text, device):
    ranks = [validation(text(DISTINCT), 3, device, Shard(rank, 2)) for rank in range(2)]
    inputs, targets = (np.concatenate(part).ravel() for part in zip(*ranks, strict=True))
    assert targets.tolist() == [*range(270, 300), IGNORED, IGNORED]
    assert inputs[:30].tolist() == list(range(269, 299))


def test_tiny_shakespeare_is_split_as_nanogpt_splits_it(shakespeare):
    plays = opened(type="text", path=shakespeare)
    assert (len(plays.train), len(plays.val), plays.info.vocabulary) == (1_003_854, 111_540, 65)


@pytest.mark.parametrize(
    "content",
    [
        PROSE.replace("\n", "\r\n").encode("utf-8-sig"),
        *(PROSE.encode(encoding) for encoding in ("utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252")),
        gzip.compress(PROSE.encode()),
    ],
    ids=range(7),
)
def test_other_encodings_are_the_same_text(text, content):
    assert text(content).fingerprint == text().fingerprint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"content": "too short"}, "has 8 tokens, and a context of 8 needs at least 9"),
        ({"content": ""}, "holds no text"),
        ({"content": PROSE.encode() + b"\x81"}, "is not UTF-8, UTF-16 or Windows-1252: .* data.encoding"),
        ({"content": PROSE.encode() + b"\xff", "encoding": "utf-8"}, "line 41: the byte 0xff is not utf-8"),
        ({"content": bytes(range(256))}, "is not a text file"),
        ({"tokenizer": "words"}, "unknown tokenizer 'words'"),
        ({"encoding": "klingon"}, "not a text encoding"),
    ],
)
def test_bad_text_is_refused_with_the_reason(text, arguments, message):
    with pytest.raises(UserError, match=message):
        text(**arguments)


def test_a_folder_and_a_glob_join_their_files_in_order(tmp_path):
    (folder := tmp_path / "books [old]/sub").mkdir(parents=True)
    for name, content in {"b.txt": "b" * 9, "a.txt": "a" * 9 + "\n", ".hidden": "x"}.items():
        (folder / name).write_text(content)
    Image.new("RGB", (8, 8)).save(folder / "c.png")
    (folder / "../z.txt").write_text("z" * 9)
    for path in (folder.parent, folder.parent / "**/*.txt"):
        books = opened(type="text", path=path, context=4)
        decoded = books.preprocessor.tokenizer.decode([*books.train, *books.val])
        assert decoded == "aaaaaaaaa\nbbbbbbbbb\nzzzzzzzzz"
    with pytest.raises(UserError, match="matches no file"):
        opened(type="text", path=folder / "*.md")


@pytest.mark.parametrize("name", ["char", "byte", "bpe"])
def test_a_stored_tokenizer_gives_the_text_back(text, tmp_path, name):
    dataset = text(tokenizer=name, vocab_size=300)
    tokenizer = stored_and_loaded(dataset, tmp_path / "checkpoint").tokenizer
    assert tokenizer.size == dataset.info.vocabulary == {"char": len(set(PROSE)), "byte": 256, "bpe": 300}[name]
    assert tokenizer.decode([*dataset.train, *dataset.val]) == tokenizer.decode(tokenizer.encode(PROSE)) == PROSE
    assert text(tokenizer=name, vocab_size=300).fingerprint == dataset.fingerprint


def test_a_character_outside_the_vocabulary_is_named(text):
    fitted = text().preprocessor
    with pytest.raises(UserError, match=r"'Ω' \(U\+03A9\)"):
        fitted.tokenizer.encode("the Ω")
    other = text("the fox " * 9, fitted=fitted)
    assert other.info.vocabulary == fitted.tokenizer.size and fitted.tokenizer.decode(other.train[:7]) == "the fox"


@pytest.mark.parametrize("content", [PROSE, UNSPACED], ids=["spaced", "unspaced"])
@pytest.mark.parametrize("marks_start", [False, True])
def test_a_long_text_in_short_pieces_has_the_tokens_of_the_whole(monkeypatch, content, marks_start):
    tokenizer = tokenizers.SubwordTokenizer.trained([content], 400)
    if marks_start:
        tokenizer.inner.normalizer = pytest.importorskip("tokenizers").normalizers.Prepend("_")
    monkeypatch.setattr(pieces, "_PIECE", 100)
    given, encode = [], tokenizer._encode_batch
    monkeypatch.setattr(tokenizer, "_encode_batch", lambda texts: given.extend(texts) or encode(texts))
    assert tokenizer.encode(content) == tokenizer.inner.encode(content).ids
    assert max(map(len, given)) < 300


def test_bpe_learns_from_a_bounded_sample_of_text_without_spaces():
    sample = list(pieces.to_learn_from([UNSPACED * 100, "x" * 100_000], 300))
    assert sum(map(len, sample)) <= 2048 * 32 and {"x"} in map(set, sample) and max(map(len, sample)) == 32
    assert "".join(pieces.to_learn_from([PROSE * 100], 300)) == PROSE * 100


def with_start_token(folder, words=("a", "big", "dog")):
    library = pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(["<s>", "</s>", "<eot>", *words])}
    inner = library.Tokenizer(library.models.WordLevel(vocabulary, "a"))
    inner.pre_tokenizer = library.pre_tokenizers.Whitespace()
    inner.add_special_tokens(["<s>", "</s>", "<eot>"])
    inner.post_processor = library.processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", 0), ("</s>", 1)]
    )
    folder.mkdir()
    inner.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    return ModelNeeds(context=4, tokenizer=str(folder))


def test_start_and_end_tokens_are_used_and_stored(tmp_path):
    needs = with_start_token(tmp_path / "model")
    for name in "123":
        (tmp_path / f"{name}.txt").write_text("a big dog")
    dataset = opened(needs, type="text", path=tmp_path / "*.txt")
    assert [*dataset.train, *dataset.val] == [0, 3, 4, 5, 1, 0, 3, 4, 5, 1, 0, 3, 4, 5]
    stored = stored_and_loaded(dataset, tmp_path / "checkpoint")
    assert stored.tokenizer.stop_ids == (1, 2)
    assert read_all(stored, "dog dog a big dog")[1].tolist() == [[0, 3, 4, 5]]
    ((ids, segments),) = stored.tokenizer.encode_inputs(["a big dog"], ["dog"], 5)
    assert (ids.tolist(), segments.tolist()) == ([0, 3, 4, 1, 5], [0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        *({"tokenizer_class": "LlamaTokenizer", "legacy": each} for each in (True, False)),
    ],
    ids=str,
)
def test_ids_are_those_of_transformers_where_it_departs_from_the_file(tmp_path, settings):
    library, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    vocabulary = {each: number for number, each in enumerate(["<unk>", "<s>", "</s>", *"a1Ġ▁", "ĠĠ"])}
    inner = library.Tokenizer(library.models.BPE(vocabulary, [("Ġ", "Ġ")], byte_fallback="legacy" in settings))
    inner.add_special_tokens(["</s>"])
    if "legacy" in settings:
        inner.normalizer = library.normalizers.Sequence(
            [library.normalizers.Prepend("▁"), library.normalizers.Replace(" ", "▁")]
        )
    else:
        steps = [library.pre_tokenizers.Digits(True), library.pre_tokenizers.ByteLevel(False)]
        inner.pre_tokenizer = library.pre_tokenizers.Sequence(steps)
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    content = " a  1</s>a"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(content)
    assert tokenizers.named(str(tmp_path)).encode(content) == theirs != inner.encode(content).ids


def test_another_tokenizer_of_the_same_size_is_refused_unless_allowed(tmp_path):
    needs, other = with_start_token(tmp_path / "model"), with_start_token(tmp_path / "other", ("a", "dog", "big"))
    (tmp_path / "a.txt").write_text("a big dog " * 9)
    settings = {"type": "text", "path": tmp_path / "a.txt"}
    with pytest.raises(UserError, match="allow_other_tokenizer"):
        opened(needs, tokenizer=other.tokenizer, **settings)
    assert opened(needs, tokenizer=other.tokenizer, allow_other_tokenizer=True, **settings).train[2] == 5
    assert opened(needs, tokenizer=with_start_token(tmp_path / "copy").tokenizer, **settings).train[2] == 4


def test_a_published_tokenizer_keeps_ids_past_16_bits_and_parts_documents(tmp_path):
    library = pytest.importorskip("tokenizers")
    inner = library.Tokenizer(library.models.WordLevel({"a": 1, "big": 70_000, "<stop>": 2}, "a"))
    inner.pre_tokenizer = library.pre_tokenizers.Whitespace()
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<stop>"}))
    for name in "12":
        (tmp_path / f"{name}.txt").write_text("a big " * 5)
    needs = ModelNeeds(context=11, tokenizer=str(tmp_path))
    assert set(training(opened(needs, type="text", path=tmp_path / "*.txt"), 4, [0])[1].ravel()) == {1, 2, 70_000}
    assert published_preprocessor(tmp_path, needs).tokenizer.encode("big a") == [70_000, 1]
    with pytest.raises(UserError, match="own tokenizer"):
        opened(needs, type="text", path=tmp_path / "*.txt", tokenizer="char")


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), ("{", "damaged"), ('{"format": 2}', "upgrade fastnn")]
)
def test_a_preprocessor_that_cannot_be_loaded_says_why(tmp_path, content, message):
    if content:
        (tmp_path / "preprocessor.json").write_text(content)
    with pytest.raises(UserError, match=message):
        load_preprocessor(tmp_path)


@pytest.mark.slow
def test_gpt2s_tokenizer_on_tiny_shakespeare_gives_nanogpts_counts(shakespeare):
    plays = opened(type="text", path=shakespeare, tokenizer="hf:openai-community/gpt2")
    assert (len(plays.train), len(plays.val), plays.preprocessor.tokenizer.end_of_text) == (301_966, 36_059, 50_256)


def test_a_whole_text_can_be_evaluated(text):
    targets = validation(text(DISTINCT[:5], fitted=text(DISTINCT).preprocessor, val_fraction=1))[1]
    assert targets.tolist() == [[1, 2, 3, 4, *[IGNORED] * 4]]


def test_a_tokenizers_library_of_another_interface_is_named_with_the_mend(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("tokenizers"), "__version__", "1.0.0")
    (tmp_path / "a.txt").write_text("some words " * 50)
    with pytest.raises(UserError, match="tokenizers<1"):
        opened(type="text", path=tmp_path / "a.txt", tokenizer="bpe")


def test_a_field_of_records_is_read_as_documents(tmp_path, caplog):
    import pyarrow.parquet

    records = [{"id": number, "body": line} for number, line in enumerate(PROSE.splitlines())]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for path in (write_lines(tmp_path / "a.jsonl", records), tmp_path / "a.parquet"):
        dataset = opened(type="text", path=path, field="body", tokenizer="byte")
        assert bytes([*dataset.train, *dataset.val]).decode() == PROSE.strip()
        with pytest.raises(UserError, match=r"(line|record) 1 has no text in `text`.*`body`"):
            opened(type="text", path=path, field="text")
    opened(type="text", path=tmp_path / "a.jsonl")
    assert "data.field" in caplog.text


def test_a_run_that_starts_from_another_keeps_its_tokenizer(text, tmp_path):
    needs, path = ModelNeeds(8, earlier=text(tokenizer="bpe", vocab_size=300).preprocessor), tmp_path / "b.txt"
    path.write_text("Other words altogether. " * 9)
    for name in (None, "bpe"):
        assert opened(needs, type="text", path=path, tokenizer=name).preprocessor.tokenizer is needs.earlier.tokenizer
    with pytest.raises(UserError, match="earlier run"):
        opened(needs, type="text", path=path, tokenizer="byte")


def test_the_limit_is_on_all_the_text_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 3 * len(PROSE) // 2)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(PROSE.encode()))
    opened(type="text", path=tmp_path)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(PROSE.encode()))
    with pytest.raises(UserError, match="fastnn prepare"):
        opened(type="text", path=tmp_path)
