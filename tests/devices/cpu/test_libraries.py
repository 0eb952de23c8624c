"""Kernels that share a compiler run and a library, and libraries that are loaded from the cache."""

import ctypes
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from veles_lite import Array, DeviceError, Grid, Launch, open_device
from veles_lite.devices import cache, host
from veles_lite.devices.cpu import library, toolchain
from veles_lite.devices.device import CompileError, StaleBinaryError
from veles_lite.kernels.program import Program
from veles_lite.kernels.source import kernel_source

FILL = "KERNEL fill(OUT(int) out) { out[0] = NUMBER; }"
WITH_A_HELPER = "int helper(void) { return NUMBER; }\nKERNEL fill(OUT(int) out) { out[0] = helper(); }"


@pytest.fixture(autouse=True)
def root(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fills(cpu, tmp_path):
    """The source and the name of a kernel for each text. Each is to write its place among them."""

    def fill(number, text):
        (file := tmp_path / "fill.cl").write_text(text)
        launch = Launch(file, grid=Grid(1), writes=[Array.zeros([1], np.int32)], constants={"NUMBER": number})
        return kernel_source(launch, "cpu", cpu.target), "fill"

    return lambda *texts: [fill(number, text) for number, text in enumerate(texts)]


@pytest.fixture
def tools(monkeypatch):
    """The tools that were run, by name."""
    ran, real = [], toolchain._zig
    monkeypatch.setattr(toolchain, "_zig", lambda *words, **rest: ran.append(words[0]) or real(*words, **rest))
    return ran


def prepared(kernels):
    device = open_device("cpu", threads=1)
    device.precompile(kernels)
    return device


def written(device, kernel):
    buffer = device.allocate(4)
    with device.lock:
        device.submit((device.bind(kernel, [buffer], 1, 1),))
    device.synchronize()
    return int(buffer.view(np.int32)[0])


def results(device, kernels):
    return [written(device, device.kernel(*kernel)) for kernel in kernels]


def test_kernels_share_a_compiler_run_and_serve_in_any_company(fills, tools):
    kernels = fills(*[FILL] * 5)
    assert results(prepared(kernels[:4]), kernels[:4]) == [0, 1, 2, 3]
    assert results(prepared(kernels[3:1:-1]), kernels[3:1:-1]) == [3, 2]
    assert tools.count("clang") == 1
    assert results(prepared(kernels), kernels) == [0, 1, 2, 3, 4]
    assert tools.count("clang") == 2


def test_a_kernels_code_does_not_depend_on_those_before_it(fills, monkeypatch):
    text = "KERNEL fill(OUT(float) out) { for (int i = 0; i < 99; i++) out[i] = tanh(out[i]) * sin(out[NUMBER]) + 1; }"
    first, second, last = (source for source, _ in fills(text, FILL, text))
    monkeypatch.setattr(toolchain.Toolchain, "_link", lambda self, folder, objects: (folder / objects[-1]).read_bytes())
    build = toolchain.host_toolchain().build_kernels
    assert build([first, last]) == build([second, last]) != build([last, first])


def test_each_launch_of_a_kernel_has_its_own_sizes(cpu, tmp_path):
    (file := tmp_path / "sizes.cl").write_text("""
        __attribute__((noinline)) int second(void) { return SECOND; }
        KERNEL sizes(OUT(int) out) { out[GLOBAL_ID] = 10 * FIRST + second(); }""")
    arrays = [Array.zeros([4], np.int32) for _ in range(2)]
    launches = [
        Launch(file, grid=Grid(4), writes=[array], sizes={"FIRST": number, "SECOND": number + 1})
        for number, array in zip((1, 3), arrays, strict=True)
    ]
    Program(cpu, lambda _: launches).run()
    assert [array.read().tolist() for array in arrays] == [[12] * 4, [34] * 4]


def test_kernels_may_define_the_same_name(fills, tools):
    device = prepared(kernels := fills(WITH_A_HELPER, WITH_A_HELPER))
    tools.clear()
    assert (results(device, kernels), tools) == ([0, 1], [])


def test_an_interrupt_starts_no_more_compilers(fills, monkeypatch):
    """Ctrl-C reaches the compiler too, whose batch then fails."""
    batches = []

    def interrupted(self, sources):
        batches.append(sources)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        raise CompileError("exit status -2")

    monkeypatch.setattr(toolchain.Toolchain, "build_kernels", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepared(fills(FILL, FILL, FILL))
    assert len(batches) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("KERNEL fill(OUT(int) out) { out[0] = absent; }", r"fill.cl:1:\d+: error: .*'absent'"),
        ("int absent(void);\nKERNEL fill(OUT(int) out) { out[0] = absent(); }", "absent"),
    ],
)
def test_a_faulty_kernel_fails_alone(fills, text, message):
    before, faulty, after = kernels = fills(FILL, text, FILL)
    for _ in ("cold", "warm"):
        device = prepared(kernels)
        assert results(device, [before, after]) == [0, 2]
        with pytest.raises(DeviceError, match=message):
            device.kernel(*faulty)


@pytest.fixture
def in_place(monkeypatch):
    monkeypatch.setattr(library, "LOADS_IN_PLACE", True)


def test_a_library_that_is_loaded_where_it_lies_outlives_its_file(fills, root, in_place):
    kernels = fills(FILL, FILL)
    device = prepared(kernels)
    assert device.kernel(*kernels[0]).handle.library._loaded._name.startswith(str(root))
    shutil.rmtree(root)
    assert results(device, kernels) == [0, 1]


@pytest.mark.skipif(library.LOADS_IN_PLACE, reason="this system runs the file itself")
def test_a_loaded_library_may_be_written_over(fills, root):
    device = prepared(kernels := fills(FILL, FILL))
    device.kernel(*kernels[0])
    truncate(*root.glob("kernels/*.dll"))
    assert results(device, kernels) == [0, 1]


def delete(file):
    file.unlink()


def truncate(file):
    file.write_bytes(file.read_bytes()[:200])


def replace_with_other_code(file):
    file.write_bytes(toolchain.host_toolchain().build("void veles_entry_0(void) {} void veles_entry_1(void) {}"))


@pytest.mark.parametrize("damage", [delete, truncate, replace_with_other_code])
def test_a_damaged_library_is_built_again_and_never_run(fills, root, damage, in_place):
    kernels = fills(FILL, FILL)
    earlier = prepared(kernels)
    (file,) = root.glob("kernels/*.dll")
    intact = file.read_bytes()
    damage(file)
    assert results(earlier, kernels) == [0, 1]
    assert results(prepared(kernels), kernels) == [0, 1]
    assert file.read_bytes() == intact


def test_a_cache_that_can_run_no_code_still_spares_compiling(fills, root, tools, monkeypatch, in_place):
    def load(path, mode=0, real=ctypes.CDLL):
        if str(path).startswith(str(root)):
            raise OSError("failed to map segment from shared object")
        return real(path, mode)

    prepared(kernels := fills(FILL, FILL))
    monkeypatch.setattr(ctypes, "CDLL", load)
    assert results(prepared(kernels), kernels) == [0, 1]
    assert tools.count("clang") == 1


def test_a_bundle_loads_without_sources_until_its_library_is_gone(fills, tools, root):
    first, second = fills(FILL, FILL)
    bundle, device = open_device("cpu", threads=1).bundle([second, first, second]), open_device("cpu")
    assert [written(device, kernel) for kernel in device.load_bundle(bundle)] == [1, 0, 1]
    assert tools.count("clang") == 1
    shutil.rmtree(root)
    with pytest.raises(StaleBinaryError):
        open_device("cpu").load_bundle(bundle)


def test_a_warm_start_starts_no_process():
    code = """if True:
        import sys, numpy, veles_lite
        events = set()
        sys.addaudithook(lambda event, _: events.add(event))
        assert numpy.asarray(veles_lite.jit(lambda x: x + 1, device="cpu")(numpy.float32([1]))) == 2
        print("subprocess.Popen" in events, end="")"""
    assert [subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2)] == ["True", "False"]


def test_the_processor_is_asked_for_again_after_a_boot(tools, monkeypatch):
    asked = []
    for boot in ("first", "first", "second"):
        monkeypatch.setattr(host, "boot", boot.__str__)
        toolchain.host_toolchain.__wrapped__()
        asked.append(len(tools))
    assert asked == [1, 1, 2]


def test_asking_for_the_processor_says_nothing_of_an_unwritable_cache(root, caplog):
    root.touch()
    assert toolchain.host_toolchain.__wrapped__().features == toolchain.host_toolchain().features
    assert (caplog.text, root in cache._failures) == ("", False)
