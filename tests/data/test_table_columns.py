"""What becomes of a table's columns: amounts, dates, codes, words, gaps, and how its rows are held out."""

import datetime

import numpy as np
import pandas
import polars
import pytest

from tests.data.test_table_files import in_file_order
from veles_lite import BadFormatError
from veles_lite.automatic import jobs
from veles_lite.automatic.settings import Settings
from veles_lite.testing import assert_close
from veles_lite.units import Dataset, FullyConnected, MeanSquaredError, Training, load_dataset


def rows(cells, **others):
    """With a label that no column gives away."""
    labels = np.random.default_rng(1).choice(["x", "y"], len(cells))
    columns = {"a": cells, **others, "kind": labels}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def features(cells, **settings):
    return in_file_order(load_dataset(rows(list(cells) * 3), label="kind", **settings))[0][: len(cells)]


def planned(table, label="kind", **settings):
    return jobs.plan(table, label, Settings.of({"folds": 1, **settings})).data


def note(cells, **settings):
    return planned(rows(cells, b=np.arange(len(cells)) % 7 / 2), **settings).notes["a"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$315388", "$1,200.50", "-$3", "($40)"], [315388, 1200.5, -3, -40]),
        (["1.200,50 €", "3 €", "€ 4,25", "5"], [1200.5, 3, 4.25, 5]),
        (["12%", "0.5 %", "0.25", "-100%"], [0.12, 0.005, 0.25, -1]),
        (["\uff11\uff0e\uff15", "2", "\N{MINUS SIGN}3", "4"], [1.5, 2, -3, 4]),
        (["1.5 kg", "2 kg", "3kg", "4.25 kg"], [1.5, 2, 3, 4.25]),
    ],
)
def test_amounts_are_numbers(cells, values):
    assert_close(features(cells)[:, 0] / values, np.ones(4))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$1", "$2", "€3", "$4"], r"mixes \$ and €"),
        (["12%", "3%", "14", "4%"], "row 2, column 'a': it has '14', but the column's values are in %"),
        (["1", "2", "-3.4e38", "4"], "row 2, column 'a': '-3.4e38' is too large"),
        (["01/02/2024", "03/04/2024", "05/06/2024", "05/07/2024"], "may have its day or its month first"),
        (["13/02/2024", "03/14/2024", "05/06/2024", "05/07/2024"], "has a day first.*and a month"),
    ],
)
def test_what_could_be_misread_is_refused(cells, message):
    with pytest.raises(BadFormatError, match=message):
        features(cells)


def test_styles_that_start_with_a_number_are_categories():
    assert note(["1Story", "1.5Fin", "2Story", "1.5Unf", "SLvl"] * 9) == "5 categories"


def test_a_recurring_word_among_numbers_stays_a_value_of_its_own():
    x = features(["0", "1", "2", "3+"], missing="fill")
    assert x[:, 1].tolist() == [0, 0, 0, 1]
    assert x[:3, 0].tolist() == [0, 1, 2]


def test_such_a_word_is_not_flagged_as_a_gap():
    x = in_file_order(planned(rows(["0.5", "1", "2", "3+", None] * 9)))[0]
    assert x[:5, 1:].T.tolist() == [[0, 0, 0, 1, 0], [0, 0, 0, 0, 1]]


def test_times_in_other_zones_are_the_same_moments():
    zoned = ["2024-01-02T01:00+02:00", "2024-01-09T20:00-05:00", "2024-02-03T09:30+05:30", "2024-03-01T12:00Z"]
    plain = ["2024-01-01T23:00Z", "2024-01-10T01:00Z", "2024-02-03T04:00Z", "2024-03-01T12:00Z"]
    assert features(zoned).tolist() == features(plain).tolist()


def test_numbers_far_from_zero_keep_their_differences():
    assert features([str(1_700_000_000 + n) for n in range(4)])[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("%Y-%m-%d", {}),
        ("%d.%m.%Y", {}),
        ("%b %d, %Y", {}),
        ("%d-%b-%y", {}),
        ("%Y-%m-%dT00:00:00Z", {}),
        ("%d/%m/%Y", {"day_first": True}),
        ("%m/%d/%Y", {"day_first": False}),
    ],
)
def test_dates_give_the_same_however_they_are_written(pattern, settings):
    days = [datetime.date(2024, month, day) for month, day in [(1, 2), (1, 9), (2, 3), (3, 1)]]
    x = features([day.strftime(pattern) for day in days], **settings)
    assert x.T.tolist() == [[0, 7, 32, 59], [1, 8, 2, 0], [1, 1, 5, 4]]  # days, day of the month, weekday


def test_each_kind_of_column_is_named():
    count, random = 120, np.random.default_rng(0)
    words = ["red", "green", "blue", "small", "large", "round", "flat"]
    assert note([*range(1, 1 + count)]) == "left out: it numbers the rows"
    assert "as identifiers do" in note([f"c{number:x}z" for number in range(count)])
    assert note(["same"] * count) == "left out: it has only one value"
    assert note([f"town {number % 30}" for number in range(count)]) == "30 categories, embedded"
    assert note([f"0{number % 4}100" for number in range(count)]) == "4 categories"
    assert note([" ".join(random.choice(words, 4)) for _ in range(count)]) == "text, as its length and 7 words"
    assert note([" ".join(random.choice(words, 5)) for _ in range(30)] + ["none"] * count).startswith("text")
    assert note([None, *random.normal(size=count)]) == "number; 1 gap filled and flagged"
    assert note([*range(count)], numeric="a") == "number"
    assert note([1, 2, 3] * 40, categorical="a") == "3 categories"


def test_a_gap_gets_the_median_and_a_flag_and_a_row_without_a_label_is_left_out():
    table = [*rows([None, *[1, 2, 2, 2, 50] * 8]), {"a": 7, "kind": ""}]
    data = planned(table)
    x = in_file_order(data)[0]
    assert (x[0].tolist(), x[1].tolist(), len(x)) == ([2, 1], [1, 0], 41)
    assert "1 rows without one are left out" in data.notes["kind"]


@pytest.mark.parametrize("cells", [[f"{n}.5" for n in range(30)], [f"2024-01-{n + 1:02}" for n in range(30)]])
def test_a_cell_that_cannot_be_read_is_named_and_flagged(cells):
    data = planned(rows([*cells, "#DIV/0!"]))
    assert "1 cells of column 'a' can't be read, such as '#DIV/0!'" in data.warnings[0]
    assert data.notes["a"].endswith("; 1 gap filled and flagged")
    assert in_file_order(data)[0][:, -1].nonzero()[0].tolist() == [30]


def test_a_split_by_time_holds_the_latest_out():
    days = np.random.default_rng(0).permutation(50).repeat(2)
    data = load_dataset(rows([str(np.datetime64("2024-01-01") + day) for day in days]), label="kind", time="a")
    held = [sorted({*days[data.names[split]]}) for split in data.splits]
    assert held == [[*range(40)], [*range(40, 45)], [*range(45, 50)]]
    with pytest.raises(BadFormatError, match="Folds would validate on the past"):
        data.folds(3)


def test_no_group_is_in_two_splits_or_folds():
    groups = np.random.default_rng(0).integers(30, size=200)
    data = load_dataset(rows([f"patient {n}" for n in groups], b=np.arange(200) % 7), label="kind", group="a")
    assert data.train.x.shape[1] == 1
    for own in [data, *data.folds(3)]:
        members = [{*groups[names]} for names in own.names.values()]
        assert sum(map(len, members)) == len(set.union(*members)) == 30
    validated = np.concatenate([fold.names["validation"] for fold in data.folds(3)])
    assert sorted(validated) == sorted([*data.names["train"], *data.names["validation"]])


@pytest.mark.parametrize("regression", [False, True])
def test_a_column_that_gives_the_label_away_is_named(regression):
    random = np.random.default_rng(0)
    y = random.normal(size=400) if regression else random.integers(2, size=400)
    frame = pandas.DataFrame({"y": y, "hint": y + random.normal(size=400), "answer": 3 * y + 1})
    (warning,) = load_dataset(frame, label="y", regression=regression).warnings
    assert "'answer' alone all but gives the label away" in warning


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ([">40K", ">40K.", "<=40K"] * 20, "'>40K' and '>40K.' are two classes"),
        (["cat", "cats", "dog"] * 20, "'cat' and 'cats' are two classes"),
        (["a", "b", "?"] * 20, "'?' is taken for a class"),
        (["a"] * 58 + ["b"] * 2, "some classes are rare in train: 'b'"),
    ],
)
def test_classes_that_are_unlikely_to_be_meant(labels, said):
    table = [{"a": number % 7, "kind": label} for number, label in enumerate(labels)]
    assert said in " ".join(load_dataset(table, label="kind").warnings)


def test_placeholders_and_copied_rows_are_named():
    values = np.random.default_rng(0).normal(size=(4, 100))
    values[0, :9] = -999
    said = " ".join(load_dataset(rows(values[0], b=values[1], c=values[2], d=values[3]) * 3, label="kind").warnings)
    assert "column 'a' often has -999" in said
    assert "are copies of rows in train" in said


FRAME = pandas.DataFrame(
    {
        "size": [1.5, 2.0, None, 4.0, 5.5, 6.0] * 3,
        "town": pandas.Categorical(["Ulm", "Köln", "Ulm"] * 6),
        "sold": pandas.to_datetime([f"2024-01-{day:02}" for day in range(1, 19)]),
        "new": [True, False] * 9,
        "price": range(100, 118),
    }
)


def saved(way, folder):
    if way in ("csv", "parquet", "xlsx"):
        getattr(FRAME, f"to_{way.replace('xlsx', 'excel')}")(folder / f"table.{way}", index=False)
        return folder / f"table.{way}"
    return {"pandas": FRAME, "polars": polars.from_pandas(FRAME), "dicts": FRAME.to_dict("records")}[way]


@pytest.mark.parametrize("way", ["parquet", "xlsx", "pandas", "polars", "dicts"])
def test_frames_and_other_files_give_what_a_csv_does(way, tmp_path):
    data, plain = (
        load_dataset(saved(w, tmp_path), label="price", regression=True, missing="fill") for w in (way, "csv")
    )
    assert data.preprocessing == plain.preprocessing
    assert np.array_equal(data.train.x, plain.train.x)
    training = Training(plain, [FullyConnected(1)], MeanSquaredError(), epochs=1)
    training.fit("numpy")
    expected = training.predict(saved("csv", tmp_path))
    assert np.array_equal(training.predict(saved(way, tmp_path)), expected)
    assert np.array_equal(training.predict(FRAME[FRAME.columns[::-1]]), expected)
    assert training.evaluate(saved(way, tmp_path)).rmse == training.evaluate(saved("csv", tmp_path)).rmse


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_a_damaged_file_says_so(tmp_path, suffix):
    path = saved(suffix, tmp_path)
    path.write_bytes(path.read_bytes()[:-90])
    with pytest.raises(BadFormatError, match="can't be read"):
        load_dataset(path, label="price")


def test_a_frame_that_was_given_as_an_array_is_matched_by_name_too():
    frame = pandas.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=[*"abc"])
    training = Training(Dataset((frame, np.ones((20, 1)))), [FullyConnected(1)], MeanSquaredError(), epochs=1)
    training.fit("numpy")
    assert np.array_equal(training.predict(frame[[*"cab"]]), training.predict(frame.to_numpy()))
    with pytest.raises(BadFormatError, match="'c'"):
        training.predict(frame.rename(columns={"c": "d"}))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("a", [20240102, 20240109, 20240203, 20240301]),
        ("a", ["20240102T0000", "2024-W02-2", "20240203", "2024-03-01"]),
        ("a", ["2024-01-02", 45300, "45325", "2024-03-01"]),
        ("saleDate", [45293, 45300, 45325, 45352]),
    ],
)
def test_compact_and_serial_dates_are_dates(name, cells):
    table = [{name: row["a"], "kind": row["kind"]} for row in rows(cells * 3)]
    assert in_file_order(load_dataset(table, label="kind"))[0][:4, 0].tolist() == [0, 7, 32, 59]


def test_other_numbers_of_their_size_are_not():
    assert note([45293, 45300, 45325, 45352] * 9) == note([20240102, 20249999, 20240203, 20240301] * 9) == "number"
    assert features([20240102, 20240109], numeric="a").tolist() == [[0], [7]]


def test_yes_and_no_in_several_spellings_are_two_categories():
    assert note(["True", "yes", "False", "no", "N"] * 9) == "2 categories"


def test_sentences_without_spaces_are_text():
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(["饺子", "面条", "非常好", "太差了", "昨天", "价格", "包装"], 4)) for _ in range(99)]
    (column,) = planned(rows(texts)).preprocessing.table.columns
    assert column.kind == "text"
    assert {"好", "饺子", "太差"} <= {*column.words}
