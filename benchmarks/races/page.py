"""The conditions of a run, and its results as the manual shows them."""

import statistics
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.races.peers import CORES
from benchmarks.races.race import Options
from benchmarks.races.report import ratios_by_kind, report
from benchmarks.races.timing import Result

START, END = "<!-- The races write from here. -->", "<!-- The races write up to here. -->"
_PACKAGES = "torch", "jax", "onnxruntime", "openvino", "ctranslate2", "transformers", "numba", "numpy", "pandas"


def conditions(options: Options) -> str:
    from veles_lite import open_device

    installed = {package.name.lower(): package.version for package in distributions()}
    versions = [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    versions.insert(0, f"Python {sys.version_info.major}.{sys.version_info.minor}")
    device, compiled = f"{CORES} cores of {open_device('cpu')}", "with" if options.torch_compile else "without"
    return f"Seed {options.seed}, on {device}, {compiled} `torch.compile`. {', '.join(versions)}."


def write_page(page: Path, heading: str, results: Sequence[Result]) -> None:
    """Replaces what lies between the page's marks, and the chart speed.svg beside it."""
    before, rest = page.read_text(encoding="utf-8").split(START)
    _, after = rest.split(END)
    page.write_text("\n\n".join([before + START, heading, report(results), END + after]), encoding="utf-8")
    _draw(ratios_by_kind(results), page.with_name("speed.svg"))


def _draw(kinds: dict[str, list[float]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.3 * len(kinds)), layout="constrained")
    axes, means = figure.subplots(), {kind: statistics.geometric_mean(ratios) for kind, ratios in kinds.items()}
    order = sorted(kinds, key=means.get)
    for row, kind in enumerate(order):
        axes.plot(kinds[kind], [row] * len(kinds[kind]), "o", color="#2b6cb0", alpha=0.5, markeredgewidth=0)
        axes.plot(means[kind], row, "|", color="black", markersize=16)
    axes.axvline(1, color="#dd6b20")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(order)), order)
    axes.set_title("Our speed in each race, with the fastest peer's as 1. A bar is the geometric mean.", size="medium")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "veles-lite"}):
        figure.savefig(path, metadata={"Date": None})
