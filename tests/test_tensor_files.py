import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from veles_lite.tensor_files import DamagedFileError, UnknownTypeError, parse_tensors

TYPES = [bool, "u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]


def file_of(header, body=b""):
    text = json.dumps(header).encode()
    return np.frombuffer(len(text).to_bytes(8, "little") + text + body, np.uint8)


def test_it_reads_what_the_library_writes_without_a_copy():
    tensors = {f"t{place}": np.arange(6).reshape(2, 3).astype(kind) for place, kind in enumerate(TYPES)}
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.float32)}
    data = np.frombuffer(safetensors.numpy.save(tensors, {"note": "ü"}), np.uint8)
    found, metadata = parse_tensors(data)
    assert (metadata, found.keys()) == ({"note": "ü"}, tensors.keys())
    for key, values in tensors.items():
        np.testing.assert_array_equal(found[key], values, strict=True)
        assert np.shares_memory(found[key], data) or not values.size


def test_a_file_that_is_cut_anywhere_is_refused():
    data = np.frombuffer(safetensors.numpy.save({"a": np.ones(3), "b": np.ones(2, np.int8)}), np.uint8)
    for end in range(len(data)):
        with pytest.raises(DamagedFileError):
            parse_tensors(data[:end])


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [-1]},
        {"shape": [2.0]},
        {"shape": [2**70, 0], "data_offsets": [0, 0]},
        {"shape": [1]},
        {"shape": [1], "data_offsets": [0, 4]},
        {"shape": [1], "data_offsets": [4, 8]},
        {"data_offsets": None},
        {"dtype": ["F32"]},
    ],
)
def test_a_header_that_does_not_fit_is_refused(entry):
    sound = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    assert parse_tensors(file_of({"w": sound}, bytes(8))).tensors["w"].tolist() == [0, 0]
    with pytest.raises(DamagedFileError):
        parse_tensors(file_of({"w": sound | entry}, bytes(8)))


def test_a_type_that_numpy_lacks_is_named():
    with pytest.raises(UnknownTypeError, match="F8_E4M3"):
        parse_tensors(file_of({"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}, b"\0"))
