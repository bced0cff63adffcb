import pytest

from fastnn.data.tables.reading import read_table
from fastnn.errors import UserError


def test_a_value_that_spells_a_wanted_name_never_drops_rows_in_silence(tmp_path, caplog):
    path = tmp_path / "pairs.csv"
    path.write_text("first,second,score\n" + "old,new,1.5\n" * 5 + "book,text,6.35\nbad,good,2\n")
    with pytest.raises(UserError, match="first"):
        read_table(path, ["text"], ("data", "text"))
    path.write_text("first,second\n" + "old,new\n" * 5 + "book,text\nbad,good\n")
    read_table(path, ["text"], ("data", "text"))
    assert "row 7 is taken as the header, so 6 full rows above it are left out" in caplog.text
