import os
import signal

# Each core has a test of its own, and libraries' idle threads would spin on the others. Workers inherit this.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import pytest
from backends import EVERY_BACKEND, KERNEL_BACKENDS, open_backend
from hypothesis import HealthCheck, settings

from veles_lite.compiler import fusion, memory

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and passes that on
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Compiling for OpenCL and CUDA takes half of all the time, so only the tests about them do it in `make test`."""
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        compiles = any(isinstance(value, str) and value.startswith(("opencl", "cuda")) for value in given)
        if compiles and item.path.parent.name not in ("engine", "gpu") and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=EVERY_BACKEND)
def device(request):
    return open_backend(request.param)


@pytest.fixture(params=KERNEL_BACKENDS)
def kernel_device(request):
    return open_backend(request.param)


@pytest.fixture
def cpu():
    return open_backend("cpu")


@pytest.fixture
def opencl():
    return open_backend("opencl")


@pytest.fixture
def share_everything(monkeypatch):
    """Even the smallest arrays are fused away, or share their memory."""
    for module in (fusion, memory):
        monkeypatch.setattr(module, "SMALL_BYTES", 0)
