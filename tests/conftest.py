import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import ROOT
from tests.backends import EVERY_SHAPE, open_backend
from veles_lite.compiler import fusion, memory

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and passes that on
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """In `make test`, only the tests about OpenCL and CUDA compile for them."""
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        compiles = any(isinstance(value, str) and value.startswith(("opencl", "cuda")) for value in given)
        about_them = {"flow", "devices", "kernels"} & {*item.path.relative_to(ROOT).parts}
        if compiles and not about_them and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each collection would search all of PyTorch


@pytest.fixture(params=["numpy", *EVERY_SHAPE])
def device(request):
    """For what a unit computes. The drivers add nothing to that, and the parity tests cover them."""
    return open_backend(request.param)


@pytest.fixture(params=EVERY_SHAPE)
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
