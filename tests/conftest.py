import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests import ROOT, backends
from tests.backends import EVERY_SHAPE, open_backend
from veles_lite import selection
from veles_lite.automatic import table_ensemble
from veles_lite.compiler import fusion, memory
from veles_lite.devices.cpu import toolchain
from veles_lite.devices.cpu.pool import Pool
from veles_lite.devices.device import KernelDevice
from veles_lite.models.stored import entries
from veles_lite.report import page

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


def pytest_addoption(parser):
    parser.addoption("--no-compiler", action="store_true", help="skip whatever would compile a kernel")


@pytest.fixture(autouse=True, scope="session")
def without_a_compiler(request):
    def skip(*arguments):
        pytest.skip("it needs a compiler")

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--no-compiler"):
            patch.setattr(backends, "COMPILING", False)
            patch.setattr(KernelDevice, "_find", skip)
            patch.setattr(toolchain, "_zig", skip)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_stored_models():
    """Tests patch the compiler, which no key can know of. Those in tests/models/stored have a cache of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(entries, "find", lambda key: None)
        patch.setattr(entries, "store", lambda key, tree: False)
        yield


@pytest.fixture(autouse=True, scope="session")
def trusted_drivers():
    """Tests compare with numpy themselves, and plant faults. Those in tests/trust put this back."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "vet", lambda device, retry=False: None)
        yield


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Or each collection would search all that was imported so far, PyTorch included."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_idle_threads(request, monkeypatch):
    """Each core has a test of its own, so the cpu device's workers would only spin. The tests of kernels keep them."""
    if not {"compiler", "devices", "parity"} & {*request.path.relative_to(ROOT).parts}:
        monkeypatch.setattr(Pool, "submit", lambda pool, launches, _, real=Pool.submit: real(pool, launches, 1))
        repeat = Pool.submit_repeatedly
        monkeypatch.setattr(Pool, "submit_repeatedly", lambda pool, step, times, _: repeat(pool, step, times, 1))


@pytest.fixture(autouse=True)
def own_shared_devices():
    """Tests change what "auto" means, so none may find a device that another has opened by name."""
    selection._SHARED.clear()


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr(page, "render", lambda training: b"")


@pytest.fixture
def small_table_nets(monkeypatch):
    monkeypatch.setattr(table_ensemble, "HIDDEN", (32,))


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
def exact_sizes(monkeypatch):
    """A model has a program for each size on cpu too, as on other devices."""
    monkeypatch.setattr("veles_lite.transforms.free_function.FreeFunctions.get", lambda *arguments: None)


@pytest.fixture
def share_everything(monkeypatch):
    """Even the smallest arrays are fused away, or share their memory."""
    for module in (fusion, memory):
        monkeypatch.setattr(module, "SMALL_BYTES", 0)
