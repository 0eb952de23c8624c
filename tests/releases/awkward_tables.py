"""Models of a table with awkward columns. Each release trained them by its own manual, and gave their answers.

Run as a script under a release, with its commit, it wrote that release's files in the folder tables. Never write
them again.
"""

import csv
import datetime
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from veles_lite import units as u

FOLDER = Path(__file__).with_name("tables")
_WORDS = ["quick", "late", "Straße", "broken", "非常好", "太差了", "gift", "ÉTÉ"]


def row(n):
    day = datetime.date(2023, 1, 1) + datetime.timedelta(n * 5)
    return {
        "weight": f"{n % 13},{n % 4 * 25}" if n % 11 else "",
        "size": f"{n % 3 + 1}.{n % 7}00",
        "town": ["Köln", "KÖLN.", "Ulm", "NA", "Aa", "aa"][n % 6],
        "lift": ["True", "False"][n % 2],
        "stamp": str(20230101 + n % 28),
        "rent": f"{n % 9 + 1}.{n * 37 % 1000:03},50 €" if n % 8 else "(3,5 €)",
        "share": f"{n % 40},5 %",
        "rooms": ["1", "2", "3", "4+", "2", "-"][n % 6],
        "built": f"{day:%d/%m/%Y} {n % 24}:30",
        "seen": f"{day}T00:00+0{n % 3}:00",
        "zip": f"0{1000 + n % 19}",
        "clock": str(1_700_000_000 + n * 7 % 50),
        "remark": " ".join(_WORDS[n // 2**bit % 8] for bit in range(4)) if n % 10 else "",
        "y": f"{n % 13 + n % 6},5",
    }


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*rows[0]], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    return name


def weekdays(count):
    days = [datetime.date(2022, 1, 3) + datetime.timedelta(n) for n in range(count)]
    return [{"day": day, "y": day.weekday() + day.month} for day in days if day.weekday() < 5]


def question(name):
    if "forecast" in name:
        return write("asked.csv", weekdays(120))
    return write("asked.csv", [*map(row, range(120, 150)), row(1) | {"town": "Atlantis", "weight": "?", "zip": "99"}])


def answers(name):
    return u.load_model(FOLDER / name, "numpy").predict(question(name))


def record(commit):
    table, names = write("flats.csv", [*map(row, range(120))]), [f"{commit}-plain.safetensors"]
    unread = ["rent", "share", "built", "seen", "remark", "clock"] if commit == "fdb918b" else []
    data = u.load_dataset(table, label="y", regression=True, missing="fill", ignore=unread, categorical=["rooms"])
    u.Training(data, [u.FullyConnected(2), u.FullyConnected(1)], u.MeanSquaredError(), epochs=2).fit("numpy", out="a")
    shutil.copy("a/best.safetensors", FOLDER / names[0])
    if commit != "fdb918b":
        from veles_lite.automatic import tables
        from veles_lite.workflows import forecast

        with mock.patch.object(tables, "BatchEnsemble", partial(tables.BatchEnsemble, hidden=(4,), members=2)):
            u.train(table, "y", out="b", device="numpy", epochs=2, folds=1)
        forecast.workflow(write("days.csv", weekdays(400)), "day", "y", 3, width=4, epochs=2).fit("numpy", out="c")
        for run, name in (("b", "train"), ("c", "forecast")):
            names.append(f"{commit}-{name}.safetensors")
            shutil.copy(f"{run}/best.safetensors", FOLDER / names[-1])
    expected = {name: np.ravel(answers(name)).tolist() for name in names}
    (FOLDER / f"{commit}.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(sys.argv[1])
