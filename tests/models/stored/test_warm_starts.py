"""A model gives the same bits whatever the cache holds, and a stale entry is never used."""

import copy
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from tests import ROOT
from tests.models.pretrained.tiny import TEXTS, edit, saved
from tests.onnx.graphs import by_onnxruntime, parsed
from veles_lite import BadFormatError, jit, open_device, ops
from veles_lite import units as u
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.models.building import build_model
from veles_lite.models.source import checked_source
from veles_lite.models.stored import software
from veles_lite.units import Model, load_model

pytestmark = pytest.mark.usefixtures("cpu")
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((9, 4), np.float32)
PIXELS = RANDOM.integers(0, 256, (3, 40, 45, 3), np.uint8)
TOKENS = {"mask": RANDOM.random((3, 5), np.float32), "ids": RANDOM.integers(0, 7, (3, 5))}
START = """if True:
    import sys, numpy
    from veles_lite.units import load_model
    y = load_model(sys.argv[1], "cpu").predict(eval(sys.argv[2]))
    heavy = "onnx veles_lite.ops veles_lite.compiler.executable veles_lite.units.layers veles_lite.models.model"
    print(y.tobytes().hex(), sorted({*heavy.split()} & {*sys.modules}))"""


def plain(source, device="cpu", precision="float32"):
    """With no stand-in, and nothing stored."""
    return build_model(checked_source(source, None, None, None, precision), device).model


def assert_same(ours, theirs):
    assert (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())


def started(source, x, **options):
    """The prediction of a new process, and the heavy modules that it has imported."""
    done = subprocess.run([sys.executable, "-c", START, source, x], capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip().split(" ", 1)


def write_onnx(path, nodes, inputs, weights, kind=TensorProto.FLOAT, **options):
    graph = helper.make_graph(
        [helper.make_node(name, own.split(), [output]) for name, own, output in nodes],
        "g",
        [helper.make_tensor_value_info(*port) for port in inputs],
        [helper.make_tensor_value_info("y", kind, None)],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    onnx.save(helper.make_model(graph), path, **options)
    return path


def dense(path, factor=1, **options):
    weights = {"w": factor * np.arange(12, dtype=np.float32).reshape(4, 3) / 9}
    nodes = [("MatMul", "x w", "z"), ("Softmax", "z", "y")]
    return write_onnx(path, nodes, [("x", TensorProto.FLOAT, ["n", 4])], weights, **options)


def lookup(path):
    nodes = [("Gather", "w ids", "rows"), ("Mul", "rows mask", "y")]
    inputs = [("ids", TensorProto.INT64, ["n", "t"]), ("mask", TensorProto.FLOAT, ["n", "t"])]
    return write_onnx(path, nodes, inputs, {"w": np.arange(7, dtype=np.float32) + 1})


def convolution(path, ending="Relu", divisor=1, sizes=(32, 32)):
    nodes = [("Div", "x d", "scaled"), ("Conv", "scaled w", "z"), (ending, "z", "y")]
    weights = {"d": np.float32(divisor), "w": np.linspace(-1, 1.2, 54, dtype=np.float32).reshape(2, 3, 3, 3)}
    return write_onnx(path, nodes, [("x", TensorProto.FLOAT, ["n", 3, *sizes])], weights)


def trained(folder, *layers):
    data = u.Dataset(train=(X, np.arange(9) % 3))
    layers = [u.FullyConnected(96), *layers, u.FullyConnected(96), u.FullyConnected(3)]
    u.Training(data, layers, u.SoftmaxCrossEntropy(), epochs=1).fit(out=folder, device="numpy")
    return folder / "last.safetensors"


@pytest.fixture
def snapshot(tmp_path, no_reports):
    return trained(tmp_path / "run", u.LeakyRelu(0.1))


@pytest.fixture
def warm(snapshot):
    load_model(snapshot, "cpu").predict(X)
    return load_model(snapshot, "cpu")


@pytest.fixture(params=["snapshot", "layers", "graph", "texts", "images", "images of a graph"])
def case(request, tmp_path):
    """A model's path, and inputs of one form."""
    if request.param == "snapshot":
        return request.getfixturevalue("snapshot"), [X, X[:1], X.astype(float)[::-2], np.tile(X, (900, 1))]
    if request.param == "layers":
        return dense(tmp_path / "m.onnx"), [X, X[:1], X.astype(np.float16)]
    if request.param == "graph":
        others = [{key: np.tile(part, 3)[cut] for key, part in TOKENS.items()} for cut in np.s_[0:1, ::-1]]
        return lookup(tmp_path / "m.onnx"), [TOKENS, *others]
    if request.param == "texts":
        saved(tmp_path / "bert", "Bert")
        return tmp_path / "bert", [TEXTS, TEXTS[0], [("a b", "c")], [TEXTS[2][:end] for end in range(1, 60)]]
    if request.param == "images":
        saved(source := tmp_path / "resnet", "ResNet", "ForImageClassification")
    else:
        source = convolution(tmp_path / "m.onnx", "Relu")
    (picture := Image.fromarray(PIXELS[0])).save(file := tmp_path / "a.png")
    return source, [PIXELS[:, :32, :32], PIXELS, picture, file, [str(file)] * 2, file.read_bytes()]


def test_a_warm_model_builds_nothing_and_gives_the_same_bits(case, builds):
    source, inputs = case
    expected = [*map(plain(source).predict, inputs)]
    for _ in ("cold", "warm"):
        model = load_model(source, "cpu")
        for x, y in zip(inputs, expected, strict=True):
            assert_same(model.predict(x), y)
        assert (model.classes, model.precision, model.device.backend) == (plain(source).classes, "float32", "cpu")
    assert len(builds) == 1


def of_fixed_shapes(path, rows=1):
    """Its samples affect each other."""
    nodes = [("MatMul", "x w", "z"), ("Transpose", "z", "turned"), ("MatMul", "z turned", "y")]
    return write_onnx(path, nodes, [("x", TensorProto.FLOAT, [rows, 4])], {"w": X[:4]})


@pytest.mark.parametrize(
    ("write", "feeds"),
    [
        (dense, [{"x": X}, {"x": X[:1]}, {"x": X * np.float32(np.nan)}]),
        (lookup, [TOKENS, {key: np.tile(part, 3)[::-1] for key, part in TOKENS.items()}]),
        (of_fixed_shapes, [{"x": X[:1]}, {"x": X[1:2]}]),
        (lambda path: of_fixed_shapes(path, 200), [{"x": np.resize(X, (200, 4))}] * 2),
    ],
)
def test_a_warm_run_builds_nothing_and_gives_the_same_bits(write, feeds, tmp_path, builds):
    source = write(tmp_path / "m.onnx")
    expected = [plain(source, "numpy").run(feed)["y"] for feed in feeds]
    cold, warm = ([y["y"] for y in map(load_model(source, "cpu").run, feeds)] for _ in range(2))
    for first, second, reference in zip(cold, warm, expected, strict=True):
        assert_same(second, first)
        np.testing.assert_allclose(second, reference, rtol=1e-5, atol=1e-5)
    assert len(builds) == 1


@pytest.mark.parametrize("batch", ["2", "N"])
@pytest.mark.parametrize("test", ["d = Identity (c)", "top = ReduceMax <keepdims = 0> (w)  d = Less (top, ten)"])
def test_a_file_with_a_loop_is_right_at_each_start(tmp_path, batch, test):
    proto = parsed(
        f"""net (float[{batch}, 4] x) => (float[{batch}, 4] y) <int64 n = {{9}}, bool go = {{1}}, float ten = {{10}}> {{
            y = Loop (n, go, x) <body = b (int64 i, bool c, float[N, 4] v) => (bool d, float[N, 4] w) {{
                w = Add (v, v)  {test} }}> }}"""
    )
    onnx.save(proto, tmp_path / "m.onnx")
    for x in (X[:2], X[2:4] / 100, X[:2] * 9):
        expected = by_onnxruntime(proto, {"x": x})["y"]
        assert_same(load_model(tmp_path / "m.onnx", "cpu").run({"x": x})["y"], expected)
        assert_same(load_model(tmp_path / "m.onnx", "cpu").predict(x), expected)


def test_a_file_of_fixed_shapes_predicts_warm(tmp_path, builds):
    source = of_fixed_shapes(tmp_path / "m.onnx")
    assert_same(*(load_model(source, "cpu").predict(X[:1]) for _ in range(2)))
    assert len(builds) == 1
    assert_same(load_model(source, "cpu").predict(X)[3:4], load_model(source, "cpu").predict(X[3:4]))


def test_a_warm_run_refuses_what_the_model_does(tmp_path):
    load_model(source := lookup(tmp_path / "m.onnx"), "cpu").run(TOKENS)
    bad = [({"ids": TOKENS["ids"] + 7}, "Gather"), ({"ids": TOKENS["ids"] + 2**32}, "an index is out of the range")]
    bad += [({"mask": TOKENS["mask"][:2]}, "can't take inputs"), ({"more": X}, "no input 'more'")]
    for change, message in bad:
        with pytest.raises(BadFormatError, match=message):
            load_model(source, "cpu").run(TOKENS | change)
    load_model(source := convolution(tmp_path / "c.onnx"), "cpu").run({"x": np.ones((1, 3, 32, 32), np.float32)})
    with pytest.raises(BadFormatError, match="not 1×2×32×32"):
        load_model(source, "cpu").run({"x": np.ones((1, 2, 32, 32), np.float32)})


def test_a_table_model_takes_a_dict_of_columns(tmp_path, no_reports):
    columns = {"a": X[:, 0], "b": X[:, 1]}
    data = u.load_dataset([dict(zip("aby", row, strict=False)) for row in X.tolist() * 5], label="y")
    u.Training(data, [u.FullyConnected(1)], u.Huber(), epochs=1).fit(out=tmp_path, device="numpy")
    for _ in ("cold", "warm"):
        assert load_model(tmp_path / "last.safetensors", "cpu").predict(columns).shape == (9, 1)


def test_a_warm_model_warns_of_what_float32_loses(warm, caplog):
    warm.predict(1e9 + X.astype(float))
    assert "float32 keeps little" in caplog.text


def test_a_damaged_entry_is_made_anew(case, section, builds):
    source, (x, *_) = case
    expected = load_model(source, "cpu").predict(x)
    paths = [*section.iterdir()]
    assert len(paths) == 2
    for path in paths:
        for damage in (lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[: len(data) // 2]):
            path.write_bytes(damage(path.read_bytes()))
            builds.clear()
            for _ in range(2):
                assert_same(load_model(source, "cpu").predict(x), expected)
            assert len(builds) == 1


def test_without_a_cache_the_bits_are_the_same(case, section, caplog):
    source, (x, *_) = case
    section.write_text("in the way")
    model = load_model(source, "cpu")
    for _ in range(2):
        assert_same(model.predict(x), plain(source).predict(x))
    assert not caplog.text


def test_a_program_whose_kernels_are_gone_is_made_anew(snapshot, section):
    (section.parent / "kernels").unlink()
    expected, _ = started(snapshot, "numpy.ones((2, 4))")
    shutil.rmtree(section.parent / "kernels")
    assert started(snapshot, "numpy.ones((2, 4))")[0] == expected
    assert started(snapshot, "numpy.ones((2, 4))") == [expected, "[]"]


def test_processes_may_start_at_once_and_a_warm_one_imports_no_compiler(tmp_path):
    saved(tmp_path / "bert", "Bert")
    for source, x in [(dense(tmp_path / "m.onnx"), "numpy.ones((2, 4))"), (tmp_path / "bert", "['a cat', 'no']")]:
        with ThreadPoolExecutor() as threads:
            first, second = threads.map(started, [source] * 2, [x] * 2)
        assert started(source, x) == [first[0], "[]"] == [second[0], "[]"]


@pytest.mark.parametrize("apart", [False, True])
def test_a_file_rewritten_in_place_with_its_size_and_time_is_noticed(tmp_path, apart):
    options = {"save_as_external_data": apart, "location": "m.data", "size_threshold": 0}
    (tmp_path / "new").mkdir()
    path, other = dense(tmp_path / "m.onnx", **options), dense(tmp_path / "new" / "m.onnx", -1, **options)
    before, changed = load_model(path, "cpu").predict(X), tmp_path / ("m.data" if apart else "m.onnx")
    status = changed.stat()
    with changed.open("r+b") as file:
        assert file.write(other.with_name(changed.name).read_bytes()) == status.st_size
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(after := load_model(path, "cpu").predict(X), plain(other).predict(X))
    assert not np.allclose(before, after)


def test_a_file_that_grows_or_goes_is_noticed(warm, snapshot):
    snapshot.write_bytes(snapshot.read_bytes() + b"\0")
    with pytest.raises(BadFormatError, match="damaged"):
        load_model(snapshot, "cpu")
    snapshot.unlink()
    with pytest.raises(BadFormatError, match="No such file"):
        load_model(snapshot, "cpu")


@pytest.mark.parametrize(
    ("name", "settings"),
    [("config.json", {"layer_norm_eps": 0.5}), ("tokenizer_config.json", {"do_lower_case": False})],
)
def test_a_folders_changed_or_new_file_is_noticed(tmp_path, name, settings):
    saved(folder := tmp_path / "bert", "Bert")
    before = load_model(folder, "cpu").predict(TEXTS)
    edit(folder / name, **settings)
    assert_same(after := load_model(folder, "cpu").predict(TEXTS), plain(folder).predict(TEXTS))
    assert not np.allclose(before, after)


def test_a_model_is_what_its_file_was_when_it_was_loaded(warm, snapshot):
    expected = plain(snapshot).predict(X, layer="dense1")
    snapshot.write_bytes(b"overwritten")
    assert_same(warm.predict(X, layer="dense1"), expected)


def change_weights(model):
    model.layers[0].weights.write(-model.layers[0].weights.read())


@pytest.mark.parametrize(
    "change",
    [
        change_weights,
        lambda model: setattr(model.layers[1], "leak", 0.7),
        lambda model: setattr(model, "loss", u.MeanSquaredError()),
        lambda model: model.network().layers[0].bias.write(np.ones(96)),
    ],
)
@pytest.mark.parametrize("is_warm", [False, True])
def test_changes_in_memory_take_effect_and_are_not_stored(snapshot, change, is_warm):
    before, changed = plain(snapshot).predict(X), plain(snapshot)
    change(changed)
    expected = changed.predict(X)
    assert not np.allclose(expected, before)
    if is_warm:
        load_model(snapshot, "cpu").predict(X)
    predict = (model := load_model(snapshot, "cpu")).predict
    if is_warm:
        predict(X)
    change(model)
    assert_same(predict(X), expected)
    assert_same(model.predict(X), expected)
    assert_same(load_model(snapshot, "cpu").predict(X), before)


def test_each_layer_has_its_own_program(snapshot, tmp_path, builds):
    for source, x, layers in [(snapshot, X, ["dense1", "dense2"]), (lookup(tmp_path / "m.onnx"), TOKENS, ["rows"])]:
        for model in (load_model(source, "cpu") for _ in range(2)):
            for layer in (None, *layers):
                assert_same(model.predict(x, layer=layer), plain(source).predict(x, layer=layer))
    assert len(builds) == 2


def test_each_range_of_pixels_is_honoured(tmp_path):
    path = convolution(tmp_path / "m.onnx")
    for ends in [(0, 1), (-1, 1)] * 2:
        expected = build_model(checked_source(path, None, ends, None, "float32"), "cpu").model.predict(PIXELS)
        assert_same(load_model(path, "cpu", input_range=ends).predict(PIXELS), expected)


def test_a_model_stores_only_a_few_forms(tmp_path, section):
    model = load_model(path := convolution(tmp_path / "m.onnx", sizes=("rows", "columns")), "cpu")
    for x in (np.ones((1, 3, 4, columns), np.float32) for columns in range(3, 9)):
        assert_same(model.predict(x), plain(path).predict(x))
    assert len([*section.iterdir()]) == 1 + 4


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_each_precision_has_its_own_program(warm, snapshot, builds, precision):
    for _ in range(2):
        y = load_model(snapshot, "cpu", precision=precision).predict(X)
        assert_same(y, plain(snapshot, precision=precision).predict(X))
    assert (len(builds), np.array_equal(y, warm.predict(X))) == (1, False)


@pytest.mark.parametrize("what", ["threads", "compiler", "processor", "limits", "library", "batch_size"])
def test_other_circumstances_get_another_program(warm, snapshot, builds, monkeypatch, what):
    device = open_device("cpu", threads=warm.device.target.cores + (what == "threads"))
    if what == "compiler":
        monkeypatch.setattr(CPUDevice, "compiler", f"{device.compiler} 2")
    elif what == "processor":
        device.name += " 2"
    elif what == "limits":
        monkeypatch.setenv("VELES_LITE_FILE_LIMITS", "2")
    elif what == "library":
        assert f"numpy-{np.__version__}.dist-info" in software._library_versions()
        monkeypatch.setattr(software, "_library_versions", lambda: ["numpy-9"])
    load_model(snapshot, device, batch_size=2 if what == "batch_size" else None).predict(X)
    assert len(builds) == 1


def test_an_edit_of_our_own_code_is_noticed(tmp_path, section):
    for name in ("veles_lite", "units", "ocl"):
        shutil.copytree(ROOT / name, tmp_path / "checkout" / name, ignore=shutil.ignore_patterns("__pycache__"))
    path, edited = dense(tmp_path / "m.onnx"), tmp_path / "checkout/veles_lite/onnx/running/operators/normalization.py"

    def start(x="numpy.ones((2, 4))"):
        time.sleep(2 * software._DOUBTFUL_SECONDS)
        return started(path, x, cwd=tmp_path / "checkout")

    before, _ = start()
    assert start() == [before, "[]"]
    edited.write_text(edited.read_text().replace('"Softmax": ops.softmax', '"Softmax": ops.log_softmax'))
    os.utime(edited, (1, 1))
    # A process that may have imported some files before an edit and some after stores no program.
    stored = {*section.iterdir()}
    after, heavy = start(f"open({str(edited)!r}, 'a').write('#') and numpy.ones((2, 4))")
    assert (after != before, heavy != "[]", len({*section.iterdir()} - stored)) == (True, True, 1)


@pytest.mark.parametrize(
    "x", [X[:, :3], X[:0], X[0], X * np.float32("nan"), X.astype(float) * 1e300, X.astype(str), {"x": X}, "text"]
)
def test_bad_input_gets_the_models_own_error(warm, snapshot, x):
    with pytest.raises(BadFormatError) as theirs:
        plain(snapshot).predict(x)
    with pytest.raises(BadFormatError) as ours:
        warm.predict(x)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("ids", "complaint"),
    [(TOKENS["ids"] + 7, "range"), (TOKENS["ids"] + 2**32, "range"), (TOKENS["ids"][:, :2], "Mul")],
)
def test_a_stored_graph_checks_its_inputs(tmp_path, ids, complaint):
    load_model(path := lookup(tmp_path / "m.onnx"), "cpu").predict(TOKENS)
    with pytest.raises(BadFormatError, match=complaint):
        load_model(path, "cpu").predict(TOKENS | {"ids": ids})


def test_a_warning_comes_at_each_load(tmp_path, caplog):
    for _ in range(2):
        load_model(convolution(tmp_path / "bytes.onnx", divisor=255), "cpu").predict(PIXELS)
    assert caplog.text.count("from 0 to 255") == 2


def test_a_stored_graph_keeps_its_doubles(tmp_path):
    kind, x = TensorProto.DOUBLE, X.astype(float) / 3
    path = write_onnx(tmp_path / "m.onnx", [("Exp", "x", "y")], [("x", kind, ["n", 4])], {}, kind)
    for _ in range(2):
        np.testing.assert_allclose(load_model(path, "cpu").predict(x), np.exp(x), rtol=1e-14)


def test_a_model_with_a_users_layer_is_not_stored(tmp_path, section, no_reports):
    class Halve(u.Layer):
        def forward(self, x):
            return x / 2

    load_model(trained(tmp_path / "run", Halve()), "cpu").predict(X)
    assert not section.exists()


def test_the_stand_in_passes_for_the_model(warm, snapshot, builds):
    expected = plain(snapshot)
    assert (repr(warm), builds) == (repr(expected), [])
    assert isinstance(warm, Model)
    assert (repr(warm), dir(warm)) == (repr(expected), dir(expected))
    (model := load_model(snapshot, "cpu")).batch_size = 3
    (twin := copy.copy(model)).batch_size += 1
    assert (model.batch_size, twin.batch_size) == (3, 4)
    model.predict = lambda x, own=model.predict: -own(x)
    assert_same(model.predict(X), -twin.predict(X))


def test_it_can_be_built_within_a_trace(warm, snapshot):
    total = jit(lambda x: ops.sum(warm.layers[0](x)), device="cpu")(X)
    np.testing.assert_allclose(float(total), plain(snapshot).layers[0](X).sum(), rtol=1e-5)
    assert_same(warm.predict(X), plain(snapshot).predict(X))


def test_threads_build_it_once(warm, builds):
    with ThreadPoolExecutor(4) as threads:
        results = [*threads.map(lambda layer: warm.predict(X, **layer), [{}, {"layer": "dense1"}] * 4)]
    assert (len({y.tobytes() for y in results}), len(builds)) == (2, 1)
