"""Tables, as spreadsheets and people save them."""

import numpy as np
import pytest

from veles_lite import BadFormatError
from veles_lite.testing import assert_close
from veles_lite.units import SGD, FullyConnected, Loader, MeanSquaredError, SoftmaxCrossEntropy, Training, load_dataset

CLEAN = """width,colour,plant age,kind
1.5,red,7,NA
2.25,green,7,01
1200,blue,7,1
-4,red,7,NA
0.5,grün,7,01
6e-1,blue,7,1
"""
ENCODED = [[1.5, 0, 0, 0, 1, 7], [2.25, 0, 1, 0, 0, 7], [1200, 1, 0, 0, 0, 7], [-4, 0, 0, 0, 1, 7]]
ENCODED += [[0.5, 0, 0, 1, 0, 7], [0.6, 1, 0, 0, 0, 7]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def load(folder, text, name="table.csv", saved_as="utf-8", **settings):
    (folder / name).write_bytes(text.encode(saved_as))
    return load_dataset(folder / name, **{"label": "kind"} | settings)


def in_file_order(data):
    order = np.argsort(np.concatenate(list(data.names.values())))
    return [np.concatenate(side)[order] for side in zip(*data.splits.values(), strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        GERMAN,
        GERMAN.replace("1200", "1.200,0"),
        "sep=;\n" + GERMAN.replace("1200", "1\N{NO-BREAK SPACE}200"),
        CLEAN.replace("1200", '"1,200"').replace("-4", "\N{MINUS SIGN}4"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("kind", "Kind"),
        "Plants by kind,,,\nkind\n\n" + CLEAN.replace("01\n", "01\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("-4,red", "-4,RED.\0 ").replace("ü", "u\N{COMBINING DIAERESIS}"),
    ],
)
def test_every_way_of_saving_gives_the_same(tmp_path, text):
    data = load(tmp_path, text)
    x, y = in_file_order(data)
    assert_close(x, ENCODED, tolerance=1e-9)
    assert [data.classes[label] for label in y] == ["NA", "01", "1"] * 2


def test_another_encoding_must_be_named_unless_a_mark_names_it(tmp_path):
    with pytest.raises(BadFormatError, match=r"is not text in utf-8.*`encoding`"):
        load(tmp_path, CLEAN, saved_as="cp1252")
    assert_close(in_file_order(load(tmp_path, CLEAN, saved_as="cp1252", encoding="cp1252"))[0], ENCODED)
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le"):
        assert_close(in_file_order(load(tmp_path, "\ufeff" + CLEAN, saved_as=encoding))[0], ENCODED)


def test_a_number_that_reads_two_ways_needs_the_decimal_sign(tmp_path):
    text = "a;kind\n1,200;x\n3;x\n4;y\n5;y\n"
    with pytest.raises(BadFormatError, match="'1,200' in line 2, column 'a' may have decimals or thousands"):
        load(tmp_path, text)
    assert [in_file_order(load(tmp_path, text, decimal=sign))[0][0, 0] for sign in ".,"] == pytest.approx([1200, 1.2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.25", ""), r"table.csv, line 3, column 'width': the cell is empty.*`missing`"),
        (CLEAN.replace("2.25", "tall"), r"table.csv, line 3, column 'width': 'tall' is not a number.*`missing`"),
        (CLEAN.replace("2.25", "inf"), "'inf' is not a number"),
        (CLEAN.replace("2.25", "2_5"), "'2_5' is not a number"),
        (CLEAN.replace("green", ""), "line 3, column 'colour': the cell is empty"),
        (CLEAN.replace("7,01", "7,"), "line 3, column 'kind': the cell is empty.*fills no labels"),
        (CLEAN.replace("2.25", '"2,25"'), "has a decimal point, '1.5' in line 2.*and a comma, '2,25' in line 3"),
        (CLEAN.replace("2.25", "2,25"), "line 3: it has 5 cells, but the header has 4"),
        (CLEAN + "1.5,re", "line 8: it has 2 cells"),
        (CLEAN.replace("-4,", "Source: a garden\n-4,"), "line 5: it has 1 cells"),
        (CLEAN + "3,red,5,Total\n", "line 8: 'Total' looks like a row of totals"),
        (CLEAN.replace("green", '"green'), "line 3"),
        (CLEAN + CLEAN, "line 8: the header comes again"),
        ('a,kind\n1.027,x\n"1,5",x\n2.113,y\n', "has a decimal point"),
        (CLEAN.replace("colour", "Width"), "two columns are named 'Width'"),
        (CLEAN.replace("kind", "kinds"), "has no column 'kind'. Did you mean 'kinds'"),
        (CLEAN.partition("\n")[0], "no rows below it"),
        ("\n", "is empty"),
        ("a,kind\n" + "".join(f"name {n},{n % 2}\n" for n in range(30)), "0 features.*as identifiers do"),
        ("a,kind\n" + "".join(f"{n},{n}.5\n" for n in range(30)), "use regress_table"),
        ("a,kind\n1,x\n2,x\n", "at least two classes"),
    ],
)
def test_a_bad_table_says_where_and_why(tmp_path, text, message):
    with pytest.raises(BadFormatError, match=message):
        load(tmp_path, text)


def test_a_quoted_cell_may_hold_anything_and_one_that_swallows_rows_is_named(tmp_path, caplog):
    lines = CLEAN.splitlines()
    notes = ["note", '"one, two,\nthree, ""four"", five, six, 7"', "inf", "1,5".join('""'), "", "2024-13-45", "-3.4e38"]
    text = "".join(f"{line},{note}\n" for line, note in zip(lines, notes, strict=True))
    assert_close(in_file_order(load(tmp_path, text, ignore="note"))[0], ENCODED)
    assert "look like" not in caplog.text
    load(tmp_path, CLEAN.replace("green", '"').replace("grün", '"') + CLEAN.partition("\n")[2])
    assert "line 3: a quoted cell holds what look like 4 rows" in caplog.text


def test_a_class_named_like_its_column_and_codes_that_differ_in_case(tmp_path):
    data = load(tmp_path, ",gene,kind\n0,AA,kind\n1,Aa,1.0\n2,aa,kind\n3,AA,1\n")
    assert (data.preprocessing.table.columns[0].categories, len(data.classes)) == (["AA", "Aa", "aa"], 2)
    assert len(in_file_order(data)[0]) == 4


def test_filling_is_counted_and_has_its_limit(tmp_path, caplog):
    load(tmp_path, CLEAN.replace("2.25", "tall"), missing="fill")
    assert "1 of the 6 cells of column 'width' are filled in" in caplog.text
    with pytest.raises(BadFormatError, match="too many to fill"):
        load(tmp_path, CLEAN, missing="fill", decimal=",")


def test_regression_keeps_the_labels_units_and_the_decimal_sign(tmp_path):
    data = load(tmp_path, GERMAN.replace(";", "\t"), label="plant age", regression=True, ignore="kind")
    assert set(data.test.y) == {7}
    training = Training(data, [FullyConnected(1)], MeanSquaredError(), epochs=1)
    training.fit("numpy")
    assert training.evaluate(data.test).loss == pytest.approx(training.decision.test.loss)
    (tmp_path / "new.tsv").write_text("width\tcolour\n1.200\tblue\n")
    assert_close(training.predict(tmp_path / "new.tsv"), training.predict([ENCODED[2][:-1]]))


def test_settings_for_columns(tmp_path):
    data = load(tmp_path, CLEAN, ignore="Colour", categorical=["plant_age"])
    assert [(c.name, c.categories) for c in data.preprocessing.table.columns] == [("width", None), ("plant age", ["7"])]
    with pytest.raises(BadFormatError, match="needs a `label`, one of: width, colour"):
        load(tmp_path, CLEAN, label=None)
    with pytest.raises(BadFormatError, match="'size' has no meaning"):
        load(tmp_path, CLEAN, size=8)


def test_gaps_are_filled_from_the_train_set(tmp_path):
    text = "a,b,kind\n" + "".join(f"{n * n},u,{n % 2}\n" for n in range(20)) + "NA,,0\n"
    data = load(tmp_path, text, missing="fill")
    known = [(line - 2) ** 2 for line in data.names["train"] if line < 22]
    assert_close(in_file_order(data)[0][-1], [np.mean(known), 0])


def test_features_are_normalized_and_a_constant_one_to_zero(tmp_path, device):
    data = load(tmp_path, CLEAN.replace(",7,", ",0.1,"))
    loader = Loader(data, len(data.train.x))
    loader.initialize(device)
    loader.run()
    batch = loader.output.read()
    assert_close([batch[:, 0].mean(), batch[:, 0].std()], [0, 1.0])
    assert not batch[:, -1].any()
    assert set(batch[:, 1:-1].ravel()) == {0, 1}


def test_a_table_to_predict_on_is_matched_by_name(tmp_path):
    training = Training(load(tmp_path, CLEAN), [FullyConnected(3)], SoftmaxCrossEntropy(), SGD(0.1), epochs=1)
    training.fit("numpy")
    (tmp_path / "new.tsv").write_text("note\tPLANT_AGE\tColour\twidth\nhello\t7\tGreen\t2.25\n\t7\tblue\t1200\n")
    assert_close(training.predict(tmp_path / "new.tsv"), training.predict(ENCODED[1:3]))
    for text, message in [("7\tpink\t1", "line 2, column 'colour': 'pink' didn't occur"), ("7\tred\t", "is empty")]:
        (tmp_path / "new.tsv").write_text(f"plant age\tcolour\twidth\n{text}\n")
        with pytest.raises(BadFormatError, match=message):
            training.predict(tmp_path / "new.tsv")
