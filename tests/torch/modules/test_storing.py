"""A stored module opens without PyTorch, and a damaged one is refused with its fault."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.damage import damage_a_module, with_graph_text
from tests.releases import torch_module
from veles_lite import BadFormatError
from veles_lite.testing import assert_close
from veles_lite.units import load_model


def test_a_stored_module_predicts_and_trains_without_pytorch():
    code = "import sys; sys.modules['torch'] = None; from tests.releases.torch_module import answers; print(answers())"
    ours = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    for found, expected in zip(ours, json.loads((torch_module.FOLDER / "expected.json").read_text()), strict=True):
        assert_close(np.array(found), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]]}", "]", "damaged .JSONDecodeError"),
        ('"Capture"', '"Path"', "holds a 'Path', perhaps of a later version"),
        ('{"Ref":[', '{"Ref":[1,', "a Ref has other fields"),
        ("linear.default", "system.default", "has the operator 'system.default'"),
        ('"float32"', '"O"', "'O' is no type of numbers"),
        ('"head.bias"', '"__class__"', "needs the array '__class__'"),
        ('"head.bias"', '"graph"', "needs the array '.?graph'"),
        ('{"Ref":["gru_input"]}', '{"Ref":["other"]}', "uses 'other' before"),
        ('["ge"', '["eval"', "a condition has the function 'eval'"),
        ("tokens.shape[1]", "tokens.shape[2]", r"a condition has the size 'tokens.shape\[2\]'"),
        ("[1.0,2.0,", '["1; }",2.0,', "a constant holds no numbers"),
        ("[1],[1],[1]", '[1],["2; }"],[1]', "padding|doesn't fit this input, or is damaged"),
        ('[1,{"Ref":["sym_size_int"]},3]', '[1,{"Ref":["sym_size_int"]},4]', "weights or first memory don't fit"),
        ("[1],[1],[1]", "[1],[1000000000000],[1]", "limit|too large|at most"),
    ],
)
def test_a_damaged_graph_is_refused(tmp_path, old, new, message):
    def damaged(text):
        assert old in text
        return text.replace(old, new)

    with_graph_text(torch_module.SNAPSHOT, tmp_path / "damaged.safetensors", damaged)
    with pytest.raises(BadFormatError, match=message):
        load_model(tmp_path / "damaged.safetensors", "numpy").predict(torch_module.X)


def test_random_edits_work_or_are_refused(tmp_path):
    """A short run of what fuzz_readers.py does at length."""
    refusals = 0
    for seed in range(20):
        damage_a_module(torch_module.SNAPSHOT, path := tmp_path / f"{seed}.safetensors", random.Random(seed))
        try:
            load_model(path, "numpy").predict(torch_module.X)
        except BadFormatError:
            refusals += 1
    assert 0 < refusals < 20
