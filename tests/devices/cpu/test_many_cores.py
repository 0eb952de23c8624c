"""How many threads the cpu device takes, how finely it cuts their work, and that none of it changes a result."""

import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from veles_lite import open_device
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
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(range(64)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(root=tmp_path) == expected
    # Of two ranks that are bound to the same cores, each takes half.
    assert cores.usable_cores(2, 2, tmp_path) == max(1, math.floor(expected / 2))
