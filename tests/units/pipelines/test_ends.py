"""Which variables of `read` and `write` are watched."""

import numpy as np
import pytest

from veles_lite import Sink
from veles_lite.units.pipelines.ends import End


def functions():
    names, table, nested, data = ["a", "b"], {"a": 1}, {"a": []}, np.zeros((2, 2))

    def add_to_a_view(item):
        row = data[item]
        row += 1

    def count(item):
        table[item] += 1

    def store(item):
        data[item] = table[item]

    def forget(item):
        del table[item]

    return [
        (lambda item: table[names[item]] * data[item], []),
        (lambda item: names.append(item), []),
        (store, []),
        (lambda item: names.append(item) or len(names), ["names"]),
        (lambda item: names.append(item) or names[0], ["names"]),
        (lambda item: names.pop()[0], ["names"]),
        (lambda item: nested["a"].pop(), ["nested"]),
        (lambda item: np.add(data, 1, out=data), ["data"]),
        (add_to_a_view, ["data"]),
        (count, ["table"]),
        (forget, ["table"]),
    ]


@pytest.mark.parametrize(("function", "watched"), functions())
def test_only_what_may_be_state_is_watched(function, watched):
    assert [name.rpartition(".")[2] for name in End(Sink(), function).variables.values()] == watched
