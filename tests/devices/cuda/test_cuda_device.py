"""The CUDA device under the real pycuda and cuda-bindings: replay, contexts, faults and exits."""

import gc
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from zope.interface import implementer

from tests import cuda_glue, cuda_stand_in
from tests.backends import open_backend
from tests.kernels import planted
from veles_lite import AcceleratedUnit, Array, Bool, DeviceError, ICUDAUnit, Unit
from veles_lite.devices.device import LAUNCHES_AHEAD
from veles_lite.flow import stretches
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.units import (
    Adam,
    Conv,
    Cosine,
    Dataset,
    FullyConnected,
    MaxPooling,
    Relu,
    SoftmaxCrossEntropy,
    Training,
    load_dataset,
)

X, Y = load_dataset("digits").train.take(np.arange(70))


@pytest.fixture(params=["cuda", "cuda-bindings"])
def cuda(request):
    return open_backend(request.param)


def reopened(device, replay):
    fresh = type(device)(0, type(device._driver))
    fresh.replay = replay
    return fresh


@pytest.fixture
def stand_in(cuda):
    if cuda_glue.has_real_driver():
        pytest.skip("this looks inside the stand-in, and a real driver is installed")
    yield cuda
    cuda_stand_in.clear_fault()


class Toggle(Unit):
    def __init__(self):
        super().__init__()
        self.on, self.firings = Bool(), 0

    def run(self):
        self.firings += 1
        self.on.set(self.firings % 3 == 0)


def small_training():
    """With a schedule, and a partial batch at the end of each pass."""
    layers = [Conv(4, padding=1), Relu(), MaxPooling(2), FullyConnected(10)]
    data = Dataset((X[:60], Y[:60]), (X[60:], Y[60:]))
    return Training(data, layers, SoftmaxCrossEntropy(), Adam(Cosine(0.02)), epochs=2, batch_size=8)


def test_replay_on_and_off_give_the_same_bits(cuda):
    def train(replay):
        training = small_training()
        training.optimizer.gate_skip = Toggle().link_from(training.loader).on
        history = training.fit(reopened(cuda, replay))
        weights = [tensor.read().tobytes() for tensor in training.optimizer.parameters]
        return [(epoch["train_loss"], epoch["validation_loss"]) for epoch in history], weights, training.optimizer.step

    with_replay = train(True)
    assert with_replay == train(False)
    assert 0 < with_replay[2] < 16


@pytest.mark.parametrize("replay", [True, False])
def test_a_step_becomes_one_graph_launch(stand_in, replay, monkeypatch):
    monkeypatch.setattr(stretches, "SECONDS", 1e6)  # or the machine's load decides which sequences come
    training = small_training()
    training.fit(reopened(stand_in, replay))
    for _ in range(2):  # a sequence is recorded when it recurs, and some come only once in a run
        training.run()
    before = cuda_stand_in.counts()
    training.run()
    direct, recorded, replayed, *_ = np.subtract(cuda_stand_in.counts(), before)
    if replay:
        # A pass splits its first step, where its sums are zeroed, and its last, where they are read.
        steps, passes = 2 * (8 + 2), 4
        one_step = len(launches_of(training))
        assert recorded == 0
        assert steps <= replayed <= steps + 2 * passes
        assert direct < one_step
    else:
        assert (recorded, replayed) == (0, 0)


def test_a_dropped_workflow_frees_its_memory(stand_in):
    small_training().fit(stand_in)
    gc.collect()
    before = cuda_stand_in.counts().live_allocations
    small_training().fit(stand_in)
    gc.collect()
    assert cuda_stand_in.counts().live_allocations == before


def test_another_thread_can_run_a_workflow(cuda):
    training = small_training()
    training.initialize(cuda)
    with ThreadPoolExecutor() as pool:
        pool.submit(training.run).result()
    assert len(training.decision.history) == 2


def test_no_context_stays_current(cuda):
    from veles_lite.devices.cuda.calls import call

    small_training().fit(cuda)
    assert int(call("cuCtxGetCurrent")) == 0


def test_both_libraries_give_the_same_bits():
    losses = [small_training().fit(open_backend(label))[-1]["validation_loss"] for label in ("cuda", "cuda-bindings")]
    assert losses[0] == losses[1]


def test_the_host_stays_near_the_device(stand_in):
    layer = Relu()
    layer(X, stand_in)
    for _ in range(3 * LAUNCHES_AHEAD + 50):
        layer.run()
    assert LAUNCHES_AHEAD <= cuda_stand_in.counts().unfinished <= 2 * LAUNCHES_AHEAD + 2


def test_a_download_can_be_waited_for_later(stand_in):
    array, staging = Array(np.arange(4, dtype=np.float32)), stand_in.staging(4)
    staging[:] = -1
    wait = stand_in.start_download(array.buffer(stand_in), staging)
    assert staging.tolist() == [-1] * 4
    wait()
    assert staging.tolist() == [0, 1, 2, 3]


def test_a_unit_may_call_pycuda_itself():
    cuda = open_backend("cuda")
    import pycuda.driver

    @implementer(ICUDAUnit)
    class Fill(AcceleratedUnit):
        def cuda_init(self):
            self.output = Array.zeros([4], np.uint8)

        def cuda_run(self):
            pycuda.driver.memset_d8_async(self.output.buffer(self.device, write=True), 7, 4, self.device.stream)

    unit = Fill()
    unit.initialize(cuda)
    unit.run()
    assert unit.output.read().tolist() == [7] * 4


def test_running_out_of_memory_is_explained(cuda):
    with pytest.raises(DeviceError, match="has no room for"):
        cuda.allocate(2**42)


@pytest.mark.parametrize(
    ("fault", "finding"), [("out-of-bounds write", "out-of-bounds write"), ("missing barrier", "race|uninitialised")]
)
def test_the_stand_in_finds_a_planted_fault(stand_in, monkeypatch, fault, finding):
    planted.plant(fault, monkeypatch.setattr)
    with pytest.raises(DeviceError, match=finding):
        planted.run_a_product(stand_in)


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(textwrap.dedent(text))
    return subprocess.run(
        [sys.executable, "-m", "tests.cuda_glue", tmp_path / "script.py"], capture_output=True, text=True
    )


@pytest.mark.parametrize(("ending", "code", "last_words"), [("pass", 0, ""), ("1 / 0", 1, "division by zero\n")])
def test_the_process_exits_cleanly(cuda, tmp_path, ending, code, last_words):
    script = f"""
        import sys
        sys.modules.update({{"pycuda": None}} if {cuda._driver.name != "pycuda"} else {{}})
        from veles_lite import open_device
        from veles_lite.units import Relu
        layer = Relu()
        print(layer([[-1.0, 2.0]], open_device("cuda")))
        layer.run()
        {ending}
    """
    result = run_script(tmp_path, script)
    assert (result.returncode, result.stdout) == (code, "[[0. 2.]]\n")
    assert result.stderr.endswith(last_words)
    assert "PyCUDA" not in result.stderr


def test_a_run_says_why_it_leaves_the_gpu_unused(tmp_path):
    open_backend("cuda")
    script = """
        import sys
        for name in [name for name in sys.modules if name.startswith(("cuda.", "veles_lite.devices.cuda"))]:
            del sys.modules[name]
        sys.modules["cuda"], sys.argv = None, ["veles-lite", "run", "digits", "epochs=1"]
        from veles_lite.cli.app import main
        main()
    """
    text = " ".join(run_script(tmp_path, script).stdout.split())
    assert "No discrete GPU works. CUDA can't be loaded" in text
    assert "pip install '.[cuda13]'" in text
