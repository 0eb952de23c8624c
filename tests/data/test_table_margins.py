"""Units, totals and notes around a table's rows, and the files that tables come in."""

import numpy as np
import openpyxl
import pandas
import polars
import pyarrow
import pytest

from tests.data.test_table_files import CLEAN, ENCODED, GERMAN, in_file_order, load
from veles_lite import BadFormatError
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.table import Table
from veles_lite.testing import assert_close
from veles_lite.units import load_dataset

HEADER, BODY = CLEAN.split("\n", 1)
TOWNS = "town,size,age,kind\nUlm,1.5,3,a\nKiel,2,4,b\nBonn,4,9,a\nUlm,8,1,b\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "1200.85,,42,Total\n", "line 8 holds totals"),
        (CLEAN + "Total,,42,\n", "line 8 holds totals"),
        (CLEAN + "1200.85,Sum,42,\n200.1,Average,7,\n", "line 9 holds totals"),
        (CLEAN + "1200.85,,42,\n", "line 8 holds totals"),
        (GERMAN + "1.200,85;Gesamt;42;\n", "line 8 holds totals"),
        (f"{HEADER}\ncm,,years,\n{BODY}", "line 2 holds units"),
        (f"{HEADER}\n[m/s],(name),[-],-\n{BODY}", "line 2 holds units"),
        (CLEAN + "Source: a garden\n", "line 8 holds a note"),
        (CLEAN + "\nMeasured in May, by hand\n* estimated,,,\n", "line 10 holds a note"),
        (CLEAN + "1200.85,,42,Total\n,,,\nPrinted on Monday,,,\n", "line 8 holds totals"),
    ],
)
def test_what_stands_around_the_rows_is_named_and_left_out(tmp_path, text, said):
    data = load(tmp_path, text)
    assert_close(in_file_order(data)[0], ENCODED)
    assert said in " ".join(data.warnings)


@pytest.mark.parametrize(
    ("last", "rows"),
    [
        ("\nAll figures from the census,,,", 4),
        ("Note: estimated,,,", 4),
        ("Bad Homburg,,,a", 5),
        ("Kiel,15.5,17,a", 5),
        ("Jena,3,2,b", 5),
    ],
)
def test_a_last_row_of_data_stays(tmp_path, last, rows):
    assert len(in_file_order(load(tmp_path, TOWNS + last, missing="fill"))[0]) == rows


@pytest.mark.parametrize(
    "text",
    ['a,kind\n"1,200",x\n800,y\n5,x\n7,y\n"2,012",Total', "a;b;kind\n1.200;0,5;x\n800;1;y\n5;1;x\n7;1;y\n2.012;3,5;"],
)
def test_totals_are_found_among_numbers_that_read_two_ways(tmp_path, text):
    data = load(tmp_path, text, decimal="," if ";" in text else ".")
    assert in_file_order(data)[0][:, 0].tolist() == [1200, 800, 5, 7]


def test_a_sum_by_chance_stays_and_a_last_row_with_a_comma_too_many_is_refused(tmp_path):
    (tmp_path / "new.csv").write_text("size,kind\n1,\n2,\n3,\n6,\n")
    assert Table(tmp_path / "new.csv", ["size"], Dialect()).count == 4
    with pytest.raises(BadFormatError, match="line 6: it has 5 cells"):
        load(tmp_path, TOWNS + "Bad Ems,2,25,3,a")


def test_a_first_row_with_a_stray_word_is_no_row_of_units(tmp_path):
    with pytest.raises(BadFormatError, match="line 2, column 'size': 'absent' is not a number"):
        load(tmp_path, TOWNS.replace("Ulm,1.5,3", "Jena,absent,"))


@pytest.mark.parametrize("count", [1, 300])
def test_lines_are_counted_past_blank_ones_breaks_in_quotes_and_odd_endings(tmp_path, count):
    rows = ['Ulm,1,"a"', "", '"Bad\r\nEms",2,b,,', " , ,", 'Kiel, "3,000.5", a', '"Bad\r\nEms", "4",b']
    data = load(tmp_path, "title\r\n\r\ntown,size,kind\r\n" + "".join(f"{row}\r\n" for row in rows * count))
    assert sorted(np.concatenate([*data.names.values()]))[-4:] == [8 * count + n for n in (-4, -2, 1, 2)]
    assert in_file_order(data)[0][:, -1].tolist() == [1, 2, 3000.5, 4] * count


def test_a_large_file_stays_on_disk_and_gives_the_same(tmp_path, monkeypatch):
    body = "".join(f'"Bad\nEms",{n}.5,the {n % 7} {n % 9},{"ab"[n % 2]}\n\nUlm,,,a\n' for n in range(60))
    text = f"Title\ntown,size,remark,kind\n{body}Source: a census\n"
    small = load(tmp_path, text, saved_as="utf-16", missing="fill")
    monkeypatch.setattr("veles_lite.data.rows.IN_MEMORY_BYTES", 100)
    large = load(tmp_path, text, saved_as="utf-16", missing="fill")
    assert isinstance(large.train.x.stored, np.memmap)
    assert (large.warnings, large.names["train"].tolist()) == (small.warnings, small.names["train"].tolist())
    assert np.array_equal(large.train.x, small.train.x)


def test_a_hidden_sheet_is_passed_over(tmp_path):
    book = openpyxl.Workbook()
    for sheet, factor in ((book.active, 100), (book.create_sheet("shown"), 1)):
        for row in [["Sizes"], [], ["size", "kind"], ["cm"], *([factor * n, "ab"[n % 2]] for n in range(1, 7))]:
            sheet.append(row)
        sheet.append([21 * factor, "Total"])
    book.active, book.worksheets[0].sheet_state = 1, "hidden"
    book.save(tmp_path / "table.xlsx")
    assert in_file_order(load_dataset(tmp_path / "table.xlsx", label="kind"))[0].ravel().tolist() == [*range(1, 7)]


FRAME = pandas.DataFrame({"size": np.arange(40) / 2, "town": ["Kiel"] * 20 + ["Ulm"] * 20, "kind": [*"ab"] * 20})


def features(source):
    data = load_dataset(source, label="kind")
    return data.preprocessing.table.names, in_file_order(data)[0].tolist()


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    FRAME.to_parquet(tmp_path / "by-town", partition_cols=["town"])
    (tmp_path / "by-town/_SUCCESS").touch()
    assert features(tmp_path / "by-town") == features(FRAME)

    FRAME[:1].astype({"size": int}).to_parquet(tmp_path / "by-town.parquet")
    FRAME[1:].to_parquet(tmp_path / "rest.parquet")
    with pytest.raises(BadFormatError, match="only one has the column 'town'"):
        features(tmp_path)
    (tmp_path / "by-town").rename(tmp_path / ".aside")
    assert features(tmp_path) == features(FRAME)
    for name, split in (("by-town", "train-0"), ("rest", "test-0")):
        (tmp_path / f"{name}.parquet").rename(tmp_path / f"{split}.parquet")
    with pytest.raises(BadFormatError, match="holds the splits test and train"):
        features(tmp_path)


@pytest.mark.parametrize(
    ("frame", "names"),
    [
        (FRAME.sample(frac=0.7, random_state=0), ("size", "town")),
        (FRAME.rename_axis("step"), ("step", "size", "town")),
        (FRAME.set_index("town"), ("town", "size")),
    ],
)
def test_an_index_is_a_column_only_if_it_has_a_name(tmp_path, frame, names):
    frame.to_parquet(tmp_path / "table.parquet")
    assert features(frame)[0] == names
    assert features(tmp_path / "table.parquet") == features(pyarrow.Table.from_pandas(frame)) == features(frame)


@pytest.mark.parametrize("rows", [12, 1200])
def test_every_type_of_column_gives_what_its_text_does(tmp_path, rows):
    n = np.arange(rows)
    frame = pandas.DataFrame(
        {
            "gaps": pandas.array([None if own % 5 == 0 else own % 7 for own in n], "Int64"),
            "single": (n / 4).astype(np.float32),
            "flag": pandas.array([None if own % 6 == 0 else own % 2 == 0 for own in n], "boolean"),
            "key": pandas.array([None if own % 6 == 0 else 2**60 + own % 3 for own in n], "Int64"),
            "level": pandas.Categorical(np.array(["low", "high", None])[n % 3]),
            "band": pandas.cut(n % 9, 3),
            "zoned": pandas.date_range("2024-03-01", periods=rows, freq="31h", tz="Europe/Berlin"),
            "day": pandas.date_range("2024-01-01", periods=rows).date,
            "kind": n % 2,
        }
    )
    frame.to_csv(tmp_path / "table.csv", index=False)
    portable = frame.astype({"band": str})
    portable.to_parquet(tmp_path / "table.parquet")
    sources = tmp_path / "table.csv", tmp_path / "table.parquet", frame, polars.from_pandas(portable)
    text, *typed = (load_dataset(source, label="kind", missing="fill", categorical="key") for source in sources)
    assert len(text.preprocessing.table.columns[3].categories) == 3
    for data in typed:
        assert np.array_equal(data.train.x, text.train.x)
