"""A forked child works on the cpu device and on numpy, and elsewhere is told at once to use spawn."""

import subprocess
import sys

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import units as u

PROGRAM = """
import multiprocessing, sys, threading
import numpy as np
spec = sys.argv[2]
if spec == "cuda":
    from tests import cuda_glue
    cuda_glue.provide_a_driver()
from veles_lite import DeviceError, open_device
from veles_lite.units import load_model

path, x = sys.argv[1], np.ones((40, 4), np.float32)
model = load_model(path, open_device(spec, threads=3))
expected, ended = model.predict(x), threading.Event()

def keep_predicting():
    while not ended.is_set():
        assert np.array_equal(model.predict(x), expected)

def work(way):
    try:
        ours = model if way == "inherited" else load_model(path, spec)
        return "right" if np.array_equal(ours.predict(x), expected) else "wrong"
    except DeviceError as error:
        return "spawn" if "spawn" in str(error) else str(error)

# The forks catch that thread at any point, with its locks held and its launches half done.
(busy := threading.Thread(target=keep_predicting)).start()
try:
    for way in ["inherited", "anew"] * 4:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(work, [way]).get(60))
finally:
    ended.set()
busy.join()
print(work("inherited"))
"""


@pytest.mark.parametrize(
    ("spec", "outcome"), [("numpy", "right"), ("cpu", "right"), ("opencl", "spawn"), ("cuda", "spawn")]
)
def test_a_worker_answers_or_names_spawn(spec, outcome, tmp_path):
    open_backend(spec)
    x, path = np.ones((40, 4)), tmp_path / "model.safetensors"
    (training := u.Training(u.Dataset((x, x)), [u.FullyConnected(4)], u.Huber())).initialize("numpy")
    training.save(path)
    done = subprocess.run([sys.executable, "-c", PROGRAM, path, spec], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == [outcome] * 8 + ["right"], done.stderr
    assert "Traceback" not in done.stderr


def test_auto_in_a_child_passes_over_its_parents_gpu_with_a_warning():
    open_backend("cuda")
    code = """if True:
        import os, sys
        import veles_lite
        from tests import cuda_glue
        cuda_glue.provide_a_driver()
        print(veles_lite.open_device().backend, flush=True)
        if not os.fork():
            print(veles_lite.open_device().backend)
        else:
            sys.exit(os.wait()[1])"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert (done.stdout.split(), done.returncode) == (["cuda", "cpu"], 0), done.stderr
    assert "spawn" in done.stderr
