"""What is written in any format is read back."""

import csv
import gzip
import io
import json
import random
import zipfile
from datetime import date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from fastnn.data import labels
from fastnn.data.tables import one_hot, records
from fastnn.data.tables.reading import read_table
from fastnn.data.tables.spellings import parse_dates, parse_numbers, usual_numbers
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, training, validation

COLUMNS = {
    "area": [None if n == 3 else 900.125 + n for n in range(20)],
    "rooms": [n % 7 for n in range(20)],
    "city": [["Zürich", "NA", "007", None][n % 4] for n in range(20)],
    "sold": [date(2024, 3, n + 1) for n in range(20)],
    "seen": [datetime(2024, 3, 1, n, 30) for n in range(20)],
    "new": [n % 3 == 0 for n in range(20)],
    "kind": [["flat", "house"][n % 2] for n in range(20)],
}
FORMATS = ["csv", "tsv", "csv.gz", "jsonl", "json", "parquet", "xlsx"]


def save(path, columns):
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        parquet.write_table(pa.table(columns), path)
    elif path.suffix == ".xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in [list(columns), *rows]:
            book.active.append(row)
        book.save(path)
    elif "json" in path.suffix:
        lines = [json.dumps(dict(zip(columns, row, strict=True)), default=str) for row in rows]
        path.write_text("\n".join(lines) if path.suffix == ".jsonl" else f"[{','.join(lines)}]")
    else:
        text = io.StringIO()
        csv.writer(text, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([columns, *rows])
        path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(text.getvalue().encode()))
    return path


@pytest.mark.parametrize("suffix", FORMATS[1:])
def test_every_format_trains_and_predicts_as_csv_does(tmp_path, suffix):
    paths = [save(tmp_path / f"a.{each}", COLUMNS) for each in ("csv", suffix)]
    clean, other = (opened(type="table", path=path, target="kind") for path in paths)
    assert [column.kind[0] for column in other.preprocessor.columns] == list("nncddc")
    np.testing.assert_array_equal(other.splits["train"].inputs, clean.splits["train"].inputs)
    expected = read_all(clean.preprocessor, paths[0])[1]
    np.testing.assert_array_equal(read_all(clean.preprocessor, paths[1])[1], expected)
    np.testing.assert_array_equal(read_all(other.preprocessor, paths[0])[1], expected)


def random_text(generator, pieces):
    return "".join(generator.choices(pieces, k=generator.randint(0, 5))).strip()


@pytest.mark.parametrize("seed", range(60))
def test_any_cells_come_back_on_their_lines(tmp_path, seed):
    generator = random.Random(seed)
    pieces = ["a", "Ü", "中", "😀", "1", "0.10", " ", ",", ";", "\t", "|", '"', '""', "'", "\\", "\n", "NA"]
    delimiter, names = generator.choice(",;\t|"), [f"c{n}" for n in range(generator.randint(2, 5))]
    text, rows, lines = io.StringIO(), [], []
    writer = csv.writer(text, delimiter=delimiter, quoting=generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    text.write(generator.choice(["", "A title\r\n\r\n"]))
    writer.writerow(names)
    for _ in range(generator.randint(1, 30)):
        row = [random_text(generator, pieces) for _ in names]
        if any(row):
            rows.append(row)
            lines.append(text.getvalue().count("\n") + 1)
        written = row + [""] * generator.choice([0, 0, 0, 2])
        while written and not written[-1] and generator.random() < 0.5:
            written.pop()
        writer.writerow(written)
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"])))
    table = read_table(tmp_path / "a.csv", names)
    assert list(map(list, zip(*map(table.texts, names), strict=True))) == rows
    assert table.lines.tolist() == lines


@pytest.mark.parametrize("seed", range(28))
def test_any_set_of_labels_comes_back_as_typed(tmp_path, seed):
    generator = random.Random(seed)
    words = ["NA", "null", "None", "N/A", "nan", "Yes", "no", "a b", "A1", "Ａ1", "é", "É", "x,y", '"', "-", "sum"]
    names = generator.sample(words, 4) + generator.choice([["1.1", "1.10", "2"], ["007", "7", "1e3"]])
    typed = generator.sample(names * 4, 28)
    path = save(tmp_path / f"a.{FORMATS[seed % len(FORMATS)]}", {"y": typed, "x": typed})
    dataset = opened(type="table", path=path, val_path=path, target="y", categorical=["x"])
    (column,), val = dataset.preprocessor.columns, dataset.splits["val"]
    assert [dataset.preprocessor.class_names[number] for number in val.targets] == typed
    assert [column.categories[number] for number in val.inputs.argmax(1)] == typed
    assert labels.matched(names[::-1], names).tolist() == list(range(7))[::-1]


@pytest.mark.parametrize(("separator", "mark"), [("", "."), (",", "."), ("’", "."), (".", ","), ("\u202f", ",")])
@pytest.mark.parametrize(("positive", "negative"), [("{}", "-{}"), ("${}", "(${})"), ("{} €", "−{} €")])
def test_any_number_comes_back(separator, mark, positive, negative):
    generator = np.random.default_rng(0)
    values = (generator.normal(size=200) * 10.0 ** generator.integers(-1, 9, 200)).round(2)
    digits = [f"{abs(value):_.2f}".replace(".", mark).replace("_", separator) for value in values]
    cells = [(negative if value < 0 else positive).format(each) for value, each in zip(values, digits, strict=True)]
    np.testing.assert_array_equal(parse_numbers(pa.array(cells), mark), values)


@pytest.mark.parametrize(
    "form", ["%d.%m.%Y %H:%M", "%m/%d/%y %I:%M %p", "%Y-%m-%dT%H:%MZ", "%d %b %Y, %H:%M:%S", "%B %d, %Y %H:%M"]
)
def test_any_date_comes_back(form):
    minutes = np.random.default_rng(0).integers(-15_000_000, 36_000_000, 200)
    cells = [(datetime(1970, 1, 1) + timedelta(minutes=each)).strftime(form) for each in minutes.tolist()]
    np.testing.assert_array_equal(parse_dates(pa.array(cells), form.startswith("%d"), 1940), minutes / 1440)


@pytest.mark.parametrize(
    ("mark", "cells"),
    [(".", ["$1,234.50", "-£7", "$-0.07", "NA", "7%", "-1,000.1 %"]), (",", ["", "1.234,5 €", "-7,1%", "12.000"])],
)
def test_the_quick_way_gives_the_same_numbers_or_none(mark, cells):
    np.testing.assert_array_equal(
        usual_numbers(pa.array(["x", *cells])[1:], mark), parse_numbers(pa.array(cells), mark)
    )
    assert all(usual_numbers(pa.array([*cells, odd]), mark) is None for odd in ("1,23.4,5", "-$-1", "1 2", "$5%"))


@pytest.mark.parametrize(("typed", "cell"), [('"a, b"', "a, b"), ('"a, ""b"""', 'a, "b"'), ('"a, "', "a,")])
def test_a_space_may_stand_before_a_quoted_cell(tmp_path, typed, cell):
    (tmp_path / "a.csv").write_text(f'x, "y", z\n1, {typed}, "c"\n')
    table = read_table(tmp_path / "a.csv", ["y"])
    assert [table.cell(name, 0) for name in "xyz"] == ["1", cell, "c"]


def test_categories_that_stay_coded_give_the_same_batches(tmp_path, monkeypatch, device):
    columns = {"n": COLUMNS["area"], "code": [f"c{n % 17}" for n in range(20)], "kind": COLUMNS["kind"]}
    settings = {"type": "table", "path": save(tmp_path / "a.csv", columns), "target": "kind", "val_fraction": 0.4}
    whole = opened(**settings)
    monkeypatch.setattr(one_hot, "_WORTH_SAVING", 0)
    coded = opened(**settings)
    assert coded.splits["train"].inputs.shape[1] <= 3 and coded.fingerprint == whole.fingerprint
    np.testing.assert_equal(training(coded, 4, range(3), device), training(whole, 4, range(3)))
    np.testing.assert_equal(validation(coded, device=device), validation(whole))


def test_what_is_no_date():
    cells = ["30.2.2024", "0.1.2024", "1.13.2024", "2024-02-30", "1.1.2024 25:00", "1.1.202", "2019-20", "1 Ma 2024"]
    assert np.isnan(parse_dates(pa.array(cells), True, 1940)).all()


def test_a_workbooks_sheet_is_found_by_its_columns_or_named(tmp_path, caplog):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me"])
    for title, first in (("2023", 1.234), ("2024", 5.678)):
        sheet = book.create_sheet(title)
        for row in [["Sales"], [], [None, "x", "typed", "y"], *[[None, first, "1,5", y] for y in "ab" * 3]]:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    dataset = opened(type="csv", path=tmp_path / "a.xlsx", target="y")
    assert [column.mean for column in dataset.preprocessor.columns] == pytest.approx([1.234, 1.5])
    assert "reading the sheet '2023', and not 2024" in caplog.text
    table = read_table(tmp_path / "a.xlsx", ["y"], sheet="2024")
    assert (table.cell("x", 0), table.place("x", 0)) == ("5.678", f"{tmp_path}/a.xlsx, row 4, column 'x'")
    with pytest.raises(UserError, match=r"no sheet '2025'\. It has: Sheet, 2023, 2024"):
        read_table(tmp_path / "a.xlsx", ["y"], sheet="2025")


@pytest.mark.parametrize(("delimiter", "text"), [(" ", 'a   b\n 1  "x y"\n'), ("§", 'a§b\n1§"x y"\n')])
def test_runs_of_spaces_and_any_character_can_be_the_delimiter(tmp_path, delimiter, text):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    table = read_table(tmp_path / "a.txt", ["a"], delimiters=delimiter)
    assert (table.texts("a"), table.texts("b")) == (["1"], ["x y"])


def test_json_may_lack_fields_and_hold_nan_or_half_an_emoji(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": NaN}\n\n{"b": "hi \\ud83d"}\n{"a": 1}')
    table = read_table(tmp_path / "a.jsonl", ["a"])
    assert (table.texts("a"), table.texts("b")) == (["", "", "1"], ["", "hi \\ud83d", ""])
    assert table.lines.tolist() == [1, 3, 4]


def test_parquet_as_pandas_writes_it(tmp_path):
    columns = {
        "x": pa.array([1.5, float("nan"), None, 4] * 5, pa.float32()),
        "c": pa.array([" a", "b"] * 10, pa.large_string()).dictionary_encode(),
        "at": pa.array([86400 * 10**9 + 1] * 20, pa.timestamp("ns", "Europe/Oslo")),
        "tags": [["p", "q;r"], [], None, ["p"]] * 5,
        "photo": [b"\xff\xd8"] * 20,
        "__index_level_0__": range(20),
    }
    path = save(tmp_path / "a.parquet", columns)
    dataset = opened(type="csv", path=path, val_path=path, target="tags", ignore=["photo"])
    x, c, at = dataset.preprocessor.columns
    assert (x.mean, x.flags_missing, c.categories, at.mean) == (2.75, True, ["a", "b"], 1)
    assert dataset.preprocessor.class_names == ["p", "q;r"]
    assert dataset.splits["val"].targets[:4].tolist() == [[1, 1], [0, 0], [0, 0], [1, 0]]
    with pytest.raises(UserError, match=r"'photo' .* holds binary.* data\.ignore"):
        opened(type="csv", path=path, target="tags")
    assert next(records.read_records(path)).fields["tags"] == ["p", "q;r"]


@pytest.mark.parametrize("suffix", ["csv.gz", "parquet", "xlsx"])
def test_the_limit_holds_for_what_is_unpacked(tmp_path, monkeypatch, suffix):
    path = save(tmp_path / f"a.{suffix}", {"y": ["a" * 1000] * 200})
    reader = {"csv.gz": "delimited", "parquet": "records", "xlsx": "workbook"}[suffix]
    monkeypatch.setattr(f"fastnn.data.tables.{reader}.MAX_BYTES", 100_000)
    assert path.stat().st_size < 10_000
    with pytest.raises(UserError, match=r"unpacks .* the limit"):
        read_table(path, ["y"])


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("parquet", "not a whole Parquet"), ("xlsx", r"not a whole \.xlsx"), ("jsonl", r"line \d+, .* is not JSON")],
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix, message):
    path = save(tmp_path / f"a.{suffix}", COLUMNS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=message):
        read_table(path, ["kind"])


def test_another_archive_is_no_workbook(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "x,y\n1,2\n")
    with pytest.raises(UserError, match="unpack it"):
        read_table(tmp_path / "a.zip", ["y"])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_lists_are_labels_and_never_pass_for_vectors(tmp_path, suffix):
    def open_with(x, y, **settings):
        return opened(
            type="table", path=save(tmp_path / f"a.{suffix}", {"x": x * 6, "y": y * 6}), target="y", **settings
        )

    assert open_with([1, 2], [["a", "b"], ["c"]]).preprocessor.class_names == ["a", "b", "c"]
    assert open_with([1, 2], [[0, 2], [1]]).info.task == "multi_label"
    for vectors in [[0, 1, 1], [1, 0, 0]], [[0.5, 2.0], [1.5, 3.0]]:
        with pytest.raises(UserError, match="y holds vectors"):
            open_with([1, 2], vectors)
        with pytest.raises(UserError, match=r"'x' .* holds lists"):
            open_with(vectors, ["a", "b"])
    assert open_with(vectors, ["a", "b"], categorical=["x"]).info.input_shape == (2,)
