"""Judges the GPU kernels where they can't be timed: work-groups, registers and loads for each benchmark layer.

It compiles with NVRTC and runs nothing, so it needs no GPU and no driver.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from unittest import mock

from benchmarks.large_conv import large_conv
from benchmarks.paper_device import H100, PaperDevice
from veles_lite import Launch, Workflow
from veles_lite.benchmark import ALL_NETS
from veles_lite.devices import cache
from veles_lite.devices.cuda import nvrtc
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.kernels import tuning
from veles_lite.kernels.source import kernel_source
from veles_lite.units import load_dataset

WORKLOADS = [*ALL_NETS, "large-conv"]


@dataclass(frozen=True)
class Resources:
    registers: int
    shared_bytes: int
    spilled_bytes: int
    """Spills, and arrays that didn't make it into registers."""


def workflow_of(workload: str | Workflow, precision: str) -> Workflow:
    flow = large_conv() if workload == "large-conv" else workload
    if isinstance(flow, str):
        flow = ALL_NETS[flow].training(load_dataset("digits").train, 2)
    flow.precision = precision
    return flow


def planned_launches(workload: str | Workflow, precision: str = "float32") -> Iterator[tuple[str, Launch]]:
    """Those of one step, without the repeats of a recurrent layer. Tensor cores are taken to work."""
    flow = workflow_of(workload, precision)
    with mock.patch.object(tuning, "_is_verified", return_value=True):
        flow.initialize(PaperDevice(H100))
    for unit in flow.walk():
        distinct = {(launch.name, str(launch.constants)): launch for launch in launches_of([unit])}
        yield from ((unit.path, launch) for launch in distinct.values())


def resources(launch: Launch, architecture: int) -> Resources:
    source = kernel_source(launch, "cuda", H100)
    log = cache.fetch(
        f"ptxas report {nvrtc.version()} {architecture} {source}",
        lambda: nvrtc.compile_cubin(source, architecture, "--ptxas-options=-v")[1].encode(),
    ).decode()
    shared = re.search(r"(\d+) bytes smem", log)
    return Resources(
        int(re.search(r"Used (\d+) registers", log)[1]),
        (int(shared[1]) if shared else 0) + launch.dynamic_local_bytes,
        max(map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log).groups())),
    )


def global_moves(launch: Launch) -> Counter[tuple[str, int]]:
    """Its loads and stores in the PTX, by "ld" or "st" and the numbers that each moves."""
    ptx = nvrtc.compile_ptx(kernel_source(launch, "cuda", H100), 90)
    return Counter((kind, int(count or 1)) for kind, count in re.findall(r"(ld|st)\.global(?:\.nc)?(?:\.v(\d))?", ptx))


def main_loop(launch: Launch, architecture: int) -> Counter[str]:
    """The machine instructions, by name, of its loop over the tensor cores' multiplies."""
    disassembler = next(file for file in metadata.files("nvidia-cuda-nvdisasm") if file.stem == "nvdisasm").locate()
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(nvrtc.compile_cubin(kernel_source(launch, "cuda", H100), architecture)[0])
        code = subprocess.run([disassembler, "--print-code", cubin], capture_output=True, text=True, check=True).stdout
    loops = (code[code.index(f"{jump[1]}:") : jump.end()] for jump in re.finditer(r"BRA[^`;]*`\((\S+)\)", code))
    loop = max((loop for loop in loops if "HMMA" in loop), key=len)
    return Counter(re.findall(r"\*/\s+(?:@\S+ )?(\w+)", loop))


def tile_figures(launch: Launch) -> list[str]:
    """A product's block, its splits of K, and the floats it loads from global memory per useful multiply."""
    c = launch.constants
    if c.get("FINISHING", True):
        return ["", "", ""]
    owners = "WARPS" if c["ON_TENSOR_CORES"] else "ITEMS"
    rows, columns = c[f"{owners}_DOWN"] * c["TILE_ROWS"], c[f"{owners}_ACROSS"] * c["TILE_COLUMNS"]
    loads = c["ROWS"] * -(-c["FILTERS"] // columns) + c["FILTERS"] * -(-c["ROWS"] // rows)
    return [f"{rows}×{columns}×{c['SLICE']}", str(c["SPLITS"]), f"{loads / (c['ROWS'] * c['FILTERS']):.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--architecture", type=int, default=90)
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    line = "{:18}{:24}{:>8}{:>6}{:>11}{:>8}{:>9}{:>13}{:>8}{:>16}".format
    for workload in options.workloads:
        print(f"\n{workload}, sm_{options.architecture}")
        print(
            line(
                "unit",
                "kernel",
                "groups",
                "size",
                "registers",
                "shared",
                "spilled",
                "block",
                "splits",
                "loads/multiply",
            )
        )
        for unit, launch in planned_launches(workload, options.precision):
            grid, used = launch.grid_on(H100), resources(launch, options.architecture)
            kernel = Path(launch.file).stem + (", finish" if launch.constants.get("FINISHING") else "")
            figures = used.registers, used.shared_bytes, used.spilled_bytes, *tile_figures(launch)
            print(line(unit, kernel, grid.groups, grid.group_size, *figures))


if __name__ == "__main__":
    main()
