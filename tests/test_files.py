import gzip
import os
import random
import tracemalloc

import pytest

from fastnn.data.charsets import TooLargeError, read_text
from fastnn.files import atomic, decode

WESTERN = ["café", "Köln", "naïve", "São Paulo", "9 €", "“so”", "£5", "20 °C", "élève", "Ærø", "12", "2,5", "fox"]
OTHER = ["中文", "привет", "😀", "γειά", "한국어", "encoding: cp1252"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_small_tables_are_read_back_as_written(encoding):
    choose = random.Random(0)
    for _ in range(40):
        words = choose.sample(WESTERN if encoding == "cp1252" else WESTERN + OTHER, 4)
        rows = [["name", "kind"], *(choose.choices(words, k=2) for _ in range(choose.choice([1, 3, 30])))]
        text = "".join(choose.choice(",;\t").join(row) + "\n" for row in rows)
        assert decode(text.encode(encoding)).text == text


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b[0m\n" * 30, "élève\t12\télève\t12\n", "😀😀\n", "=== ###\n", ""])
def test_odd_utf8_is_still_utf8(text):
    assert decode(text.encode()) == (text, None)


def test_a_guess_is_named_with_the_key_that_overrules_it(tmp_path, caplog):
    (path := tmp_path / "towns.csv").write_bytes("town\nŁódź\n".encode("cp1250"))
    read_text(path)
    assert "read as Windows-1252" in caplog.text and "data.encoding" in caplog.text
    assert read_text(path, "cp1250") == "town\nŁódź\n"


def test_a_limit_holds_for_what_is_unpacked_and_takes_no_memory(tmp_path):
    (path := tmp_path / "a.gz").write_bytes(gzip.compress(b"a" * 2**20) * 32)
    tracemalloc.start()
    with pytest.raises(TooLargeError, match="unpacks to more than the limit"):
        read_text(path, limit=2**25 - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 and len(read_text(path, limit=2**25)) == 2**25


def test_a_failed_write_leaves_what_was_there_and_names_the_file(tmp_path):
    (path := tmp_path / "result").write_text("old")
    with pytest.raises(OSError) as raised, atomic(path) as partial:
        partial.write_text("new")
        raise OSError(28, "No space left on device")
    assert raised.value.filename == str(path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_files_beside_it_come_too_with_the_usual_mode(tmp_path):
    (plain := tmp_path / "plain").touch()
    for text in ("first", "second"):
        with atomic(tmp_path / "model") as partial:
            partial.write_text(text)
            partial.with_name("model.data").write_text(text)
            os.chmod(partial.with_name("model.data"), 0o600)
    assert (tmp_path / "model.data").read_text() == "second"
    assert (tmp_path / "model.data").stat().st_mode == plain.stat().st_mode
