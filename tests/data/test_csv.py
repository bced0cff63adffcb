import numpy as np
import pyarrow as pa
import pytest

from fastnn.data.tables import reading
from fastnn.data.tables.spellings import parse_dates, parse_numbers
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded, validation

CITIES = ["Zürich", "Oslo", "São Paulo"]
ROWS = [["area", "city", "sold", "kind"]] + [
    [f"{900 + 37.25 * n:.2f}", CITIES[n % 3], f"2024-03-{n + 1:02d}", ["flat", "house"][n % 2]] for n in range(20)
]


def written(rows=ROWS, delimiter=",", change=lambda cell: cell):
    return "".join(delimiter.join(map(change, row)) + "\n" for row in rows)


def european(cell):
    if cell[0].isdigit() and "-" in cell:
        return ".".join(cell.split("-")[::-1])
    return f"{float(cell):_.2f} €".replace(".", ",").replace("_", ".") if "." in cell else cell


CLEAN = written()


@pytest.fixture
def table(tmp_path):
    def make(content=CLEAN, target="kind", **settings):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return opened(type="csv", path=tmp_path / "a.csv", target=target, **settings)

    return make


SAVED = {
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": written(delimiter="\t").encode("utf-16"),
    "European": written(delimiter=";", change=european).encode("cp1252"),
    "decimal commas in quotes": written(change=lambda cell: f'"{cell.replace(".", ",")}"'),
    "separator hint": "sep=|\n" + written(delimiter="|"),
    "titles": 'Sales, by "kind\nkind,,,\nTarget:,kind\n,,,\n' + CLEAN,
    "empty rows and columns": written([["", *row, ""] for row in ROWS]).replace("house,\n", "house,\n\n,,,,,\n"),
    "padding": written(delimiter=" , ", change=lambda cell: f'"{cell}"'),
    "index column": written([[str(n or ""), *row] for n, row in enumerate(ROWS)]),
    "repeated header": written([*ROWS[:9], ROWS[0], *ROWS[9:]]),
    "footer": CLEAN + "Total,,,20\n\nExported on Monday\n",
    "header case": CLEAN.replace("kind", " Kind"),
    "invisible": CLEAN.replace("ü", "u\u0308").replace(" ", "\xa0").replace("flat", "flat\u200b\0", 1) + "\x1a",
    "no target": CLEAN + "1.5,Oslo,2024-01-01,\n2.5,Oslo,2024-01-01,#N/A\n",
}


@pytest.mark.parametrize("way", SAVED)
def test_a_spreadsheets_export_is_the_clean_table(table, way):
    assert table(SAVED[way]).fingerprint == table().fingerprint


def test_scales_and_categories_come_from_training_alone(table):
    numbers = table(written([["n", "kind"], *([str(2 * n), row[3]] for n, row in enumerate(ROWS[1:]))]))
    (column,) = numbers.preprocessor.columns
    row = 1 + round((numbers.splits["val"].inputs[0, 0] * column.std + column.mean) / 2)
    changed = table(written([["1e6", "Bern", *old[2:]] if n == row else old for n, old in enumerate(ROWS)]))
    assert changed.preprocessor.columns == table().preprocessor.columns
    assert changed.fingerprint != table().fingerprint
    np.testing.assert_allclose(
        [changed.splits["train"].inputs[:, 0].mean(), changed.splits["train"].inputs[:, 0].std()], [0, 1], atol=1e-6
    )
    assert changed.splits["val"].inputs[0, 1:4].tolist() == [0, 0, 0]


def test_a_missing_number_is_the_mean_and_a_flag_and_a_missing_name_is_a_category(table, tmp_path):
    rows = [["x", "c", "y"], *([["1", "3", "", "n/a"][n % 4], ["a", ""][n % 2], "pq"[n % 2]] for n in range(40))]
    loaded = stored_and_loaded(table(written(rows), "y"), tmp_path / "checkpoint")
    (tmp_path / "new.csv").write_text("extra;c;x\n1;a;2,5\n1;NA;-\n")
    names, inputs = read_all(loaded, tmp_path / "new.csv")
    x = loaded.columns[0]
    assert names == [f"{tmp_path}/new.csv:2", f"{tmp_path}/new.csv:3"]
    np.testing.assert_allclose(inputs, [[(2.5 - x.mean) / x.std, 0, 0, 1], [0, 1, 1, 0]], atol=1e-6)
    (tmp_path / "new.csv").write_text("x\n1\n")
    with pytest.raises(UserError, match="has no column 'c'"):
        read_all(loaded, tmp_path / "new.csv")


def test_one_new_row_is_read_as_the_training_table_was(table, tmp_path):
    dataset = table(SAVED["European"])
    (tmp_path / "1.csv").write_text("area;city;sold\n1.234;Oslo;02.03.2024\n")
    (tmp_path / "2.csv").write_text("area,city,sold\n1234,Oslo,2024-03-02\n")
    first, second = read_all(stored_and_loaded(dataset, tmp_path / "c"), tmp_path / "1.csv", tmp_path / "2.csv")[1]
    np.testing.assert_array_equal(first, second)


def test_regression_targets_go_back_to_their_units(table, tmp_path):
    dataset = table(target="area")
    assert (dataset.info.task, dataset.info.outputs) == ("regression", 1)
    values = stored_and_loaded(dataset, tmp_path / "c").target_values(validation(dataset)[1])
    assert {f"{value:.2f}" for value in values[:, 0]} < {row[0] for row in ROWS}


def test_a_few_whole_numbers_are_classes_in_their_order_unless_told_otherwise(table):
    content = written([["x", "y"], *([str(n * n), ["10", "2.0", "2", "1"][n % 4]] for n in range(20))])
    assert table(content, "y").preprocessor.class_names == ["1", "2", "10"]
    assert table(content, "y", task="regression").info.task == "regression"
    assert table(categorical=["area"], ignore=["sold", "city"]).info.input_shape == (18,)


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_a_text_column_is_tokenized_and_padded_on_the_right(table, tmp_path, tokenizer):
    content = ",text,spam\n" + '0,"win, ""now""\nplease",spam\n1,hi,ham\n' * 5
    dataset = table(content, "spam", text="text", tokenizer=tokenizer)
    info, loaded = dataset.info, stored_and_loaded(dataset, tmp_path / "checkpoint")
    inputs = validation(dataset)[0]
    texts = [loaded.tokenizer.decode(row[: (row != info.pad_id).sum()]) for row in inputs]
    assert sorted(texts) == ["hi", 'win, "now"\nplease'] and inputs.max() < info.vocabulary
    np.testing.assert_array_equal(read_all(loaded, *texts)[1], inputs)
    assert read_all(loaded, "Ω" * 999, tmp_path / "a.csv")[1].shape == (11, *info.input_shape)


def test_quotes_in_an_unquoted_tsv_are_text(table):
    dataset = table("text\tkind\n" + '"open\ta\nclosed"\tb\n' * 5, text="text")
    assert dataset.train_samples + dataset.val_samples == 10


def column(*cells, delimiter=";"):
    return written([["x", "kind"], *([cell, kind] for cell in cells for kind in "ab")], delimiter)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (column("987", "1.234"), {}, r"line 4, column 'x': '1.234' may have .* set data\.decimal"),
        (column("987", '"1,234"', delimiter=","), {}, r"set data\.decimal"),
        (column("987", "1.200", delimiter="\t"), {}, r"set data\.decimal"),
        (column("1,5", "2.5", "3,5"), {}, "line 4, column 'x': '2.5' is not a number like 1234,5"),
        (column("01/02/2024", "03/04/2024"), {}, r"line 2, .* set data\.day_first"),
        (column("13/02/2024", "02/13/2024"), {}, "line 4, column 'x': '02/13/2024' is not a date"),
        (column("1", "2", "about 3"), {}, "line 6, column 'x': 'about 3' is not a number"),
        (column("1", "2", "1e999"), {}, "'1e999' is not a number"),
        (CLEAN + "1,5,Oslo,2024-01-01,flat\n", {}, "line 22: 5 cells, under a header of 4"),
        (CLEAN + '1,"Oslo,2024-01-01,flat\n' + CLEAN, {}, "line 22: .* left open"),
        (CLEAN.replace("city", "area"), {}, "two columns are called 'area'"),
        (CLEAN, {"target": "kinds"}, "no column 'kinds'. Did you mean 'kind'"),
        (CLEAN, {"ignore": ["id"]}, "no column 'id'"),
        (CLEAN, {"ignore": ["area", "city", "sold"]}, "no column to predict from"),
        (CLEAN, {"task": "regression"}, "line 2, column 'kind': 'flat' is not a number"),
        (CLEAN.replace("flat", "house"), {}, "nothing to learn"),
        (written(ROWS[1:]), {}, "put a row of column names"),
        (written(ROWS[:1]), {}, "no rows below its header"),
        ("", {}, "is empty"),
        (b"PK\3\4...", {}, "save it as CSV"),
        ("kind" + ",x" * 20_000 + "\n", {}, "past the limit of 20,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_unclear_or_broken_table_is_refused_with_the_cause(table, content, settings, message):
    with pytest.raises(UserError, match=message):
        table(content, **settings)


def test_keys_settle_what_is_unclear(table):
    assert table(column("987", "1.234"), decimal=",").fingerprint == table(column("987", "1234")).fingerprint
    assert (
        table(column(*["01/02/2024"] * 2), day_first=True).fingerprint == table(column(*["2024-02-01"] * 2)).fingerprint
    )


def test_a_long_cell_is_read_and_one_past_the_limit_is_named(table):
    assert table(column("a" * 200_000, "b"), text="x", context=8).info.input_shape == (8,)
    with pytest.raises(UserError, match="line 22: a cell is past the limit"):
        table(CLEAN + "a" * (reading.MAX_FIELD + 1))


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [
        *[("1,234.5", ".", 1234.5), ("1.234,5", ",", 1234.5), ("1\u202f234,5", ",", 1234.5), ("1’234.5", ".", 1234.5)],
        *[("12,34,567", ".", 1234567), ("($1,200)", ".", -1200), ("-€5", ".", -5), ("5-", ".", -5), ("−.5", ".", -0.5)],
        *[("12,5 %", ",", 0.125), ("1,5E+03", ",", 1500), ('="007"', ".", 7), ("１２", ".", 12)],
        ("1e−2", ".", 0.01),
        *[(cell, ".", None) for cell in ("1,23", "0,123", "1.2.3", "1-2", "--1", "(1", "1_000", "10²", "1 2", "e5")],
    ],
)
def test_numbers(cell, mark, value):
    np.testing.assert_equal(parse_numbers(pa.array([cell]), mark), [np.nan if value is None else value])


@pytest.mark.parametrize("cell", ["1970-02-01", "1970/2/1", "1.2.70", "1-Feb-1970", "February 1st, 1970 12:00 AM"])
def test_dates(cell):
    assert parse_dates(pa.array([cell]), day_first=True, first_year=1940) == [31]


def test_a_second_table_is_validated_whole_with_the_first_ones_scales(table, tmp_path):
    (tmp_path / "b.csv").write_text(written([ROWS[0], ROWS[2], ROWS[4]], ";", european), "utf-8")
    dataset = table(val_path=tmp_path / "b.csv", day_first=True)
    assert (dataset.train_samples, dataset.splits["val"].targets.tolist()) == (20, [1, 1])
    np.testing.assert_array_equal(dataset.splits["val"].inputs, dataset.splits["train"].inputs[[1, 3]])
    again = table(written(ROWS[:3]), fitted=dataset.preprocessor, val_fraction=1)
    np.testing.assert_array_equal(validation(again)[0], dataset.splits["train"].inputs[:2])
    with pytest.raises(UserError, match="nothing to train on"):
        table(val_fraction=1)


def test_counts_can_reach_the_loss_as_they_are(table):
    dataset = table(
        written([["x", "y"], *([str(n * n), str(n % 3)] for n in range(20))]), "y", standardize_targets=False
    )
    assert (dataset.info.task, set(dataset.splits["train"].targets[:, 0])) == ("regression", {0, 1, 2})


def test_validation_rows_are_named_by_their_lines(table):
    dataset = table("A title\n" + CLEAN, target="area")
    areas = dataset.preprocessor.target_values(validation(dataset)[1])[:, 0]
    assert dataset.names["val"] == [f"a.csv:{round((area - 900) / 37.25) + 3}" for area in areas]
    assert len(areas) == 2


def test_a_value_far_from_those_of_training_is_pointed_out(table, tmp_path, caplog):
    (tmp_path / "b.csv").write_text(written([ROWS[0], ROWS[1], ["90000", *ROWS[2][1:]], ["", *ROWS[3][1:]]]))
    read_all(table().preprocessor, tmp_path / "b.csv")
    (message,) = [each for each in caplog.messages if "far from" in each]
    assert "line 3, column 'area': '90000'" in message and "more rows" not in message


@pytest.mark.parametrize("spelling", ["\t", "\\t", "tab"])
def test_a_tab_can_be_typed_on_the_command_line(table, spelling):
    assert table(written(delimiter="\t"), delimiter=spelling).fingerprint == table().fingerprint


def test_a_short_row_is_pointed_out_unless_it_is_a_skipped_total(table, caplog):
    table(CLEAN + "Total,20\n", target="area")
    assert "absent" not in caplog.text
    table(CLEAN + "950.5,Oslo\nTotal,20\n", target="area")
    assert "the last cells of lines 22 are absent" in caplog.text
