"""Workflows follow a change of shape or type between firings."""

import gc
import itertools
import weakref
from pathlib import Path

import numpy as np
import pytest
from zope.interface import implementer

from tests.backends import open_backend
from tests.flow.test_accelerated import Scale
from tests.flow.test_control_flow import chain
from veles_lite import (
    AcceleratedUnit,
    Array,
    BadFormatError,
    ICUDAUnit,
    INumpyUnit,
    IOpenCLUnit,
    KernelUnit,
    Launch,
    OpsUnit,
    Unit,
    jit,
    ops,
)
from veles_lite.flow import stand_ins
from veles_lite.flow.kernel_unit import launches_of, programs_of
from veles_lite.kernels.program import Program
from veles_lite.testing import assert_close
from veles_lite.transforms import cache
from veles_lite.transforms.tracing import Trace
from veles_lite.units import Depooling, FullyConnected, Layer, MaxPooling, Tanh

WAYS = "replaced", "resized", "rewritten"


class Camera(Unit):
    def __init__(self, frame, way="replaced"):
        super().__init__()
        self.frame, self.way, self.output = frame, way, Array(frame)

    def run(self):
        if self.way == "replaced":
            self.output = Array(self.frame)
            return
        if self.way == "resized" or self.frame.dtype != self.output.dtype:
            self.output.allocate(self.frame.shape, self.frame.dtype)
        self.output.write(self.frame)


class Twice(OpsUnit):
    def forward(self, input):
        return 2 * input


class Centre(OpsUnit):
    def forward(self, input):
        return input - ops.mean(input, axis=1, keepdims=True)


class Ramp(OpsUnit):
    """With a table that its `prepare` makes for each shape."""

    ramp = Array()

    def prepare(self):
        self.ramp = Array(np.arange(self.input.shape[2], dtype=self.input.dtype)[:, None])
        super().prepare()

    def forward(self, input, ramp):
        return input + ramp


class Remade(Scale):
    def prepare(self):
        self.output = Array.zeros(self.input.shape, self.input.dtype)


@implementer(INumpyUnit, IOpenCLUnit, ICUDAUnit)
class ByHand(AcceleratedUnit):
    """It copies with the driver, between buffers that it looks up when it is bound."""

    def __init__(self, **options):
        super().__init__(**options)
        self.output = Array()
        self.demand("input")

    def prepare(self):
        self.output.allocate(self.input.shape, self.input.dtype)

    def numpy_init(self):
        self.source, self.size = [self.input], self.input.device_bytes

    def numpy_run(self):
        self.output.write(self.input.read())

    def ocl_run(self):
        self.device.copy(self.output.buffer(self.device, write=True), self.source[0].buffer(self.device), self.size)

    ocl_init = cuda_init = numpy_init
    cuda_run = ocl_run


class Tripled(Layer):
    def numpy_forward(self, x):
        return 3 * x

    def forward_launches(self, target):
        file, constants = Path(__file__).with_name("scale.cl"), {"COUNT": self.input.size, "FACTOR": 3.0}
        yield Launch(file, grid=self.input.size, reads=[self.input], writes=[self.output], constants=constants)


class Turn(Unit):
    def __init__(self, threaded):
        super().__init__()
        self.THREADED, self.output = threaded, Array()

    def initialize(self, device):
        Turn.run(self)

    def run(self):
        turned = self.input.read().swapaxes(1, 2)
        if turned.dtype != self.output.dtype:
            self.output.allocate(turned.shape, turned.dtype)
        self.output.write(turned)


def wired(*units):
    for source, unit in itertools.pairwise(units):
        unit.link_attrs(source, ("input", "output"))
    return chain(*units)


def nested(*units):
    flow = wired(*units)
    units[0].link_attrs(flow, "input")
    return flow.link_attrs(units[-1], "output")


def pooled_and_back():
    pool = MaxPooling(2)
    return [pool, Depooling(pool)]


def only_the_largest(x):
    result = np.zeros_like(x)
    for row, column in itertools.product(range(0, x.shape[1] - 1, 2), range(0, x.shape[2] - 1, 2)):
        for sample in range(len(x)):
            down, right = divmod(x[sample, row : row + 2, column : column + 2].argmax(), 2)
            result[sample, row + down, column + right] = x[sample, row + down, column + right]
    return result


def by_hand(device):
    return ByHand(force_numpy=device.backend == "cpu")


STAGES = {
    "ops": (lambda device: [Twice()], lambda x: 2 * x),
    "sum": (lambda device: [Centre()], lambda x: x - x.mean(axis=1, keepdims=True)),
    "prepared": (lambda device: [Ramp()], lambda x: x + np.arange(x.shape[2], dtype=x.dtype)[:, None]),
    "kernel": (lambda device: [Scale(0.5)], lambda x: x / 2),
    "remade": (lambda device: [Remade(-1.0)], np.negative),
    "by hand": (lambda device: [by_hand(device)], lambda x: x),
    "layer": (lambda device: [Tanh()], np.tanh),
    "opaque": (lambda device: [Tripled()], lambda x: 3 * x),
    "python": (lambda device: [Turn(threaded=False)], lambda x: x.swapaxes(1, 2)),
    "threaded": (lambda device: [Turn(threaded=True)], lambda x: x.swapaxes(1, 2)),
    "nested": (lambda device: [nested(Twice(), Scale(0.5), Tanh())], np.tanh),
    "pool": (lambda device: pooled_and_back(), only_the_largest),
}
SHAPES = [(1, 4, 6, 1), (1, 6, 4, 1), (2, 3, 4, 1), (1, 5, 9, 1)]


@pytest.fixture
def efforts(monkeypatch):
    """A list that grows with each trace, and with each planning of launches."""
    made = []
    for kind in (Trace, Program):
        real = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda *given, real=real: (made.append(real), real(*given))[1])
    return made


def follow(device, names, way, layouts, efforts, seed=0):
    random = np.random.default_rng(seed)
    camera = Camera(np.zeros((1, 2, 2, 1), np.float32), way)
    units = [unit for name in names for unit in STAGES[name][0](device)]
    flow = wired(camera, *units)
    flow.initialize(device)
    for turn in range(3):
        efforts.clear()
        for shape, dtype in layouts:
            expected = camera.frame = random.normal(size=shape).astype(dtype)
            flow.run()
            for name in names:
                expected = STAGES[name][1](expected)
            assert units[-1].output.layout == (expected.shape, dtype), (names, way)
            assert_close(units[-1].output.read(), expected, f"{names}, {way}")
            if dtype == np.float64:
                np.testing.assert_allclose(units[-1].output.read(), expected, atol=1e-12)
        assert turn < 2 or not efforts, (names, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_each_kind_of_unit_follows(label, name, way, efforts):
    layouts = [(SHAPES[0], np.float32), (SHAPES[1], np.float32), (SHAPES[1], np.float64)]
    follow(open_backend(label), [name], way, layouts, efforts)


@pytest.mark.parametrize(
    ("label", "seed"),
    [
        *(("numpy", seed) for seed in range(20)),
        *(
            pytest.param(label, seed, marks=pytest.mark.slow)
            for label in ("cpu", "opencl", "cuda")
            for seed in range(3)
        ),
        *(pytest.param("cpu", seed, marks=pytest.mark.sweep) for seed in range(3, 40)),
    ],
)
def test_random_chains_give_what_numpy_does(label, seed, efforts):
    random = np.random.default_rng([seed, len(label)])
    # Ties among a pool's values would go by rounding, so it gets the frames as they are.
    names = [*random.choice([name for name in STAGES if name != "pool"], random.integers(2, 6))]
    names = ["pool", *names] if random.random() < 0.3 else names
    layouts = [(SHAPES[random.integers(4)], [np.float32, np.float64][random.random() < 0.3]) for _ in range(4)]
    follow(open_backend(label), names, WAYS[seed % 3], layouts, efforts, seed)


def test_integers_are_followed_and_a_refused_frame_does_no_harm(device):
    flow = wired(camera := Camera(np.ones(3, np.float32)), Twice(), last := Twice())
    flow.initialize(device)
    for camera.frame in (np.arange(3, dtype=np.uint16), np.ones(3, np.float32)):
        flow.run()
        assert last.output.layout == (camera.frame.shape, camera.frame.dtype)
        assert last.output.read().tolist() == (4 * camera.frame).tolist()
        camera.frame = np.ones(0, np.float32)
        with pytest.raises(BadFormatError, match="is empty"):
            flow.run()


def test_neighbours_stay_fused(cpu):
    flow = wired(camera := Camera(np.ones((2, 3), np.float32)), Twice(), Tanh(), Twice())
    flow.initialize(cpu)
    camera.frame = np.ones((5, 7), np.float32)
    flow.run()
    assert len(launches_of(flow.units)) == 1


def test_a_result_on_the_device_can_replace_an_input(device, efforts):
    unit, add = Twice(), jit(lambda x: x + 1, device=device)
    unit.input = Array(np.zeros(3, np.float32))
    unit.initialize(device)
    for turn in range(4):
        efforts.clear()
        unit.input = add(np.full(3, turn, np.float32))
        unit.run()
        assert unit.output.read().tolist() == [2 * turn + 2] * 3
    assert not efforts


@pytest.mark.parametrize("make", [Twice, lambda: Scale(2.0)])
def test_two_arrays_can_take_turns(device, make, efforts, monkeypatch):
    monkeypatch.setattr(stand_ins, "STEADY_FIRINGS", 3)
    unit = make()
    unit.input = Array(np.ones(3, np.float32))
    unit.initialize(device)
    for _ in range(6):
        efforts.clear()
        unit.run()
        unit.input, unit.output = unit.output, unit.input
    assert not efforts
    assert (unit.input.read()[0], unit.output.read()[0]) == (64, 32)
    for value in range(8):  # now they stay, and the stand-ins go
        unit.input.write(np.full(3, value))
        unit.run()
        assert unit.output.read()[0] == 2 * value
    for program in programs_of(unit):
        assert unit.input in program.inputs


def test_a_replaced_array_is_updated_in_place(device):
    class Bump(OpsUnit):
        def forward(self, frame):
            return {"frame": frame + 1}

    unit, frames = Bump(), [Array(np.zeros(size, np.float32)) for size in (2, 3, 2)]
    unit.frame = Array(np.zeros(2, np.float32))
    unit.initialize(device)
    for unit.frame in [*frames, frames[0]]:
        unit.run()
    assert [frame.read().tolist() for frame in frames] == [[2, 2], [1, 1, 1], [1, 1]]


def test_an_input_can_become_a_neighbours_output(device):
    first, second = Twice(), Twice()
    first.input, second.input = Array(np.ones(2, np.float32)), Array(np.ones(2, np.float32))
    flow = chain(first, second)
    flow.initialize(device)
    second.input = first.output
    for value in (3, 5):
        first.input.write([value, value])
        flow.run()
        assert second.output.read().tolist() == [4 * value] * 2


class OpsTotal(OpsUnit):
    total = Array()

    def prepare(self):
        self.total = Array.zeros(self.input.shape)
        super().prepare()

    def forward(self, input, total):
        return {"total": total + input}


class KernelTotal(KernelUnit):
    def __init__(self):
        super().__init__()
        self.total = Array()

    def prepare(self):
        self.total.allocate(self.input.shape)

    def numpy_run(self):
        self.total.write(self.total.read() + self.input.read())

    def launches(self, target):
        file, count = Path(__file__).with_name("add.cl"), self.input.size
        yield Launch(file, grid=count, reads=[self.input], updates=[self.total], constants={"COUNT": count})


class NamedTotal(KernelTotal):
    STATE = ("total",)


@implementer(INumpyUnit)
class NumpyTotal(AcceleratedUnit):
    def __init__(self):
        super().__init__(force_numpy=True)

    def numpy_init(self):
        self.total = np.zeros(self.input.shape)

    def numpy_run(self):
        self.total += self.input.read()


TOTALS = [OpsTotal, KernelTotal, NamedTotal, NumpyTotal]


@pytest.mark.parametrize("way", ["replaced", "rewritten"])
@pytest.mark.parametrize("kind", TOTALS)
def test_state_that_cannot_follow_raises_and_is_kept(device, kind, way):
    flow = wired(camera := Camera(np.ones((1, 1), np.float32), way), unit := kind())
    flow.initialize(device)
    camera.frame = wide = np.ones((2, 3), np.float32)  # nothing is lost yet
    flow.run()
    flow.run()
    camera.frame = wide.T
    for _ in range(2):
        with pytest.raises(BadFormatError, match=r"total1 .*'total' holds 2×3 float.. values.* needs 3×2.*TRANSIENT"):
            flow.run()
    assert np.array_equal(unit.total, 2 * wide)
    camera.frame = wide
    flow.run()
    assert np.array_equal(unit.total, 3 * wide)


@pytest.mark.parametrize("kind", TOTALS)
def test_transient_state_starts_afresh(device, kind):
    unit = type("Afresh", (kind,), {"TRANSIENT": ("total",)})()
    flow = wired(camera := Camera(np.ones((2, 3), np.float32)), unit)
    flow.initialize(device)
    flow.run()
    camera.frame = camera.frame.T
    flow.run()
    assert np.array_equal(unit.total, camera.frame)


def test_weights_that_do_not_fit_raise_and_are_kept(device):
    flow = wired(camera := Camera(np.ones((2, 3), np.float32)), dense := FullyConnected(2))
    flow.initialize(device)
    weights, camera.frame = dense.weights.read(), np.ones((3, 2), np.float32)
    with pytest.raises(BadFormatError, match="weights array is 3×2, but this input needs 2×2"):
        flow.run()
    for camera.frame in (np.ones((2, 3), np.float32), np.ones((4, 3))):
        flow.run()
        assert dense.output.dtype == camera.frame.dtype
        assert_close(dense.output.read(), camera.frame @ weights + dense.bias.read())


@pytest.mark.parametrize("make", [Twice, lambda: Scale(2.0)])
def test_old_shapes_hold_no_memory(cpu, make, monkeypatch):
    monkeypatch.setattr(cache, "MOST_PROGRAMS", 2)
    monkeypatch.setattr(cache, "SPARE_BYTES", 2**18)
    flow = wired(camera := Camera(np.ones(1, np.float32), "rewritten"), unit := make())
    flow.initialize(cpu)
    buffers, programs = [], []
    for size in range(1, 7):
        camera.frame = np.ones(size, np.float32)
        flow.run()
        buffers.append(weakref.ref(unit.output.buffer(cpu).base))
        programs.append(weakref.ref(programs_of(unit)[0]))
    assert unit.output.read().tolist() == [2] * 6
    gc.collect()
    assert [buffer() is not None for buffer in buffers] == [False] * 5 + [True]
    assert [program() is not None for program in programs] == [False] * 2 + [True] * 4
