"""bfloat16 and int8. The processors' own instructions are in tests/devices/cpu/test_other_machines.py."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.backends import CPU_SHAPES, KERNEL_BACKENDS, open_backend
from tests.compiler.precision_cases import (
    PRODUCTS,
    QUANTIZED,
    assert_samples_close,
    check_bfloat16,
    check_int8,
    in_bfloat16,
    model_of,
    samples,
    with_dots,
    with_pair_sums,
)  # fmt: skip
from veles_lite import Array, BadFormatError, open_device
from veles_lite.compiler.levels import dequantize_weights, has_small_pairs, quantize_weights
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.parity.fused import FusedLayers
from veles_lite.testing import assert_close
from veles_lite.units import (
    BatchNorm,
    Concat,
    Conv,
    Dataset,
    Embedding,
    FullyConnected,
    Gelu,
    GlobalAvgPooling,
    MaxPooling,
    Residual,
    Sequential,
    SoftmaxCrossEntropy,
    Tanh,
    Training,
    load_dataset,
    load_model,
)  # fmt: skip
from veles_lite.units.layers.attention import TransformerBlock
from veles_lite.units.layers.tokens import Unembedding

BFLOAT16_STEP = 2**-8
NETS = {
    "residual": (
        lambda: [
            Conv(32, 3, padding=1), BatchNorm(), Tanh(), Residual(Conv(32, 3, padding=1), BatchNorm()), Tanh(),
            Concat([], Conv(8, 1)), Conv(48, 3, 2), Gelu(), GlobalAvgPooling(), FullyConnected(5),
        ],
        (6, 14, 13, 3),
    ),
    "transformer": (lambda: [TransformerBlock(4), FullyConnected(7)], (7, 50, 48)),
}  # fmt: skip


def on_shapes(quick):
    return [label if label in quick else pytest.param(label, marks=pytest.mark.sweep) for label in CPU_SHAPES]


def rounded(values):
    return values.astype(ml_dtypes.bfloat16).astype(float)


def results(make, x, device, precision, lengths=None):
    flow = FusedLayers(make(), whole_weights=False)
    flow.input, flow.lengths, flow.precision = Array(x), lengths and Array(np.int32(lengths)), precision
    flow.initialize(device)
    flow.run()
    gradients = np.concatenate([tensor.gradient.read().ravel() for tensor in flow.parameters])
    return flow, [flow.output.read(), flow.batch.gradient.read(), gradients]


def test_bfloat16_rounds_the_operands_and_nothing_else(device):
    x, dy = samples((6, 40)), samples((6, 9))
    layer = FullyConnected(9)
    network = in_bfloat16(Sequential(layer))
    y, dx, weights = network(x, device), network.backward(dy), rounded(layer.weights.read())
    assert_samples_close(y, rounded(x) @ weights + layer.bias.read(), 1e-5)
    assert_samples_close(dx, rounded(dy) @ weights.T, 1e-5)
    assert_close(layer.weights.gradient.read(), rounded(x).T @ rounded(dy), tolerance=1e-5)
    assert not np.array_equal(weights, layer.weights.read())


def test_rounding_goes_to_even_and_keeps_nan_and_infinity(kernel_device):
    nan = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38, -np.inf, *nan], np.float32)[:, None]
    layer = FullyConnected(1, bias=False)
    network = in_bfloat16(Sequential(layer))
    network(x, kernel_device)
    layer.weights.write([[1.0]])
    assert_close(
        network(x, kernel_device)[:, 0], [1, 1 + 2**-6, -1 - 2**-7, np.inf, -np.inf, np.nan, np.nan], tolerance=0
    )


@pytest.mark.parametrize("case", PRODUCTS)
@pytest.mark.parametrize("label", on_shapes(["cpu-width16"]))
def test_pairs_of_bfloat16_match_numpy(label, case, monkeypatch):
    check_bfloat16(case, with_dots(monkeypatch, open_backend(label), "bfloat16"))


@pytest.mark.parametrize("rows", [5, 70])  # a small input stays in floats
def test_three_colours_are_predicted_in_pairs_that_hold_no_other_pixel(rows, monkeypatch):
    x, device = samples((2, rows, 90, 3)), with_dots(monkeypatch, open_backend("cpu"), "bfloat16")
    x[0, 2, 40, 0] = np.nan
    models = (model_of([Conv(20, 3, 2, 1)], x, own, "bfloat16") for own in (device, open_device("numpy")))
    assert_samples_close(*(next(model.outputs(x))[1] for model in models), 1e-5)


@pytest.mark.parametrize("case", ["dense, all odd", "deconv"])
@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_rounded_floats_match_numpy(label, case, monkeypatch):
    check_bfloat16(case, with_dots(monkeypatch, open_backend(label)))


@pytest.mark.parametrize(
    ("net", "lengths"), [("residual", None), ("transformer", None), ("transformer", [50, 3, 9, 1, 40, 50, 8])]
)
@pytest.mark.parametrize(("label", "narrow"), [("cpu", "WORDS"), ("cuda", "LEFT_NARROW")])
@pytest.mark.slow
def test_activations_in_16_bits_give_what_rounded_floats_do(net, lengths, label, narrow, monkeypatch):
    (make, shape), device = NETS[net], open_backend(label)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    exact = results(make, x, "numpy:float64", "float32", lengths)[1]
    floats = results(make, x, with_dots(monkeypatch, device), "bfloat16", lengths)[1]
    flow, pairs = results(make, x, with_dots(monkeypatch, device, "bfloat16"), "bfloat16", lengths)
    assert sum(bool(launch.constants.get(narrow)) for launch in launches_of(flow.walk())) >= 6
    for ours, plain, wanted in zip(pairs, floats, exact, strict=True):
        # Sums in another order may round to the neighbouring bfloat16.
        assert_close(ours, plain, tolerance=2 * BFLOAT16_STEP)
        assert assert_close(ours, wanted, tolerance=8 * BFLOAT16_STEP) > 1e-4


def test_a_short_last_batch_pairs_no_stale_sample(monkeypatch):
    x, y = samples((16, 8, 8, 32)) / 1000, np.arange(16) % 3

    def weights(*dots):
        layers = [Conv(32, 2, 2), FullyConnected(3)]
        training = Training(Dataset((x[:13], y[:13]), (x, y)), layers, SoftmaxCrossEntropy(), epochs=1, batch_size=8)
        training.fit(with_dots(monkeypatch, open_backend("cpu"), *dots), precision="bfloat16")
        return [layer.weights.gradient.read() for layer in layers]

    for ours, plain in zip(weights("bfloat16"), weights(), strict=True):
        assert_close(ours, plain, tolerance=2 * BFLOAT16_STEP)


def digits(epochs):
    layers = [
        Conv(16, 3, padding=1),
        BatchNorm(),
        Gelu(),
        MaxPooling(2),
        FullyConnected(32),
        Gelu(),
        FullyConnected(10),
    ]
    return Training(load_dataset("digits"), layers, SoftmaxCrossEntropy(), epochs=epochs)


def test_bfloat16_learns_resumes_bit_for_bit_and_its_model_runs_in_any_precision(tmp_path, monkeypatch):
    device = with_dots(monkeypatch, open_backend("cpu"), "bfloat16")
    whole, resumed = digits(6), digits(6)
    assert whole.fit(device, precision="bfloat16")[-1]["validation_accuracy"] > 0.95
    digits(2).fit(device, out=tmp_path, precision="bfloat16")
    with pytest.raises(BadFormatError, match="has precision='bfloat16', but here it is 'float32'"):
        digits(6).fit(device, out=tmp_path, resume=True)
    resumed.fit(device, out=tmp_path, resume=True, precision="bfloat16")
    for ours, theirs in zip(resumed.layers, whole.layers, strict=True):
        assert all(np.array_equal(array.read(), theirs.state()[key].read()) for key, array in ours.state().items())
    x = whole.data.test.x
    plain = load_model(tmp_path / "best.safetensors", device).predict(x)
    for precision in ("bfloat16", "int8"):
        model = load_model(tmp_path / "best.safetensors", device, precision=precision)
        assert model.precision == precision
        assert assert_close(model.predict(x), plain, tolerance=0.05) > 1e-4


def test_a_device_without_the_instruction_says_so_once(tmp_path, monkeypatch, caplog):
    device = with_dots(monkeypatch, open_backend("cpu"), "uint8")
    digits(1).fit(device, out=tmp_path, precision="bfloat16")
    load_model([tmp_path / "best.safetensors"] * 2, device, precision="int8")
    assert [message.partition(" has ")[2] for message in caplog.messages] == [
        "no fast instruction for bfloat16 here, so it won't be faster than float32."
    ]


def test_other_precisions_are_refused():
    with pytest.raises(BadFormatError, match="int8 is for prediction"):
        digits(1).fit("numpy", precision="int8")
    with pytest.raises(
        BadFormatError, match="precision must be 'float32', 'float64', 'tf32', 'bfloat16' or 'int8', not 'float16'"
    ):
        load_model("absent.safetensors", precision="float16")


@pytest.mark.parametrize("case", QUANTIZED)
def test_int8_is_near_float32(case):
    make, shape = QUANTIZED[case]
    x, numpy = samples(shape), open_device("numpy")
    ours, plain = (model_of(make(), x, numpy, precision).predict(x) for precision in ("int8", "float32"))
    assert_samples_close(ours, plain, 0.03)
    assert assert_close(ours, plain, tolerance=0.03) > 1e-3


@pytest.mark.parametrize("case", QUANTIZED)
@pytest.mark.parametrize("label", on_shapes(["cpu-width8"]))
def test_words_of_bytes_match_numpy(label, case):
    check_int8(case, open_backend(label))


@pytest.mark.parametrize("case", ["dense on steps", "padded conv"])
@pytest.mark.parametrize(("label", "dots"), [("opencl", ["int8"]), ("opencl", []), ("opencl-gpu", []), ("cuda", [])])
def test_int8_on_other_backends(label, dots, case, monkeypatch):
    check_int8(case, with_dots(monkeypatch, open_backend(label), *dots))


@pytest.mark.parametrize("label", ["cpu-width16", "cpu-width8", "cpu-width4"])
def test_the_largest_bytes_do_not_saturate(label):
    x = np.ones((2, 4096), np.float32)
    model = model_of([FullyConnected(2, bias=False)], x, open_backend(label), "int8")
    model.layers[0].weights.write(np.tile([1.0, -1.0], (4096, 1)))
    assert_close(model.predict(x), [[4096, -4096]] * 2, tolerance=1e-6)


def test_in_int8_nan_stays_in_its_sample_and_zeros_stay_zeros(device):
    x = samples((4, 32))
    x[0], x[1, 5], x[2, 7] = 0, np.nan, np.inf
    model = model_of([FullyConnected(3, bias=False)], samples((4, 32)), device, "int8")
    ((_, y),) = model.outputs(x)
    assert not y[0].any()
    assert np.isnan(y[1:3]).all()
    assert_close(y[3], model.predict(x[3:])[0])


def test_the_rounding_errors_of_a_convolutions_weights_cancel():
    weights = np.random.default_rng(0).standard_normal((5, 3, 3, 70), np.float32)
    levels, scales = quantize_weights(weights)
    errors = levels - weights / scales[:, None, None, None]
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum(axis=(1, 2))).max() < 1
    assert np.abs(errors.sum(axis=(1, 2, 3))).max() <= 0.501


@pytest.mark.parametrize("shape", [(40, 300), (40, 3, 3, 70)])
def test_only_bell_shaped_weights_are_rounded_to_small_pairs(shape):
    random = np.random.default_rng(0)
    bell, even = random.standard_normal(shape, np.float32), random.random(shape, np.float32) - 0.5
    levels, scales = quantize_weights(bell, small_pairs=True)
    assert has_small_pairs(levels)
    assert not has_small_pairs(quantize_weights(bell)[0])
    assert np.abs(levels.T - bell.T / scales).max() < 1
    np.testing.assert_array_equal(quantize_weights(even, small_pairs=True)[0], quantize_weights(even)[0])


@pytest.mark.parametrize("case", ["dense", "padded conv"])
def test_int8_in_small_pairs_is_near_float32(case, monkeypatch):
    (make, shape), device = QUANTIZED[case], with_pair_sums(monkeypatch, open_backend("cpu-width8"))
    x = samples(shape)
    small, plain = (model_of(make(), x, device, precision) for precision in ("int8", "float32"))
    for weights in (small.layers[0].weights, plain.layers[0].weights):
        weights.write(np.random.default_rng(0).laplace(size=weights.shape))
    assert_samples_close(small.predict(x), plain.predict(x), 0.03)
    wanted = quantize_weights(np.moveaxis(plain.layers[0].weights.read(), -1, 0), small_pairs=True)
    assert has_small_pairs(wanted[0])
    np.testing.assert_array_equal(small.layers[0].weights.read(), dequantize_weights(*wanted))


def test_an_embedding_and_its_head_share_their_bytes(device):
    x = np.arange(24, dtype=np.int32).reshape(2, 12)

    def model(precision):
        embedding, head = Embedding(50, 32), Unembedding(50)
        embedding(x, "numpy")
        head.weights = embedding.weights
        return model_of([embedding, head], x, device, precision)

    assert assert_close(model("int8").predict(x), model("float32").predict(x), tolerance=0.02) > 1e-4


def model_and_its_memory(x, precision):
    device = open_device(open_backend("cpu").backend, threads=1)  # more cores only add scratch memory
    model_of([FullyConnected(2048)], x, device, precision).predict(x)  # what compiling leaves is no weight
    gc.collect()
    tracemalloc.start()
    model = model_of([FullyConnected(2048)], x, device, precision)
    model.predict(x)
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return model, size


def test_bfloat16_keeps_its_rounded_weights_only_packed():
    x = samples((2, 1024))
    (plain, whole), (model, less) = (model_and_its_memory(x, precision) for precision in ("float32", "bfloat16"))
    assert less < (0.8 if "bfloat16" in open_backend("cpu").target.dot_types else 1.05) * whole
    np.testing.assert_array_equal(model.layers[0].weights.read(), plain.layers[0].weights.read())


def test_int8_weights_take_a_quarter_of_the_memory_and_can_be_written():
    x = samples((2, 1024))
    (plain, whole), (model, quarter) = (model_and_its_memory(x, precision) for precision in ("float32", "int8"))
    assert quarter < 0.27 * whole
    assert_close(model.layers[0].weights.read(), plain.layers[0].weights.read(), tolerance=0.5 / 126)
    for own in (plain, model):
        own.layers[0].weights.write(-own.layers[0].weights.read())
    assert_samples_close(model.predict(x), plain.predict(x), 0.03)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_snapshot_that_was_converted_to_16_bits_loads(dtype, tmp_path, caplog):
    (training := digits(1)).fit("cpu")
    training.save(whole := tmp_path / "whole.safetensors")
    with safetensors.safe_open(whole, "np") as file:
        metadata = file.metadata()
    tensors = {k: v.astype(dtype) if v.dtype.kind == "f" else v for k, v in safetensors.numpy.load_file(whole).items()}
    safetensors.numpy.save_file(tensors, half := tmp_path / "half.safetensors", metadata)
    x = training.data.test.x
    assert assert_close(load_model(half, "cpu").predict(x), training.predict(x), tolerance=0.03) > 0
    assert "its checksum can't show" in caplog.text
    next(values for values in tensors.values() if values.ndim == 4).flat[0] = np.inf
    safetensors.numpy.save_file(tensors, half, metadata)
    with pytest.raises(BadFormatError, match="overflowed"):
        load_model(half, "cpu")
