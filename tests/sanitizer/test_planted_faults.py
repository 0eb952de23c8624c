"""Typical faults in a user's kernel, each of which must be caught and explained."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.backends import KERNEL_BACKENDS, open_backend
from tests.sanitizer.own_units import COLUMNS, COUNT, ROWS, unit_of
from veles_lite import DeviceError, Grid
from veles_lite.testing import MismatchError, check_parity

X = np.random.default_rng(0).uniform(1, 9, (ROWS, COLUMNS)).astype(np.float32)
PIXELS = np.random.default_rng(0).integers(50_000, 65_536, (ROWS, COLUMNS)).astype(np.uint16)
TWICE = "FOR_EACH(i, COUNT) output[i] = 2 * input[i];"
CELLS = "FOR_EACH(i, COUNT) { const int row = i / COLUMNS, column = i % COLUMNS; %s }".replace("i % C", "i %% C")
REVERSAL = """LOCAL_ARRAY float tile[GROUP_SIZE];
tile[LOCAL_ID] = input[GLOBAL_ID];
%s
output[GLOBAL_ID] = tile[GROUP_SIZE - 1 - LOCAL_ID];"""
TREE_SUM = """LOCAL_ARRAY float tile[GROUP_SIZE];
tile[LOCAL_ID] = input[GLOBAL_ID];
BARRIER();
for (int step = GROUP_SIZE / 2; step; step /= 2) {
  if (LOCAL_ID < step) tile[LOCAL_ID] += tile[LOCAL_ID + step];
  %s
}
if (LOCAL_ID == 0) output[GROUP_ID] = tile[0];"""


def twice(x):
    return 2 * x


def row_sums(x):
    return x.sum(1)


def largest_of_pairs(x):
    return np.maximum(x, np.append(x.flat[1:], -np.inf).reshape(x.shape))


def histogram(x):
    return np.bincount(x.astype(int).ravel(), minlength=9)


class Fault(NamedTuple):
    body: str
    message: str
    reference: object = twice
    options: dict = {}  # noqa: RUF012
    input: np.ndarray = X


COUNTING = {"types": ("float", "int"), "dtype": np.int32, "role": "updates"}
FAULTS = {
    "one past the end": Fault(
        "FOR_EACH(i, COUNT + 1) output[i] = 2 * input[min(i, COUNT - 1)];",
        r"Mine on \w+: kernel 'mine' in mine.cl wrote 1 value past the end of output \(6×16\), at index 96\.",
    ),
    "one before the start": Fault(
        "FOR_EACH(i, COUNT) output[i - 1] = 2 * input[i];", r"wrote 1 value before the start of output .*index -1\."
    ),
    "one short": Fault(
        "FOR_EACH(i, COUNT - 1) output[i] = 2 * input[i];",
        r"never writes 1 of the values of output \(6×16\), in the last row and the last column",
    ),
    "starts at one": Fault(
        "FOR_EACH(i, COUNT) if (i) output[i] = 2 * input[i];", "never writes 1 .* in the first row and the first column"
    ),
    "a column short": Fault(
        CELLS % "if (column < COLUMNS - 1) output[i] = 2 * input[i];", r"never writes 6 .*\), in the last column\."
    ),
    "unwritten where 0 is right": Fault(
        "FOR_EACH(i, COUNT) if (input[i] > 5) output[i] = 255;",
        "never writes",
        lambda x: 255 * (x > 5),
        {"types": ("float", "uchar"), "dtype": np.uint8},
    ),
    "no bounds check": Fault(
        "output[GLOBAL_ID] = input[GLOBAL_ID];", "wrote 32 values past the end of output .* from 96 to 127", np.copy
    ),
    "adds past the end": Fault(
        TWICE + "if (GLOBAL_ID == 0) output[COUNT + 3] += 1;", "wrote 1 value past the end of output .* index 99"
    ),
    "a wrong stride in writing": Fault(
        CELLS % "output[row * (COLUMNS + 1) + column] = 2 * input[i];", "wrote 5 values past the end of output"
    ),
    "a wrong stride in reading": Fault(
        CELLS % "output[i] = 2 * input[row * (COLUMNS + 1) + column];",
        r"reads outside input \(6×16\), and that reaches output \(6×16\), in the last row and the last 5 columns",
    ),
    "swapped strides": Fault(
        CELLS % "output[i] = 2 * input[column * ROWS + row];", "The right values are there, in other places"
    ),
    "shifted": Fault(
        CELLS % "output[i] = 2 * input[row * COLUMNS + max(column - 1, 0)];",
        r"in all but the first column\. The values are shifted by one along axis 1",
    ),
    "reads before the start": Fault(
        "FOR_EACH(i, COUNT) output[i] = 2 * input[i] + 0 * input[i - 1];",
        "reads outside input .* in the first row and the first column",
    ),
    "a stray read that NaN wouldn't show": Fault(
        "FOR_EACH(i, COUNT) output[i] = fmax(input[i], input[i + 1]);",
        "reads outside input .* in the last row and the last column",
        largest_of_pairs,
    ),
    "changes its input": Fault(
        "FOR_EACH(i, COUNT) output[i] = input[i] *= 2;", r"changed its input input \(6×16\), everywhere"
    ),
    "accumulates into the output": Fault(
        "FOR_EACH(row, ROWS) for (int i = 0; i < COLUMNS; i++) output[row] += input[row * COLUMNS + i];",
        r"reads output \(6\) before writing it",
        row_sums,
    ),
    "accumulates into scratch memory": Fault(
        "FOR_EACH(i, COUNT) output[i] = work[i] += 2 * input[i];",
        r"reads work \(96\) before writing it, and that reaches output",
        options={"scratch": COUNT},
    ),
    "an accumulator without a first value": Fault(
        "FOR_EACH(row, ROWS) { float sum; for (int i = 0; i < COLUMNS; i++) sum += input[row * COLUMNS + i];"
        "output[row] = sum; }",
        "reads the variable 'sum' at mine.cl:2 without a first value",
        row_sums,
    ),
    "groups add to one counter": Fault(
        "FOR_EACH(i, COUNT) output[(int)input[i]] += 1;",
        "race between work-groups: several write the same elements",
        histogram,
        COUNTING,
    ),
    "work-items add to one counter": Fault(
        "FOR_EACH(i, COUNT) output[(int)input[i]] += 1;",
        "race between the work-items of a group: several write the same elements",
        histogram,
        COUNTING | {"grid": Grid(1, 32)},
    ),
    "a group reads the one before": Fault(
        "output[GROUP_ID] = input[GROUP_ID * COLUMNS] + (GROUP_ID ? output[GROUP_ID - 1] : 0);",
        r"has a race: when its work-items run in the opposite order, output \(6\) differs in all but the first value",
        lambda x: np.cumsum(x[:, 0]),
        {"grid": Grid(ROWS)},
    ),
    "a group reads the next one": Fault(
        "output[GROUP_ID] = input[GROUP_ID * COLUMNS] + (GROUP_ID < ROWS - 1 ? output[GROUP_ID + 1] : 0);",
        "race between work-groups: one reads what another writes",
        lambda x: np.cumsum(x[::-1, 0])[::-1],
        {"grid": Grid(ROWS)},
    ),
    "no barrier": Fault(
        REVERSAL % "",
        r"has a race.*A BARRIER\(\) may be missing",
        lambda x: x.reshape(3, 32)[:, ::-1],
        {"grid": Grid(3, 32)},
    ),
    "an int overflows": Fault(
        "FOR_EACH(i, COUNT) output[i] = (int)((uint)input[i] * input[i]);",
        r"multiples of 2\^32, as when an integer of 32 bits overflows",
        lambda x: x.astype(np.int64) ** 2,
        {"types": ("ushort", "float")},
        PIXELS,
    ),
    "a short overflows": Fault(
        "FOR_EACH(i, COUNT) output[i] = (ushort)(input[i] + input[i]);",
        r"everywhere\. They are off by multiples of 2\^16",
        lambda x: 2.0 * x,
        {"types": ("ushort", "float")},
        PIXELS,
    ),
    "an integer is off by one": Fault(
        "FOR_EACH(i, COUNT) output[i] = input[i] - (i == 20);",
        r"at \(1, 4\), but should be \d+\. 1 of 96 values differ, in the row at 1 and the column at 4",
        np.copy,
        {"types": ("ushort", "ushort"), "dtype": np.uint16},
        PIXELS,
    ),
    "divides as integers": Fault(
        "FOR_EACH(i, COUNT) output[i] = input[i] / 1000;",
        "lost their fractions",
        lambda x: x / 1000,
        {"types": ("ushort", "float")},
        PIXELS,
    ),
    "a float among doubles": Fault(
        "FOR_EACH(i, COUNT) output[i] = 2 * (float)input[i];",
        "only as precise as float32",
        options={"types": ("double", "double"), "dtype": np.float64},
        input=X / np.float64(3),
    ),
    "a wrong factor": Fault("FOR_EACH(i, COUNT) output[i] = 3 * input[i];", r"everywhere\. They are 1.5 times"),
    "zeroes all beside a hot pixel": Fault(
        "FOR_EACH(i, COUNT) output[i] = input[i] > 100 ? input[i] : 0;",
        r"95 of 96 values are off by more than rtol.*in all but the first value\. They are 0",
        np.copy,
        input=np.where(np.arange(COUNT).reshape(X.shape) == 0, 65535, X / 9).astype(np.float32),
    ),
}
FAR_FAULTS = {
    "reads far off": Fault(
        CELLS % "output[i] = 2 * input[row * 40000000 + column];",
        r"kernel 'mine' in mine.cl crashed at index 40,000,0\d\d of input \(6×16\)",
    ),
    "writes far before": Fault(
        TWICE + "if (GLOBAL_ID == 0) output[-70000] = 1;", r"crashed at index -70,000 of output \(6×16\)"
    ),
}
# The stand-in for CUDA's driver sees these itself, before any trial does.
STAND_IN = {
    name: "kernel 'mine' in mine.cl failed"
    for name in [*FAR_FAULTS, *filter(lambda name: "race" in FAULTS[name].message, FAULTS)]
}


def check(folder, label, fault, **settings):
    make = unit_of(folder, fault.body, fault.reference, **fault.options)
    return check_parity(make, open_backend(label), input=fault.input, **settings)


@pytest.mark.parametrize("name", FAULTS | FAR_FAULTS)
@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_a_fault_is_caught_and_explained(label, name, tmp_path):
    fault = (FAULTS | FAR_FAULTS)[name]
    with pytest.raises(MismatchError, match=STAND_IN.get(name, fault.message) if label == "cuda" else fault.message):
        check(tmp_path, label, fault)


SOUND = {
    "plain": Fault(TWICE, ""),
    "a read outside that reaches nothing": Fault(
        "FOR_EACH(i, COUNT) { const float next = input[i + 1];"
        "output[i] = i + 1 < COUNT ? fmax(input[i], next) : input[i]; }",
        "",
        largest_of_pairs,
    ),
    "atomics": Fault("FOR_EACH(i, COUNT) atomic_add(output + (int)input[i], 1);", "", histogram, COUNTING),
    "scratch memory": Fault(
        "FOR_EACH(i, COUNT) { work[i] = input[i]; output[i] = 2 * work[i]; }", "", options={"scratch": 2 * COUNT}
    ),
    "complex numbers": Fault(
        "FOR_EACH(i, 2 * COUNT) output[i] = i % 2 ? -input[i] : input[i];",
        "",
        np.conj,
        {"dtype": np.complex64},
        (X + 1j * X[::-1]).astype(np.complex64),
    ),
    "doubles": Fault(
        "FOR_EACH(i, COUNT) output[i] = input[i] / 7;",
        "",
        lambda x: x / 7,
        {"types": ("double", "double"), "dtype": np.float64},
        X / np.float64(3),
    ),
    "differences of large pixels": Fault(
        "FOR_EACH(i, COUNT) output[i] = 0.1f * input[i] - 0.1f * input[i ^ 1];",
        "",
        lambda x: 0.1 * x - 0.1 * x.reshape(-1, 2)[:, ::-1].reshape(x.shape),
        {"types": ("ushort", "float")},
        np.where(np.arange(COUNT).reshape(X.shape) == 0, 0, 60000 + PIXELS % 9).astype(np.uint16),
    ),
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_a_sound_kernel_passes(label, name, tmp_path):
    assert check(tmp_path, label, SOUND[name]) < 1e-6


@pytest.mark.parametrize("label", ["opencl", "cuda"])
def test_a_missing_barrier_among_others_is_caught(label, tmp_path):
    def tree_sum(barrier):
        return Fault(TREE_SUM % barrier, "", lambda x: x.reshape(3, 32).sum(1), {"grid": Grid(3, 32)})

    assert check(tmp_path, label, tree_sum("BARRIER();")) < 1e-6
    with pytest.raises(MismatchError, match="race" if label == "cuda" else r"opposite order.*BARRIER\(\)"):
        check(tmp_path, label, tree_sum(""))


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_a_hang_is_a_failed_check_and_the_next_one_works(label, tmp_path):
    endless = Fault(TWICE + "while (((GLOBAL volatile float*)input)[0] > 0) {}", "")
    with pytest.raises(MismatchError, match=r"kernel 'mine' in mine.cl hangs: it didn't end within 0.5 s"):
        check(tmp_path, label, endless, timeout=0.5)
    assert check(tmp_path, label, SOUND["plain"]) < 1e-6


def test_a_crash_with_no_address_names_the_kernel(tmp_path):
    with pytest.raises(MismatchError, match=r"kernel 'mine' in mine.cl crashed \(\w"):
        check(tmp_path, "cpu", Fault(TWICE + "if (input[0] > 0) __builtin_trap();", ""))


def test_a_pointer_of_the_wrong_type_is_refused(tmp_path):
    with pytest.raises(DeviceError, match="takes input as a pointer to float, but gets an array of uint16"):
        check(tmp_path, "cpu", Fault(TWICE, "", input=PIXELS))
