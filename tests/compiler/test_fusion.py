"""Fused kernels and shared buffers must change nothing that a user can see, beyond rounding."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import veles_lite
from tests.backends import CPU_SHAPES, open_backend, random_runs
from tests.compiler.precision_cases import with_dots
from tests.units.training.test_training import DATA, Call, losses
from veles_lite import Array, Bool, GraphError, Unit, VelesError, Workflow, benchmark, ops
from veles_lite.benchmark import NETS, ODD_NETS
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.inlining import choose_roots
from veles_lite.compiler.products import cpu
from veles_lite.devices.device import Kernel
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.flow.unit import wiring
from veles_lite.ops.graph import FLOAT, Node, emit
from veles_lite.ops.leaves import Load, Store
from veles_lite.ops.normalization import batch_norm
from veles_lite.parity.cases import CASES, integers
from veles_lite.parity.fused import FusedLayers
from veles_lite.testing import assert_close, check_parity, inputs
from veles_lite.units import (
    Activation,
    Adam,
    AvgPooling,
    Conv,
    Deconv,
    Depooling,
    FullyConnected,
    Gelu,
    MaxAbsPooling,
    MaxPooling,
    MinPooling,
    Relu,
    SoftmaxCrossEntropy,
    Softplus,
    Tanh,
    Training,
)


class Valley(Activation):
    """A user's own activation. Pooling before it, or taking its slope from its output, would be wrong."""

    FILE = Path(__file__).with_name("valley.cl")

    def function(self, x):
        return np.abs(x) - 2

    def derivative(self, x, y):
        return np.where(x < 0, -1, 1)

    def constants(self):
        return {"VALLEY_DEPTH": 2.0}


def ready(layers, shape, device):
    chain = FusedLayers(layers)
    chain.input = Array(integers(shape, 3))
    chain.initialize(device)
    return chain


def fusions(flow):
    return {layer.name: wiring(layer).fused_into.name for layer in flow.layers if wiring(layer).fused_into}


@st.composite
def networks(draw):
    """A function that makes layers, and their input's shape. Windows keep the corner pixel, where NaN is put."""
    size = draw(st.tuples(st.integers(9, 23), st.integers(9, 23)))
    convolution = st.tuples(
        st.sampled_from([Conv, Conv, Deconv]),
        st.sampled_from([1, 3, 8, 16, 22, 40, 70]),
        st.sampled_from([3, 3, 1, (2, 3), 5]),
        st.sampled_from([1, 1, 1, 2]),
    )
    activation = st.sampled_from([Relu, Relu, Valley, None])
    pooling = st.tuples(
        st.sampled_from([MaxPooling, MaxPooling, MinPooling]), st.sampled_from([2, 2, 3, (1, 2)]), st.booleans()
    )
    first, second, activations = draw(convolution), draw(convolution), draw(st.tuples(activation, activation))
    (pool_kind, window, ceil_mode), ending = draw(pooling), draw(st.sampled_from(["depool", "pool", "dense"]))

    def make():
        pool = pool_kind(window, ceil_mode=ceil_mode)
        layers = [first[0](*first[1:], "same"), activations[0] and activations[0](), pool]
        layers += [Depooling(pool)] if ending == "depool" else []
        layers += [FullyConnected(second[1]) if ending == "dense" else second[0](*second[1:], "same")]
        layers += [activations[1] and activations[1](), MaxPooling(2, ceil_mode=True) if ending == "pool" else None]
        return [layer for layer in layers if layer]

    return make, (draw(st.integers(1, 4)), *size, draw(st.sampled_from([1, 3, 16, 20])))


@mock.patch.dict(cpu.winograd.SIDES, {3: (2,)})  # the larger squares spread NaN, and have a test of their own
def check_with_nan(make, batch, device):
    """All must agree exactly as it does without NaN, but for one thing.

    CPU shapes skip some of the zeros that numpy multiplies. So in a convolution's weight gradient, NaN must reach
    the same pairs of channel and filter, but may reach other taps of them.
    """
    if device.target.shapes == "gpu":
        check_parity(make, device, input=batch)
        return
    ours, reference = make(), make()
    for chain, place in [(ours, device), (reference, "numpy:float64")]:
        chain.input = Array(batch if chain is ours else batch.astype(float))
        chain.initialize(place)
        chain.run()
    assert np.isnan(reference.output.read()).any()

    def results(chain):
        gradients = [tensor.gradient.read() for tensor in chain.parameters]
        spread = [np.where(np.isnan(g).any(axis=(0, 1)), np.nan, g) if g.ndim == 4 else g for g in gradients]
        return [*(array.read() for array in (chain.output, chain.batch.gradient, *chain.offsets)), *spread]

    for actual, expected in zip(results(ours), results(reference), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("label", "examples"), random_runs(quick=3, long=8))
@pytest.mark.slow
def test_random_networks_agree_with_numpy_fused_or_not(label, examples):
    device = open_backend(label)

    @seed(f"{label} {examples}")
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(networks())
    def check(network):
        make, shape = network
        if label == "cuda":  # the stand-in is slow
            shape = (min(2, shape[0]), *(min(11, size) for size in shape[1:3]), shape[3])
        ties = integers(shape, 3) - 1
        spoilt = ties.copy()
        spoilt[0, 0, 0, 0] = np.nan
        for fuse in (True, False):
            assert check_parity(lambda fuse=fuse: FusedLayers(make(), fuse), device, input=ties) <= 1e-4
            check_with_nan(lambda fuse=fuse: FusedLayers(make(), fuse), spoilt, device)

    check()


@pytest.mark.parametrize(
    "method", [*cpu.CORRELATIONS, *cpu.GRADIENTS[:1]], ids=lambda module: module.__name__.rpartition(".")[2]
)
@pytest.mark.parametrize(
    "label", ["cpu-width16", *(pytest.param(label, marks=pytest.mark.sweep) for label in CPU_SHAPES[1:])]
)
def test_each_cpu_method_on_images_that_take_several_bands(label, method, monkeypatch):
    """The cost model is overruled, so that a method runs wherever it can."""
    for name in {"correlation_cycles", "gradient_cycles"} & set(vars(method)):
        cycles = getattr(method, name)
        monkeypatch.setattr(method, name, lambda *arguments, cycles=cycles: cycles(*arguments) * 1e-9)

    def make():
        pool = MaxPooling((2, 3), ceil_mode=True)
        layers = [Conv(72, 3, padding=((0, 3), (2, 1)), groups=2), Valley(), pool]
        return FusedLayers([*layers, Depooling(pool), Deconv(4, 3, padding=(1, 0), groups=2), Relu()])

    assert check_parity(make, open_backend(label), input=integers((2, 62, 46, 4), 3) - 1) <= 1e-4


@pytest.mark.parametrize(("kernel", "side", "pool"), [(3, 2, (2, 1)), (3, 4, None), (5, 2, 2), (5, 2, None)])
@pytest.mark.parametrize(
    "label", ["cpu-width16", *(pytest.param(label, marks=pytest.mark.sweep) for label in CPU_SHAPES[1:])]
)
def test_each_winograd_square_is_exact_on_small_integers(label, kernel, side, pool, monkeypatch):
    monkeypatch.setattr(cpu, "CORRELATIONS", [cpu.winograd])
    monkeypatch.setattr(cpu, "GRADIENTS", [cpu.winograd])
    monkeypatch.setattr(cpu.winograd, "SIDES", {kernel: (side,)})

    def make():
        layers = [Conv(42, kernel, padding=((0, 3), (2, 1)), groups=2), Relu()]
        return FusedLayers([*layers, MaxPooling(pool, ceil_mode=True)] if pool else layers)

    x, device = integers((5, 22, 17, 38), 3) - 1, open_backend(label)
    assert check_parity(make, device, input=x) <= 1e-4
    layer = Conv(20, kernel, bias=False)
    layer(x, device)
    layer.weights.write(weights := integers(layer.weights.shape, 5) - 2)
    assert np.array_equal(layer(x, device), ops.conv(x, weights))


def test_the_larger_winograd_squares_lose_no_nan_and_spread_it_only_within_a_square(monkeypatch):
    monkeypatch.setattr(cpu, "CORRELATIONS", [cpu.winograd])
    monkeypatch.setattr(cpu.winograd, "SIDES", {3: (4,)})
    layer, x = Conv(20, 3), integers((2, 14, 14, 18), 3).astype(np.float32)
    x[0, 5, 3, 0] = np.nan
    ours = layer(x, open_backend("cpu-width16"))
    expected = layer.twin()(x, "numpy:float64")
    assert np.isnan(expected).sum() == 9 * 20
    assert np.isnan(ours[np.isnan(expected)]).all()
    ours[0, :8, :4] = expected[0, :8, :4] = 0  # the two squares that read that pixel
    assert_close(ours, expected)


def test_a_deep_convolution_of_one_image_keeps_several_cores_busy(monkeypatch):
    device = open_backend("cpu-width16")
    monkeypatch.setattr(device, "target", replace(device.target, cores=4))
    layer, x = Conv(120, 3, padding=1), integers((1, 21, 19, 100), 3)
    assert_close(layer(x, device), layer.twin()(x, "numpy:float64"))
    launch = launches_of([layer])[-1]
    assert launch.grid.groups > 1
    assert launch.constants["CHUNK"] > launch.constants["TILE_SQUARES"]


@pytest.mark.parametrize("label", CPU_SHAPES)
@pytest.mark.slow
def test_the_selftest_reaches_every_cpu_kernel(label, monkeypatch):
    device, names = with_dots(monkeypatch, open_backend(label), "bfloat16"), set()
    monkeypatch.setattr(device, "kernel", lambda source, name: names.add(name) or Kernel(None, 1024, None))
    monkeypatch.setattr(device, "bind", lambda *arguments: None)
    monkeypatch.setattr(device, "submit", lambda launches: None)
    monkeypatch.setattr(device, "compiles_in_parallel", False)
    for case in CASES:
        inputs.ready(case.make, device, inputs.draw(case.inputs, np.random.default_rng(0)))
    files = Path(veles_lite.__path__[-1], "ocl", "cpu").glob("*.cl")
    assert {file.stem for file in files if "\nKERNEL " in file.read_text()} - names == set()


@pytest.mark.parametrize("kind", [Gelu, Tanh])
def test_a_smooth_activation_fuses_with_the_pool(kernel_device, kind):
    """Gelu's slope needs its input, and Tanh's doesn't. A single weight keeps Tanh short of saturating into ties."""

    def make():
        return FusedLayers([Conv(5, 1, bias=False), kind(), MaxAbsPooling(2)])

    assert check_parity(make, kernel_device, input=integers((2, 6, 7, 1), 9) / 4 - 1.125) <= 1e-4


def test_groups_are_found_by_structure(kernel_device):
    pool = MinPooling(3)
    layers = [Conv(5, 2), Valley(), pool, Depooling(pool), Deconv(3, 2), Relu(), FullyConnected(4), Valley()]
    assert fusions(ready(layers, (2, 8, 7, 1), kernel_device)) == {
        "valley1": "conv1",
        "pool1": "conv1",
        "depool1": "deconv1",
        "relu1": "deconv1",
        "valley2": "dense1",
    }


@pytest.mark.parametrize("pool", [lambda: MaxPooling(3, 2), lambda: MaxPooling(2, padding=1), lambda: AvgPooling(2)])
def test_a_pool_that_does_not_tile_or_select_stays_apart(cpu, pool):
    assert fusions(ready([Conv(2), Relu(), pool()], (1, 7, 7, 1), cpu)) == {"relu1": "conv1"}


def test_launches_beside_a_forward_are_refused():
    with pytest.raises(GraphError, match="its forward_launches would go unused"):

        class Own(Relu):
            def forward_launches(self, target):
                return []


def training(**options):
    layers = [Conv(4, padding=1), Relu(), MaxPooling(2), Conv(6, 1), Valley(), FullyConnected(9), FullyConnected(10)]
    return Training(DATA, layers, SoftmaxCrossEntropy(), Adam(0.02), epochs=2, batch_size=8, **options)


def test_training_follows_numpy_fused_or_not(kernel_device, share_everything):
    expected = losses(training().fit("numpy:float64"))
    for fuse in (True, False):
        flow = training()
        assert_close(losses(flow.fit(kernel_device, fuse=fuse)), expected)
        assert bool(fusions(flow)) == fuse


def test_reading_what_is_gone_names_keep(cpu, share_everything):
    flow = training()
    flow.fit(cpu)
    for array, why in [
        (flow["conv1"].output, "is fused"),
        (flow["relu1"].output.gradient, "is fused"),
        (flow["pool1"].input_offset, "is fused"),  # the last pass was an evaluation, which needs no offsets
        (flow["dense1"].output.gradient, "serves other arrays"),
    ]:
        with pytest.raises(VelesError, match=rf"{why}.*keep\(\)"):
            array.read()
    flow.fit(cpu, fuse=False)
    assert flow["conv1"].output.read().any()


@pytest.mark.parametrize("way", ["keep", "link", "assign", "link from outside"])
@pytest.mark.parametrize(
    ("unit", "attribute"), [("conv1", "output"), ("relu1", "output"), ("pool1", "input_offset"), ("dense1", "output")]
)
def test_an_array_that_is_asked_for_has_the_right_values(cpu, share_everything, unit, attribute, way):
    def last_values(device):
        flow, spy = training(), Unit()
        array = getattr(flow[unit], attribute)
        if way == "keep":
            array.keep()
        elif way == "assign":
            spy.link_from(flow.decision).seen = array
        else:
            (spy.link_from(flow.decision) if way == "link" else spy).link_attrs(flow[unit], attribute)
        flow.fit(device)
        return [array.read(), *([array.gradient.read()] if attribute == "output" else [])]

    for ours, expected in zip(last_values(cpu), last_values("numpy:float64"), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("gated", ["relu1", "pool1", "relu1_backward", "dense1_backward"])
def test_a_gate_works_as_it_does_on_numpy(cpu, share_everything, gated):
    def curve(device):
        flow, skip = training(), Bool()
        Call(lambda: skip.set(flow.loader.position % 16 == 0)).link_from(flow.recorder)
        flow[gated].gate_skip = skip
        return losses(flow.fit(device))

    assert_close(curve(cpu), curve("numpy:float64"))


def test_a_unit_may_overwrite_a_pools_output(cpu):
    def curve(device):
        flow = training()
        shift = Call(lambda: shift.output.write(shift.output.read() - 0.25)).link_attrs(flow["pool1"], "output")
        flow["conv2"].unlink_from(flow["pool1"]).link_from(shift.link_from(flow["pool1"]))
        return losses(flow.fit(device))

    assert_close(curve(cpu), curve("numpy:float64"))


def test_a_gate_that_comes_too_late_is_refused(cpu):
    flow = training()
    flow.initialize(cpu)
    assert not flow["relu1"].gate_skip
    with pytest.raises(GraphError, match="Set gate_skip before initialize"):
        flow["relu1"].gate_skip.set(True)


def test_an_outer_unit_sees_an_inner_workflows_array(cpu):
    inner, conv, relu = Workflow(), Conv(2), Relu()
    conv.input = Array(integers((1, 5, 5, 1), 3))
    inner.end_point.link_from(relu.link_from(conv.link_from(inner.start_point)).link_attrs(conv, ("input", "output")))
    outer = Workflow()
    outer.end_point.link_from(Unit().link_from(inner.link_from(outer.start_point)).link_attrs(conv, "output"))
    outer.initialize(cpu)
    outer.run()
    assert_close(np.maximum(conv.output.read(), 0), relu.output.read())


def device_bytes(function):
    launches = (launch for program in function.executable.programs([0]) for launch in program.launches)
    arrays = {array for launch in launches for array in launch.arrays if array is not None}
    sizes = {}
    for array in arrays:
        buffer = id(array.reserve(function.executable.options.device))
        sizes[buffer] = max(sizes.get(buffer, 0), array.device_bytes)
    return sum(sizes.values())


def test_prediction_keeps_nothing_for_a_backward_pass(cpu, share_everything, exact_sizes):
    def predictor(depth):
        layers = [layer for _ in range(depth) for layer in (Conv(4, 1), Valley(), MaxPooling(1))]
        flow = Training(DATA, [*layers, FullyConnected(10)], SoftmaxCrossEntropy(), batch_size=64)
        flow.initialize("numpy")
        expected = flow.predict(DATA.test.x)
        flow.initialize(cpu)
        assert_close(flow.predict(DATA.test.x), expected)
        (only,) = flow.as_model().predictor.function.programs
        return only

    one_activation = 64 * 8 * 8 * 4 * 4
    assert device_bytes(predictor(8)) - device_bytes(predictor(3)) < one_activation / 10


@pytest.mark.sweep
@pytest.mark.parametrize("label", ["cpu", "opencl", "opencl-width8", "opencl-gpu"])
@pytest.mark.parametrize("name", NETS | ODD_NETS)
def test_the_benchmark_nets_agree_with_numpy(name, label, monkeypatch):
    """Whole weights keep sums exact, and so the ties of ReLU and pools. A batch norm doesn't, and gets a smooth
    activation instead. An LSTM or a GPT has no ties, and weights that large would make it chaotic. They
    would overflow the exponential of a VAE.
    """
    net, exact = (NETS | ODD_NETS)[name], not name.endswith(("lstm", "resnet", "gpt", "vae"))
    monkeypatch.setattr(benchmark, "Relu", Relu if exact else Softplus)
    batch = (np.random.default_rng(0).random((net.batch_size, *net.sample)) < 0.2).astype(np.float32)
    assert (
        check_parity(lambda: FusedLayers(net.layers(), whole_weights=exact), open_backend(label), input=batch) <= 1e-4
    )


@pytest.mark.parametrize("needed_anyway", [True, False])
def test_a_term_of_two_products_is_stored_unless_those_are_in_memory_anyway(needed_anyway):
    x, first, second = (emit(Load(Array.zeros([8, 8])), (), (8, 8), FLOAT) for _ in range(3))
    a, b = x @ first, x @ second
    term = a * b
    later = (ops.sin(term) @ x + term) @ x
    result = later * a * b if needed_anyway else later
    graph = Graph([Node(Store(Array.zeros([8, 8])), [result], ())])
    assert (term in choose_roots(graph, {}, True, True)) != needed_anyway


def test_a_batch_norms_backward_pass_finds_its_relus_mask_without_reading_the_relu():
    rng = np.random.default_rng(0)
    x, first, second = (rng.standard_normal(shape, np.float32) for shape in ((2048, 8), (8, 24), (24, 8)))

    def loss(first, second, bias, x):
        y, *_ = batch_norm(x @ first, ops.ones(24), bias, 1e-5)
        return ops.sum((ops.maximum(y, 0) @ second) ** 2)

    given, function = (first, second, first[0], x), veles_lite.grad(loss, (0, 1, 2))
    compiled = veles_lite.jit(function, device=open_backend("cpu"))
    for ours, theirs in zip(compiled(*given), veles_lite.jit(function, device="numpy")(*given), strict=True):
        assert_close(np.asarray(ours), np.asarray(theirs))
    (program,) = compiled.programs
    *_, summing = (own for own in program.executable.groups if own.anchor and own.space and own.size == 2048 * 24)
    assert [value.size for value in summing.inputs].count(2048 * 24) == 1


@pytest.mark.parametrize("is_spent", [True, False])
def test_a_result_overwrites_an_operand_only_if_that_is_spent(is_spent):
    rng = np.random.default_rng(0)
    x, first, second = (rng.standard_normal(shape, np.float32) for shape in ((2048, 8), (8, 24), (24, 24)))

    def function(x, first, second):
        y = x @ first
        z = (y - ops.mean(y, 0)) @ second
        return z if is_spent else z * y

    compiled = veles_lite.jit(function, device=open_backend("cpu"))
    truth = veles_lite.jit(function, device="numpy")(x, first, second)
    for _ in range(2):
        assert_close(np.asarray(compiled(x, first, second)), np.asarray(truth))
    (program,) = compiled.programs
    updated = [own for step in program.executable.programs([0]) for launch in step.launches for own in launch.updates]
    assert any(array.size == 2048 * 24 for array in updated) == is_spent
