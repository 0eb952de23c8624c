"""Every kind of stage, and a pipeline as an ordinary workflow."""

import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tests.flow
from tests.units.pipelines.conftest import Counting, frame, keys_in, lines_in, results
from veles_lite import (
    Array,
    Bool,
    GraphError,
    KernelUnit,
    Launch,
    OnHost,
    OpsUnit,
    Pipeline,
    Sink,
    Source,
    Unit,
    VelesError,
    Workflow,
    graph,
    jit,
    ops,
)
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.units import Conv, Dropout, FullyConnected, Sequential, Tanh

FRAMES = [frame(0), frame(1), frame(2, (4, 9)), frame(3), frame(4, (4, 9))]


def scale(x, factor):
    return factor * x


def test_functions_follow_each_shape_and_fuse(device):
    got, offset = [], 0.5
    source = Source(range(5), FRAMES.__getitem__)
    stages = partial(scale, factor=3.0), lambda x: x + offset, jit(ops.tanh)
    pipeline = Pipeline(source, *stages, Sink(lambda item, y: got.append(y)))
    pipeline.initialize(device)
    pipeline.run()
    for x, y in zip(FRAMES, got, strict=True):
        assert_allclose(y, np.tanh(3 * x + 0.5), rtol=1e-6)
    assert [unit.name for unit in pipeline.stages] == ["scale", "stage1", "tanh"]
    assert len(launches_of(pipeline.stages)) == (device.backend != "numpy")


def test_types_are_kept(device):
    values = [np.arange(4, dtype=dtype) for dtype in ("uint16", "float64", "float32", "int64", ">u2", "float64")]
    for x, y in zip(values, results(values, lambda x: x + x, lambda x: x[::-1], device=device), strict=True):
        assert y.dtype.name == x.dtype.name and y.tolist() == [6, 4, 2, 0]


def test_tuples_and_dicts_go_to_parameters_or_whole(device):
    stages = (
        lambda image, gain: {"image": image * gain, "peak": ops.max(image), "unit": "counts"},
        lambda peak, image, unit: (image / peak, {"unit": unit}),
        lambda both: {"total": ops.sum(both[0]), "inner": both[1]},
    )
    for x, y in zip(FRAMES, results([(x, 2) for x in FRAMES], *stages, device=device), strict=True):
        assert_allclose(y["total"], (2 * x / x.max()).sum(), rtol=1e-5)
        assert y["inner"] == {"unit": "counts"}


def test_a_dict_may_change_its_order_and_its_keys(device):
    a, b = FRAMES[:2]
    values = [{"a": a, "b": b}, {"b": b, "a": a}, {"a": a}, {"a": b, "b": a}]
    got = results(values, lambda a, b=0: a - b, device=device)
    assert_allclose(got, [a - b, a - b, a, b - a])


class Scale(KernelUnit):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.output = factor, Array()
        self.demand("input")

    def prepare(self):
        self.output.allocate(self.input.shape)

    def numpy_run(self):
        self.output.write(self.factor * self.input.read())

    def launches(self, target):
        constants = {"COUNT": self.input.size, "FACTOR": self.factor}
        file = Path(tests.flow.__file__).with_name("scale.cl")
        yield Launch(file, grid=self.input.size, reads=[self.input], writes=[self.output], constants=constants)


class Masked(OpsUnit):
    def forward(self, image, mask):
        return image * mask


def test_units_of_every_kind(device):
    stages = Scale(2.0), lambda x: {"image": x, "mask": x > 1}, Masked(), Counting(), lambda x: -x
    for count, (x, y) in enumerate(zip(FRAMES, results(FRAMES, *stages, device=device), strict=True), 1):
        assert_allclose(y, -(2 * x * (2 * x > 1) + count), rtol=1e-6)


def test_a_stage_on_the_host_may_give_any_shape_and_any_object(device):
    values = [np.array(x, np.int32) for x in ([1, 1, 2], [5, 4, 3], [7, 7, 7])]
    stages = lambda x: x + 1, OnHost(partial(np.unique, return_counts=True)), lambda x, n: x * n, OnHost(set)
    assert results(values, *stages, device=device) == [{4, 3}, {4, 5, 6}, {24}]


def test_a_layer_takes_an_item_as_one_sample_in_evaluation(device):
    net = Sequential(Conv(3, 3), Dropout(0.5), Tanh())
    images = [(255 * frame(0, (6, 5, 1))).astype(np.uint8), frame(1, (7, 7, 1))]
    for x, y in zip(images, results(images, net, device=device), strict=True):
        assert_allclose(y, net.one(x, "numpy"), atol=1e-5)


def test_a_function_calls_layers_as_in_evaluation():
    dropout = Dropout(0.5)
    assert_array_equal(results(FRAMES[:1], lambda x: dropout(x))[0], FRAMES[0])


class Watcher(Unit):
    def __init__(self):
        super().__init__()
        self.seen, self.odd = [], Bool()

    def run(self):
        self.seen.append((self.item, float(self.input.read().sum())))
        self.odd.set(self.item % 2)


@pytest.mark.parametrize("gated", [lambda: lambda x: x + 100, Counting, lambda: FullyConnected(2)])
def test_links_and_gates(device, gated):
    got, source, watcher, stage = [], Source(range(4), lambda n: np.full(2, n, np.float32)), Watcher(), gated()
    stages = lambda x: 2 * x, lambda x: x + 1, watcher, stage, lambda x: -x
    pipeline = Pipeline(source, *stages, Sink(lambda item, y: got.append(y[0])))
    watcher.link_attrs(source, "item")
    side = Watcher().link_from(pipeline.stages[1]).link_attrs(source, "item")
    side.link_attrs(pipeline.stages[0], ("input", "output"))
    (stage if isinstance(stage, Unit) else pipeline.stages[3]).gate_skip = watcher.odd
    pipeline.profile = {}
    pipeline.initialize(device)
    pipeline.run()
    assert side.seen == [(n, 4 * n) for n in range(4)]
    assert got[1::2] == [-3, -7] and got[0] != -1 and got[2] != -5
    assert [pipeline.profile[unit].firings for unit in pipeline.stages] == [4, 4, 4, 2, 4]
    assert "source" in graph(pipeline) and "watcher1" in graph(pipeline)


@pytest.mark.parametrize(("unit", "gate"), [("sink", "gate_skip"), ("exp", "gate_block")])
def test_an_item_that_a_gate_keeps_from_the_sink_is_done(tmp_path, unit, gate):
    source, watcher, sink = Source(range(2), frame), Watcher(), Sink(lambda item, x: {"written": True})
    pipeline = Pipeline(source, watcher.link_attrs(source, "item"), ops.exp, sink)
    setattr(pipeline[unit], gate, watcher.odd)
    pipeline.initialize("numpy")
    pipeline.run(tmp_path)
    assert lines_in(tmp_path) == [{"item": "0", "written": True}, {"item": "1"}]


@pytest.mark.parametrize("wrap", [Array, np.array])
def test_a_unit_may_make_a_new_output_at_each_firing(device, wrap):
    class Fresh(Unit):
        def run(self):
            self.output = wrap(2 * self.input.read())

    for stages in [Fresh()], [Fresh(), ops.abs]:
        for x, y in zip(FRAMES, results(FRAMES, *stages, device=device), strict=True):
            assert_array_equal(y, 2 * x)


def test_a_threaded_unit_fails_under_its_own_item(tmp_path):
    class Plotter(Watcher):
        THREADED, TRANSIENT = True, ("seen", "odd")

        def run(self):
            self.seen.append(threading.current_thread().name)
            assert self.item != 3

    source, plotter = Source(range(5), frame), Plotter()
    pipeline = Pipeline(source, ops.exp, Sink(), on_error="skip")
    plotter.link_from(source).link_attrs(source, "item")
    with pytest.raises(VelesError, match="3 failed in plotter1"):
        pipeline.run(tmp_path)
    assert keys_in(tmp_path) == [*"0124"] and "worker" in plotter.seen[-1]


def test_arrays_may_be_empty(device):
    stages = OnHost(lambda x: x[x > 1]), ops.abs, lambda x: {"doubled": 2 * x, "total": ops.sum(x)}
    got = results([[0.5, 1.0], [2.0, 3.0], [0.0]], lambda x: x, *stages, device=device)
    assert [(y["doubled"].tolist(), y["total"]) for y in got] == [([], 0), ([4, 6], 5), ([], 0)]


def test_the_source_takes_no_gate():
    pipeline = Pipeline(Source([0], frame), Sink())
    pipeline.source.gate_skip = Bool()
    with pytest.raises(GraphError, match="can't have a gate"):
        pipeline.run()


def test_a_pipeline_inside_a_workflow(device):
    got, flow = [], Workflow()
    pipeline = Pipeline(Source(FRAMES), lambda x: 2 * x, Sink(lambda item, y: got.append(y)))
    flow.end_point.link_from(pipeline.link_from(flow.start_point))
    flow.initialize(device)
    flow.run()
    flow.run()
    assert len(got) == 10 and (got[7] == 2 * FRAMES[2]).all()


def test_a_function_that_needs_numpy_is_pointed_to_the_host():
    with pytest.raises(VelesError, match=r"(?s)0 failed in stage1.*OnHost"):
        results(FRAMES, lambda x: np.unique(np.asarray(x)))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [Source([]), ops.exp], "ends with a Sink"),
        (lambda: [Source([]), Tanh, Sink()], r"Call it: Tanh\(\)"),
        (lambda: [Source([]), 3, Sink()], "must be a function"),
        (lambda: [Source([]), *[Counting()] * 2, Sink()], "two places"),
    ],
)
def test_mistakes_in_the_list_of_stages(stages, message):
    with pytest.raises(GraphError, match=message):
        Pipeline(*stages())
