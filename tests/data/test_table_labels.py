"""Labels are text as typed, every row gets its answer, and splits keep their promises."""

import json
import logging
from datetime import date

import numpy as np
import pytest

from fastnn.data import load_preprocessor
from fastnn.data.base import ModelNeeds
from fastnn.errors import UserError
from tests.data.helpers import opened, read_all, stored_and_loaded


@pytest.fixture(autouse=True)
def every_line(caplog):
    caplog.set_level(logging.INFO, "fastnn")


@pytest.fixture
def save(tmp_path):
    def write(name, **columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows), "utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def table(save):
    """Each column is repeated to 40 rows. `x` tells the rows apart."""

    def make(columns, target="y", **settings):
        columns = {
            "x": [n * n for n in range(40)],
            **{name: (list(cells) * 40)[:40] for name, cells in columns.items()},
        }
        return opened(type="table", path=save("a.csv", **columns), target=target, **settings)

    return make


def rows_of(dataset, split):
    column = dataset.preprocessor.columns[0]
    return np.rint(np.sqrt(abs(dataset.splits[split].inputs[:, 0] * column.std + column.mean))).astype(int)


@pytest.mark.parametrize("task", ["auto", "classification"])
@pytest.mark.parametrize(
    "classes",
    [
        ["1.1", "1.10", "007", "7"],
        ["1.1", "1.10"],
        ["01", "02"],
        ["0.0", "1.0"],
        ["AF", "NA", "OC"],
        ["None", "null", "some", "?"],
        ["No", "Yes"],
        ["FALSE", "TRUE"],
        ["A1", "Ａ1"],
        ["1", "2", "3", "many"],
    ],
    ids=" ".join,
)
def test_classes_are_as_typed(table, tmp_path, classes, task):
    dataset = table({"y": classes}, task=task)
    names = stored_and_loaded(dataset, tmp_path / "c").class_names
    assert sorted(names) == sorted(classes) and sum(dataset.sizes.values()) == 40
    for split, samples in dataset.splits.items():
        assert [names[n] for n in samples.targets] == [classes[row % len(classes)] for row in rows_of(dataset, split)]


def test_spellings_of_one_value_are_merged_with_a_line(table, caplog):
    assert table({"y": ["Yes", "Yes", "YES", "No"]}).preprocessor.class_names == ["No", "Yes"]
    assert "YES = Yes" in caplog.text
    assert table({"y": ["a b", "a  b", "a\u200b b", "c"]}).preprocessor.class_names == ["a b", "c"]
    assert r"'a  b' = 'a b' = 'a\u200b b'" in caplog.text


def test_na_is_no_class_among_numbers_or_where_the_user_says_so(table, caplog):
    assert table({"y": ["a", "b", "NA", "a"]}).info.outputs == 3 and "list it in data.missing" in caplog.text
    assert sum(table({"y": ["a", "b", "NA", "a"]}, missing=["NA"]).sizes.values()) == 30
    assert sum(table({"y": [1, 2, "NA", 1]}).sizes.values()) == 30
    assert table({"n": [1, -999, 3], "y": "ab"}, missing=["-999"]).preprocessor.columns[1].flags_missing


def test_a_category_is_found_however_the_next_program_spells_it(table, save, caplog):
    columns = {"rooms": [4, 5, ""], "land": ["NA", "EU"], "ok": ["True", "False"], "code": ["1.1", "7"], "y": "ab"}
    preprocessor = table(columns, categorical=["rooms", "code"], ignore=["x"]).preprocessor
    new = save("new.csv", rooms=["4.0", "NaN"], land=["", "EU"], ok=["TRUE", "false"], code=["7.0", "1.10"])
    assert [list(column.categories) for column in preprocessor.columns[:2]] == [["", "4", "5"], ["NA", "EU"]]
    assert read_all(preprocessor, new)[1].tolist() == [[0, 1, 0, 1, 0, 0, 1, 0, 1], [1, 0, 0, 0, 1, 1, 0, 0, 0]]
    assert "knows no code called 1.10" in caplog.text


def test_classes_of_another_file_are_matched_by_name(table, save):
    val = save("val.csv", x=[1, 2, 3], y=["10.0", "2", "NA"])
    assert table({"y": [1, 2, 10]}, val_path=val).splits["val"].targets.tolist() == [2, 1]
    with pytest.raises(UserError, match=r"line 3, column 'y': the class '1\.10' is not among"):
        table({"y": ["1.1", "2"]}, task="classification", val_path=save("val.csv", x=[1, 2], y=["2", "1.10"]))


def test_codes_that_are_mostly_numbers_are_a_category(table, caplog):
    dataset = table({"ticket": ["113803", "373450", "A/5 21171", "330877"], "y": "ab"})
    assert dataset.preprocessor.columns[1].width == 4
    assert "ticket has many cells that are not numbers, such as 'A/5 21171'" in caplog.text


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ("Oslo,1,2\nNew York,,\nSan Juan\n# 7,,\n", [2, 3, 4, 5]),
        ("Oslo,1,2\nsum,3,4\n", [2, 3]),
        ("NA,NA,NA\n\n,,\n?,null,\n\n", [2, 5]),
        (",kg,cm\nOslo,1,2\n", [3]),
        ("name,[kg],m2\nOslo,1,2\n", [3]),
    ],
)
def test_predict_answers_every_row_that_can_be_an_input(table, tmp_path, caplog, rows, lines):
    preprocessor = table({"city": ["Oslo", "Rome"], "a": [1, 2], "b": [2, 3], "y": "ab"}, ignore=["x"]).preprocessor
    (tmp_path / "new.csv").write_text("city,a,b\n" + rows)
    assert read_all(preprocessor, tmp_path / "new.csv")[0] == [f"{tmp_path}/new.csv:{line}" for line in lines]
    assert ("2 blank lines inside the table: 3, 4" in caplog.text) == (lines == [2, 5])
    assert ("skipping line 2" in caplog.text) == (lines == [3])


def test_predict_skips_a_total_that_stands_for_a_number_and_refuses_a_slip(table, save, caplog):
    preprocessor = table({"city": ["Oslo", "Rome"], "y": "ab"}).preprocessor
    assert len(read_all(preprocessor, save("new.csv", x=[1, "Total"], city=["Oslo", ""]))[0]) == 1
    assert "skipping line 3 ('Total')" in caplog.text
    with pytest.raises(UserError, match="line 2, column 'x': 'ten' is not a number"):
        read_all(preprocessor, save("new.csv", x=["ten", 1], city=["Oslo", "Rome"]))


def test_training_skips_units_and_keeps_a_last_row_that_has_a_class(save):
    columns = {"word": [*["one", "two"] * 5, "sum"], "n": range(11), "y": [*"ab" * 5, "a"]}
    clean = opened(type="csv", path=save("a.csv", **columns), target="y")
    units = {name: [unit, *cells] for (name, cells), unit in zip(columns.items(), ["", "kg", "label"], strict=True)}
    assert sum(clean.sizes.values()) == 11
    assert opened(type="csv", path=save("a.csv", **units), target="y").fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("cell", "settings", "day"),
    [
        ("5/17/63", {}, date(1963, 5, 17)),
        ("5/17/24", {}, date(2024, 5, 17)),
        ("5/17/24", {"first_year": 1920}, date(1924, 5, 17)),
        *[(cell, {}, date(2020, 1, 1)) for cell in ("2020-01", "2020/01", "01/2020", "Jan 2020", "January-2020")],
    ],
)
def test_short_years_and_months(table, caplog, cell, settings, day):
    column = table({"born": [cell], "y": "ab"}, **settings).preprocessor.columns[1]
    assert (column.kind, column.mean) == ("date", (day - date(1970, 1, 1)).days)
    assert ("has no century" in caplog.text) == (cell.startswith("5/") and not settings)


def test_predict_takes_the_keys_that_its_messages_name(table, save):
    preprocessor = table({"day": ["2024-01-02", "2024-02-01"], "y": "ab"}).preprocessor
    new, clean = save("new.csv", x=['"1,234"'], day=["01/02/2024"]), save("b.csv", x=[1234], day=["2024-02-01"])
    with pytest.raises(UserError, match=r"set data\.decimal"):
        read_all(preprocessor, new)
    told = preprocessor.reading_with(decimal=".", day_first=True)
    np.testing.assert_array_equal(read_all(told, new)[1], read_all(preprocessor, clean)[1])
    with pytest.raises(UserError, match="target"):
        preprocessor.reading_with(target="x")


def test_a_checkpoint_of_format_1_reads_as_it_did(save, tmp_path):
    (tmp_path / "preprocessor.json").write_text(
        json.dumps(
            {
                "format": 1,
                "kind": "table",
                "text": None,
                "length": 0,
                "pad_id": 0,
                "dialect": {"delimiter": ",", "decimal": None, "day_first": False, "encoding": None},
                "target": {"name": "y", "kind": "category", "categories": ["1.1", "7"]},
                "columns": [
                    {"name": "born", "kind": "date", "mean": (date(2063, 5, 17) - date(1970, 1, 1)).days},
                    {"name": "ok", "kind": "category", "categories": ["", "no", "yes"]},
                ],
            }
        )
    )
    path = save("a.csv", born=["5/17/63"] * 2, ok=["Yes", "NA"], y=["007", "1.10"])
    val = opened(type="csv", path=path, target="y", val_fraction=1, fitted=load_preprocessor(tmp_path)).splits["val"]
    assert (val.inputs.tolist(), val.targets.tolist()) == ([[0, 0, 0, 1], [0, 1, 0, 0]], [1, 0])


def test_several_targets_go_back_to_their_units(table, tmp_path):
    dataset = table({"w": [1.5, 2.5, 4], "h": [100, 300]}, target=["h", "w"])
    loaded, rows = stored_and_loaded(dataset, tmp_path / "c"), rows_of(dataset, "val")
    assert (dataset.info.task, dataset.info.input_shape, loaded.target_names) == ("regression", (1,), ["h", "w"])
    expected = [[[100, 300][row % 2], [1.5, 2.5, 4][row % 3]] for row in rows]
    np.testing.assert_allclose(loaded.target_values(dataset.splits["val"].targets), expected, rtol=1e-6)
    swapped = table({"w": [1.5, 2.5, 4], "h": [100, 300]}, target=["w", "h"], fitted=loaded)
    assert swapped.fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"y": ["a; NA", "NA;NA;", "", "a"]}, {"label_separator": ";"}),
        ({"y": ["NA  a", "NA", "", "a"]}, {"label_separator": " ", "task": "multi_label"}),
        ({"y": ["\"['a', 'NA']\"", "['NA']", "[]", "['a']"]}, {"task": "multi_label"}),
        ({"NA": [1, 1, 0, 0], "a": ["Yes", "no", "FALSE", "1.0"]}, {"target": ["NA", "a"]}),
    ],
)
def test_multi_label(table, columns, settings):
    dataset = table(columns, **settings)
    assert (dataset.info.task, dataset.preprocessor.class_names) == ("multi_label", ["NA", "a"])
    expected = np.array([[1, 1], [1, 0], [0, 0], [0, 1]], np.float32)[rows_of(dataset, "train") % 4]
    np.testing.assert_array_equal(dataset.splits["train"].targets, expected, strict=True)
    assert sum(dataset.sizes.values()) == 40


def test_the_test_table_changes_nothing_that_is_trained_on(table, save):
    dataset = table({"y": "ab"}, test_path=save("test.csv", y="bba", x=[1e6, 4, 9]))
    assert dataset.fingerprint == table({"y": "ab"}).fingerprint
    assert (dataset.splits["test"].targets.tolist(), rows_of(dataset, "test").tolist()) == ([1, 1, 0], [1000, 2, 3])
    assert dataset.names["test"] == ["test.csv:2", "test.csv:3", "test.csv:4"]


def test_folds_of_groups_hold_out_each_patient_once(table):
    patients = [f"{n % 10}{'.0' * (n >= 10)}" for n in range(20)]
    folds = [table({"patient": patients, "y": "abb"}, group="patient", folds=5, fold=fold) for fold in range(5)]
    assert sorted(patient for fold in folds for patient in set(rows_of(fold, "val") % 10)) == list(range(10))
    assert {(fold.sizes["val"], fold.info.input_shape) for fold in folds} == {(8, (1,))}


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"y": "ab", "g": "pq"}, {"group": "g", "val_path": "b.csv"}, "both have rows of g p"),
        ({"y": "ab", "g": ["p", "q", ""]}, {"group": "g"}, "line 4, column 'g' is empty"),
        ({"y": "ab"}, {"folds": 3, "val_path": "b.csv"}, "so there are no folds"),
        ({"y": ["a;b", "b"]}, {"task": "multi_label"}, r"set data\.label_separator"),
        ({"y": "ab"}, {"task": "regression", "label_separator": ";"}, "is for multi_label"),
        ({"y": "01", "z": "12"}, {"target": ["y", "z"], "task": "multi_label"}, "line 3, column 'z': '2' is not 1 or"),
        ({"y": "ab", "z": "ab"}, {"target": ["y", "z"], "task": "classification"}, "takes one target"),
        ({"y": "12"}, {"target": ["y", "Y"]}, "listed twice"),
        ({"y": "ab"}, {"sheet": "First"}, "is for a workbook"),
    ],
)
def test_keys_that_cannot_hold_are_refused(table, save, columns, settings, message):
    other = {"val_path": save("b.csv", x=[1], y="a", g="p")} if "val_path" in settings else {}
    with pytest.raises(UserError, match=message):
        table(columns, **settings | other)


def test_a_pair_of_texts_has_a_token_between_them(table, tmp_path):
    dataset = table({"q": ["ab", "a"], "p": ["c", "bc"], "y": "ab"}, text=["q", "p"])
    info, loaded = dataset.info, stored_and_loaded(dataset, tmp_path / "c")
    first, second = read_all(loaded, "ab\tc", "a\tbc")[1]
    assert first.tolist() == [0, 1, info.separator_id, 2, *[info.pad_id] * 4] and second[1] == info.separator_id
    assert info.pad_id < info.separator_id < info.vocabulary
    np.testing.assert_array_equal(read_all(loaded, tmp_path / "a.csv")[1][:2], [first, second])
    with pytest.raises(UserError, match="takes a pair of texts"):
        read_all(loaded, "ab")


def test_a_pretrained_models_texts_get_the_ids_of_transformers(table, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[UNK]", "[CLS]", "[PAD]", "[SEP]", "[MASK]", "a", "b", "c"]
    theirs = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    theirs.save_pretrained(tmp_path / "bert")
    needs = ModelNeeds(context=16, tokenizer=str(tmp_path / "bert"))
    dataset = table({"q": ["a b", "a"], "p": ["c", "B c"], "y": "ab"}, text=["q", "p"], needs=needs)
    assert (dataset.info.input_shape, dataset.info.pad_id, dataset.info.separator_id) == ((8,), 2, 3)
    firsts, seconds = ["a b", "c " * 9], ["c", "b " * 20]  # longer than any of training, and than the context
    ours = read_all(stored_and_loaded(dataset, tmp_path / "c"), *map("\t".join, zip(firsts, seconds, strict=True)))[1]
    assert ours.tolist() == theirs(firsts, seconds, padding=True, truncation=True, max_length=16)["input_ids"]


def test_a_model_from_an_earlier_run_keeps_its_inputs_and_learns_the_classes_anew(table, caplog):
    earlier = table({"city": ["Oslo", "Rome"], "y": "ab"}).preprocessor
    needs = ModelNeeds(earlier=earlier)
    later = table({"new": "123", "city": ["Rome"], "y": "bcd"}, needs=needs, seed=1).preprocessor
    assert (later.columns, later.class_names) == (earlier.columns, ["b", "c", "d"])
    assert "Leaving out new" in caplog.text
    with pytest.raises(UserError, match="takes city as input"):
        table({"city": ["Rome"], "y": "bcd"}, needs=needs, ignore=["city"])


def test_rows_in_memory_are_read_as_a_file_is(table, save):
    preprocessor = table({"city": ["Oslo", "Rome"], "y": "ab"}).preprocessor
    rows = [np.array([1.234, "Rome"], object), np.array([np.nan, "Oslo"], object)]
    expected = read_all(preprocessor, save("new.csv", x=[1.234, ""], city=["Rome", "Oslo"]))[1]
    np.testing.assert_array_equal(preprocessor.convert(rows), expected)
    with pytest.raises(UserError, match="a row is: x, city"):
        preprocessor.convert([np.zeros(3)])
