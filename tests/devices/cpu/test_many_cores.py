"""How many threads the cpu device takes, how finely it cuts their work, and that none of it changes a result."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from veles_lite import grad, jit, open_device, ops
from veles_lite.benchmark import NETS, ODD_NETS
from veles_lite.compiler.products.cpu.tasks import TaskLaunch
from veles_lite.devices import cores
from veles_lite.devices.device import Kernel
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.kernels.program import Program
from veles_lite.units import load_dataset

QUICK = ("odd-cnn", "odd-resnet", "odd-lstm")


def device_with(threads, width):
    device = open_device("cpu", threads=threads)
    device.target = replace(device.target, width=width)
    return device


def nets_and_widths():
    for name in NETS | ODD_NETS:
        for width in (4, 8, 16):
            yield pytest.param(name, width, marks=[] if name in QUICK and width == 8 else [pytest.mark.sweep])


@pytest.mark.parametrize(("name", "width"), list(nets_and_widths()))
@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit(name, width):
    def weights(threads):
        flow = (NETS | ODD_NETS)[name].training(load_dataset("digits").train, steps=2)
        flow.fit(device_with(threads, width))
        return [tensor.read().tobytes() for tensor in flow.optimizer.parameters]

    assert weights(1) == weights(7) == weights(64)


@pytest.mark.slow
def test_nor_does_it_where_winograd_transforms_large_weights_itself():
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in ((5, 12, 12, 100), (3, 3, 100, 130)))

    def loss(x, weights):
        y = ops.conv(x, weights, padding=1)
        return ops.sum(ops.sum(y * y, (0, 1, 2)) ** 2)

    def gradients(threads):
        compiled = jit(grad(loss, (0, 1)), device=device_with(threads, 8))
        results = [np.asarray(gradient).tobytes() for gradient in compiled(x, weights)]
        (program,) = compiled.programs
        launches = (launch for own in program.executable.programs([0]) for launch in own.launches)
        assert [launch.constants["PACKED"] for launch in launches if launch.name == "winograd"] == [False, False]
        return results

    assert gradients(1) == gradients(7) == gradients(64)


@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize(
    ("name", "least"), [("cnn", 32), ("autoencoder", 32), ("resnet", 32), ("separable", 32), ("odd-resnet", 16)]
)
def test_each_large_product_is_cut_for_many_cores(name, least, width, monkeypatch):
    device = device_with(64, width)
    monkeypatch.setattr(device, "precompile", lambda kernels: None)
    monkeypatch.setattr(device, "kernel", lambda source, name: Kernel(None, 1024, None))
    monkeypatch.setattr(device, "bind", lambda *arguments: None)
    monkeypatch.setattr(Program, "redirect", lambda self, slots: None)  # so that each array has its own size
    flow = (NETS | ODD_NETS)[name].training(load_dataset("digits").train, steps=1)
    flow.initialize(device)
    launches = launches_of(flow.walk())
    products = [launch for launch in launches if isinstance(launch, TaskLaunch)]
    large = [launch for launch in products if max(array.size for array in launch.reads if array) > 2**17]
    assert len(large) >= 5
    assert [(launch.name, launch.grid.groups) for launch in large if launch.grid.groups < least] == []


def test_the_affinity_mask_is_honoured():
    code = "import os, veles_lite; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    code += "print(veles_lite.open_device('cpu').target.cores)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1\n"
    assert open_device("cpu").target.cores == cores.usable_cores() <= len(os.sched_getaffinity(0))


def threads_of(cores, *, capacity=None, threads=1):
    """For each hardware thread of so many cores: how many threads its core has, and the core's capacity."""
    return [(threads, capacity)] * cores * threads


@pytest.mark.parametrize(
    ("threads", "allowed", "expected"),
    [
        pytest.param(threads_of(8, threads=2), range(16), 8, id="hyperthreads"),
        pytest.param(threads_of(8, threads=2), range(1, 16, 2), 8, id="one thread of each core"),
        pytest.param(threads_of(8, threads=2), range(6), 3, id="both threads of some cores"),
        pytest.param(threads_of(1, threads=2), range(2), 2, id="a small virtual machine"),
        pytest.param(threads_of(1, threads=2), [1], 1, id="one thread"),
        pytest.param(threads_of(6, threads=2) + threads_of(8), range(20), 14, id="Alder Lake"),
        pytest.param(threads_of(4, capacity=414) + threads_of(4, capacity=1024), range(8), 4, id="little cores"),
        pytest.param(threads_of(4, capacity=414) + threads_of(4, capacity=1024), range(4), 4, id="little ones alone"),
        pytest.param(threads_of(4, capacity=1024) + threads_of(4, capacity=680), range(8), 8, id="middling cores"),
    ],
)
def test_only_fast_physical_cores_get_a_thread(threads, allowed, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "allowed_cores", lambda: frozenset(allowed))
    for number, (siblings, capacity) in enumerate(threads):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{number}/topology").mkdir(parents=True)
        first = number - number % siblings
        (folder / "thread_siblings_list").write_text(f"{first}-{first + 1}\n" if siblings == 2 else f"{first}\n")
        if capacity:
            (folder.parent / "cpu_capacity").write_text(f"{capacity}\n")
    assert cores.usable_cores(root=tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "total", "expected"),
    [({}, 6, 6), ({b"Performance": 8, b"Efficiency": 4}, 12, 8), ({b"Super": 6, b"Performance": 12}, 18, 18)],
)
def test_a_macs_efficiency_cores_get_no_thread(levels, total, expected, monkeypatch):
    answers = {"hw.physicalcpu": total.to_bytes(4, "little")}
    for level, (name, count) in enumerate(levels.items()):
        answers["hw.nperflevels"] = len(levels).to_bytes(4, "little")
        answers[f"hw.perflevel{level}.name"] = name + b"\0"
        answers[f"hw.perflevel{level}.physicalcpu"] = count.to_bytes(4, "little")
    monkeypatch.setattr(cores, "_sysctl", lambda name: answers.get(name, b""))
    assert cores._fast_cores_of_a_mac() == expected


V1 = "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/x"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "99900000 100000"}, 64),
        ("0::/pods/a:b", {"pods/a:b/cpu.max": "max 100000", "pods/cpu.max": "300000 100000"}, 3),
        ("0::/hidden/from/the/container", {"cpu.max": "600000 100000"}, 6),
        (V1, {"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 5),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": "-1", "cpu/docker/abc/cpu.cfs_period_us": "100000"}, 64),
        (None, {}, 64),
    ],
)
def test_a_containers_quota_is_honoured(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "allowed_cores", lambda: frozenset(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(root=tmp_path) == expected
    # Of two ranks that are bound to the same cores, each takes half.
    assert cores.usable_cores(2, 2, tmp_path) == max(1, math.floor(expected / 2))
