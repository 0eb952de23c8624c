"""What the launches of a CUDA graph wait for."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from tests.devices.cuda.test_cuda_device import cuda, reopened, small_training, stand_in  # noqa: F401
from veles_lite import DeviceError

graph = pytest.importorskip("veles_lite.devices.cuda.graph")


def waits(*launches):
    """Each launch is the letters that it reads, and those that it writes. A dash is a null pointer."""
    pointers = ([0 if name == "-" else ord(name) for name in reads + writes] for reads, writes in launches)
    bound = [
        SimpleNamespace(pointers=own, read_only=len(reads)) for own, (reads, _) in zip(pointers, launches, strict=True)
    ]
    return [*graph.dependencies(bound)]


def test_readers_run_side_by_side_and_the_next_writer_waits_for_all():
    assert waits(("", "a"), ("a", "b"), ("a", "c"), ("", "a"), ("", "a")) == [[], [0], [0], [2, 1], [3]]


def test_null_pointers_and_what_is_waited_for_anyway_count_for_nothing():
    assert waits(("-", "a-"), ("-", "b-"), ("a", "c"), ("abc", "a")) == [[], [], [0], [2, 1]]


def weights_after_training(device, replay):
    (training := small_training()).fit(reopened(device, replay))
    return np.concatenate([tensor.read().ravel() for tensor in training.optimizer.parameters])


def test_gradients_overlap_and_a_missing_wait_would_show(stand_in, monkeypatch):  # noqa: F811
    def noted(launches):
        depths = []
        for earlier in real(launches):
            depths.append(1 + max((depths[number] for number in earlier), default=0))
            yield earlier
        shares.append((len(launches), max(depths)))

    def only_after_the_first(launches):
        return ([0] if number else [] for number in range(len(launches)))

    real, shares, expected = graph.dependencies, [], weights_after_training(stand_in, replay=False)
    monkeypatch.setattr(graph, "dependencies", noted)
    assert np.array_equal(weights_after_training(stand_in, replay=True), expected)
    count, depth = max(shares)
    assert depth < 0.8 * count
    monkeypatch.setattr(graph, "dependencies", only_after_the_first)
    assert not np.array_equal(weights_after_training(stand_in, replay=True), expected)


def test_a_graph_must_not_outlive_its_launches(stand_in):  # noqa: F811
    from veles_lite.devices.cuda.calls import call

    kernel = stand_in.kernel('extern "C" __global__ void fill(float* x) { x[0] = 1; }', "fill")
    with stand_in.active():
        recorded = graph.graph_of([stand_in.bind(kernel, [stand_in.allocate(4)], 1, 1)])
        gc.collect()
        call("cuGraphLaunch", recorded.handle, stand_in._handle)
    with pytest.raises(DeviceError, match="out-of-bounds"):
        stand_in.synchronize()
