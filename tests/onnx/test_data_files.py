import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from veles_lite import BadFormatError
from veles_lite.units import load_model

X = np.arange(8, dtype=np.float32).reshape(2, 4)
WEIGHTS, SHIFT = np.arange(12, dtype=np.float32).reshape(4, 3), np.float32([1, 2, 3])


@pytest.fixture
def path(tmp_path):
    nodes = [
        helper.make_node("Constant", [], ["shift"], value=numpy_helper.from_array(SHIFT, "shift")),
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Add", ["product", "shift"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", size]) for name, size in [("x", 4), ("y", 3)])
    model = helper.make_model(helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(WEIGHTS, "w")]))
    (folder := tmp_path / "model").mkdir()
    onnx.save(
        model,
        folder / "m.onnx",
        save_as_external_data=True,
        location="m.data",
        size_threshold=0,
        convert_attribute=True,
    )
    return folder / "m.onnx"


def test_weights_and_constants_come_from_the_data_file(path):
    assert path.with_name("m.data").stat().st_size >= WEIGHTS.nbytes + SHIFT.nbytes
    np.testing.assert_array_equal(load_model(path, "numpy").predict(X), X @ WEIGHTS + SHIFT)


def test_a_data_file_that_is_short_or_missing_is_refused(path):
    (data := path.with_name("m.data")).write_bytes(data.read_bytes()[:-1])
    with pytest.raises(BadFormatError, match=r"past the end of m\.data"):
        load_model(path, "numpy")
    data.unlink()
    with pytest.raises(BadFormatError, match="lacks its data file"):
        load_model(path, "numpy")


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_data_file_outside_the_folder_is_refused(path, is_absolute):
    outside = path.with_name("m.data").rename(path.parent.with_name("m.data"))
    model = onnx.load(path, load_external_data=False)
    for tensor in (model.graph.initializer[0], model.graph.node[0].attribute[0].t):
        tensor.external_data[0].value = str(outside) if is_absolute else "../m.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(BadFormatError, match="lacks its data file"):
        load_model(path, "numpy")


def test_links_may_lead_only_into_the_models_own_store(path):
    (store := path.parent.with_name("blobs")).mkdir()
    for number, file in enumerate([path.with_name("m.data"), path]):
        file.symlink_to(file.rename(store / str(number)))
        if file != path:
            with pytest.raises(BadFormatError, match="outside the model's folder"):
                load_model(path, "numpy")
    np.testing.assert_array_equal(load_model(path, "numpy").predict(X), X @ WEIGHTS + SHIFT)
