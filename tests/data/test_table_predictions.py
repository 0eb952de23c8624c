"""Rows that a model is asked about: each is read as in training, and as it would be alone."""

import csv
import io
import json
import subprocess
import sys

import numpy as np
import pandas
import polars
import pyarrow
import pytest

from tests.cli.test_own_files import in_own_folder, succeed  # noqa: F401
from tests.data.test_table_columns import planned, rows
from veles_lite import BadFormatError
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.table import features_of
from veles_lite.testing import assert_close
from veles_lite.units import FullyConnected, SoftmaxCrossEntropy, Training, load_dataset, load_model


def reader(cells, **settings):
    """Gives the features of cells to a model that was trained on these."""
    form = planned(rows(list(cells) * 9), **settings).preprocessing.table

    def read(source, **dialect):
        source = {"a": source} if isinstance(source, list) else source
        return features_of(source, form, Dialect(**dialect), float).tolist()

    return read


DAYS = ["13/01/2024", "20/02/2024", "27/03/2024", "03/11/2024"]


@pytest.mark.parametrize(
    ("trained", "asked", "same"),
    [
        ([True, False], [1, 0, "1.0", "yes", "N", "TRUE"], [True, False, True, True, False, True]),
        (["no", "yes"], [True, "0"], ["yes", "no"]),
        (["01069", "10115", "00"], [1069, "1069.0", 10115, 0], ["01069", "01069", "10115", "00"]),
        (["31.01.2024", "2024-06-01"], ["2024-01-31", pandas.Timestamp("2024-06-01")], ["31.01.2024", "2024-06-01"]),
        (["08:30", "14:05"], ["14:05:00", "08:30:00"], ["14:05", "08:30"]),
        ([0, 1], [True, "false", "Yes", 0], [1, 0, 1, 0]),
        ([1.5, 2000], ["$1234.5", "$1,234.50", 7], [1234.5, 1234.5, 7]),
        (["$1,200", "$3"], ["$1234.5", "2,500", 3], ["$1,234.50", "$2500", "$3"]),
        (["1,5", "2,25"], [1.234, "1,234", "n/a"], ["1,234", "1,2340", None]),
        (DAYS, [45599, "45599.0", "20241103", 20241103, "2024-W44-7", "03/11/2024"], ["2024-11-03"] * 6),
        (["2024-01-13", "2024-11-03"], ["03.11.2024", "3 Nov 2024"], ["2024-11-03"] * 2),
        (DAYS, ["12/25/2024", "25/12/2024"], ["2024-12-25"] * 2),
        ([20240113, 20240220, 20240327, 20241103], ["2024-02-20", 45342], [20240220] * 2),
    ],
)
def test_other_spellings_mean_the_same(trained, asked, same):
    read = reader(trained)
    assert read(asked) == read(same) == [read([cell])[0] for cell in asked]


def test_leading_zeros_count_only_where_they_tell_categories_apart():
    plain, padded = (reader(codes, categorical=["a"]) for codes in ([1069, 10115], ["01", "1", "02"]))
    assert plain(["01069"]) == plain([1069]) != plain([10115])
    assert padded(["01"]) != padded([1])
    assert padded([2], missing="fill") == padded([9], missing="fill") != padded(["02"])


@pytest.mark.parametrize(
    ("trained", "asked", "message", "told", "same"),
    [
        (DAYS, ["03/11/2024", "12/25/2024"], "trained with the day first", {"day_first": False}, "2024-03-11"),
        (["2024-01-13", "2024-11-03"], ["03/11/2024", "25/12/2024"], "or its month", {"day_first": True}, "2024-11-03"),
        ([1.5, 2000], ["1,200", "3,5"], "decimals or thousands", {"decimal": ","}, 1.2),
        (["1,5", "2,25"], ["1,200", "3.5"], "decimals or thousands", {"decimal": "."}, 1200),
    ],
)
def test_other_rows_never_decide_what_a_cell_means(trained, asked, message, told, same):
    read = reader(trained)
    with pytest.raises(BadFormatError, match=message):
        read(asked)
    assert read(asked, **told)[0] == read([same])[0]


def test_a_file_with_semicolons_may_have_decimal_commas(tmp_path):
    (tmp_path / "new.csv").write_text("a;b\n1,234;x\n3,5;y\n")
    assert reader([1.5, 2000])(tmp_path / "new.csv") == [[1.234], [3.5]]


def test_two_currencies_or_a_percent_sign_among_bare_numbers_are_refused():
    for asked in (["$1", "€2"], ["12%"]):
        with pytest.raises(BadFormatError, match="Write them all alike"):
            reader([1.5, 2000])(asked)


def test_a_known_category_is_no_total_and_a_frame_keeps_its_rows(tmp_path):
    form = planned(rows(["good", "average", "poor"] * 9, b=np.arange(27) % 5 / 2)).preprocessing.table
    for last, kept in (("average", 4), ("Total", 3)):
        frame = pandas.DataFrame({"a": ["good", "poor", "good", last], "b": [1, 2, 3, 2 if kept == 4 else 6]})
        frame.to_csv("new.csv", index=False)
        assert [len(features_of(source, form, Dialect(), float)) for source in ("new.csv", frame)] == [kept, 4]


def test_empty_texts_are_counted(caplog):
    words = ["red", "green", "blue", "small", "large", "round", "flat"]
    reader(" ".join(own) for own in np.random.default_rng(0).choice(words, (99, 4)))(["", None, "red"])
    assert "2 of the 3 cells of column 'a' are filled in" in caplog.text


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: [f"${n * 37.25:,.2f}", f"(${n})", f"-$ {n}e-2", f"+{n}.", f".{n}", "n/a", "soon"][n % 7],
        lambda n: f"{n * 1037.5:,.1f} €".translate(str.maketrans(",.", "\N{NO-BREAK SPACE},")),
        lambda n: f"{n % 90}.5 m{2 + (n == 3)}",
        lambda n: f"\N{MINUS SIGN}{n % 50}%",
        lambda n: f"{n % 16 + 13}/{n % 12 + 1}/2024 {n % 12 + 1}:{n % 60:02} {'AP'[n % 2]}M" if n % 9 else "",
        lambda n: f"{n % 28 + 1} Feb 2024, {n % 24:02}:30:15+0{n % 3}:00",
        lambda n: f"2024-01-{n % 28 + 1:02}T{n % 24:02}:30:15.25-0{n % 3}:00",
    ],
)
def test_arrows_kernels_read_a_long_column_as_python_reads_each_cell(spell):
    cells = [*map(spell, range(1100))]
    read = reader(cells[:120])
    assert read(pyarrow.table({"a": cells})) == read(cells)


@pytest.fixture
def frame():
    """Of a saved model, with more rows and columns than go in one piece."""
    random = np.random.default_rng(0)
    frame = pandas.DataFrame(random.normal(size=(4200, 34)).round(3)).add_prefix("x")
    frame = frame.assign(far=1.7e9 + np.arange(4200) % 9, town=random.choice(["Ulm", 'a "b", c'], 4200))
    frame["kind"] = random.choice(["=yes", "no"], 4200)
    data = load_dataset(frame[:99], label="kind", missing="fill")
    training = Training(data, [FullyConnected(2)], SoftmaxCrossEntropy(), epochs=1)
    training.fit("numpy")
    training.save("model.safetensors")
    return frame


def test_a_frames_numbers_give_what_their_text_does(frame):
    model = load_model("model.safetensors", "numpy")
    for own in (frame, frame.assign(x33=frame["x33"].where(frame.index != 4150))):
        own.to_csv("table.csv", index=False)
        expected = model.predict("table.csv")
        for source in (own, own[own.columns[::-1]], polars.from_pandas(own), own.to_dict("list")):
            assert np.array_equal(model.predict(source), expected)
        assert_close(model.predict(own[4150:4151]), expected[4150:4151])
    with pytest.raises(BadFormatError, match="row 4150, column 'x33': '1e\\+35' is too large"):
        model.predict(own.fillna(1e35))


def test_the_command_writes_what_predict_gives(frame):
    frame.to_csv("a,b.csv", index=False)
    expected = load_model("model.safetensors", "numpy").predict(frame)
    arguments = "predict", "model.safetensors", "a,b.csv", "--keep", "town"
    header, *lines = csv.reader(io.StringIO(succeed(*arguments)))
    records = [*map(json.loads, succeed(*arguments, "--format", "jsonl").splitlines())]
    assert header == ["input", "town", "prediction", "p(=yes)", "p(no)"]
    assert np.array_equal(np.array([line[3:] for line in lines], np.float32), expected)
    assert np.array_equal(np.float32([[*record["probabilities"].values()] for record in records]), expected)
    starts = [[f"a,b.csv:{2 + n}", frame["town"][n], ["=yes", "no"][own.argmax()]] for n, own in enumerate(expected)]
    assert [[*record.values()][:3] for record in records] == starts
    assert [line[:3] for line in lines] == [[*own[:2], own[2].replace("=", "'=")] for own in starts]


@pytest.mark.slow
def test_a_second_command_imports_neither_pandas_nor_the_compiler(frame):
    frame.to_csv("table.csv", index=False)
    command = [sys.executable, "-X", "importtime", "-m", "veles_lite", "predict", "model.safetensors", "table.csv"]
    first, second = (subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True) for _ in range(2))
    assert first.stdout == second.stdout != ""
    assert "pyarrow" in second.stderr
    assert not {"pandas", "veles_lite.ops"} & {*second.stderr.split()}


def test_other_data_needs_no_pyarrow():
    code = "import sys; from veles_lite.units import Training, load_dataset, load_model; load_dataset('digits')\n"
    subprocess.run([sys.executable, "-c", code + "assert 'pyarrow' not in sys.modules"], check=True)
