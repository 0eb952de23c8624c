"""Imports point one way, and need nothing that only some systems have."""

import ast
import configparser
import subprocess
import sys
from pathlib import Path

import networkx
import pytest

ROOT = Path(__file__).parent.parent
# Each may import itself, and what comes before it.
ENGINE = "lazy errors addresses notebooks trees settings limits files locks arithmetic dlpack array sequences bits"
ENGINE += " devices kernels sanitizer trust selection state_names migrations tensor_files snapshot"
ENGINE += " ops compiler transforms flow __init__ data"
UNITS = "parallel batches loading layers losses networks optimizers training pipelines unsupervised __init__"
APPLICATIONS = "testing onnx torch models report watch serving search automatic estimators"
APPLICATIONS += " parity benchmark checks pytest_plugin cli __main__"
ORDER = [*ENGINE.split(), *(f"units.{name}" for name in UNITS.split()), "workflows", *APPLICATIONS.split()]
# Training.predict and fit(out=) are public, so they reach up, inside the methods that need it.
EXCEPTIONS = {"units.training.training": ["report.page", "models.model.Model", "models.model.Model"]}
# These are what a child process starts with.
EXCEPTIONS |= {"sanitizer.worker": ["selection.list_candidates"], "trust.selftest": ["parity.cases.case_named"]}
EXCEPTIONS |= {"trust.amx": ["parity.words.compare_products"]}


def place(module):
    """Of a dotted name below veles_lite. One that is no module stands for its package."""
    parts = [*module.split("."), ""]
    prefix, name = ("units.", parts[1]) if parts[0] == "units" else ("", parts[0])
    return ORDER.index(prefix + name if prefix + name in ORDER else f"{prefix}__init__")


def imported(node):
    """Annotations may name what they can't import."""
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def against_the_order(module, code):
    # The package itself is imported only for its version and its path.
    ours = [name.removeprefix("veles_lite.") for name in imported(ast.parse(code)) if name.startswith("veles_lite.")]
    return [name for name in ours if place(name) > place(module)]


def test_every_package_is_installed():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg", "utf-8")
    files = [file for folder in ("veles_lite", "units", "workflows") for file in (ROOT / folder).rglob("*.py")]
    packages = {".".join(file.parent.relative_to(ROOT).parts).removeprefix("veles_lite.") for file in files}
    assert packages <= {name.removeprefix("veles_lite.") for name in settings["options"]["packages"].split()}


def test_imports_point_one_way():
    for folder in ("veles_lite", "units", "workflows"):
        for file in (ROOT / folder).rglob("*.py"):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removeprefix("veles_lite.")
            assert f"{module}.".startswith(f"{ORDER[place(module)]}."), f"{file} has no place in ORDER"
            assert against_the_order(module, file.read_text(encoding="utf-8")) == EXCEPTIONS.get(module, []), file


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("flow.unit", "def run():\n  from veles_lite.units import Conv"),
        ("units.layers.conv", "import veles_lite.units.training.training"),
        ("units.loading.loader", "from veles_lite import units"),
    ],
)
def test_an_import_against_the_order_would_be_found(module, code):
    assert len(against_the_order(module, code)) == 1


def test_training_needs_nothing_that_only_posix_has(tmp_path):
    """The libraries are imported first, since they make their own choices by the platform."""
    code = """if True:
        import filelock, jinja2, networkx, numpy, PIL.Image, pyopencl, rich.progress, safetensors.numpy, typer
        import os, signal, sys
        for name in "fork getuid sched_getaffinity killpg getloadavg sysconf nice uname O_DIRECTORY".split():
            vars(os).pop(name, None)
        for name in "SIGKILL SIGHUP SIGPIPE SIGALRM SIGUSR1 alarm pthread_sigmask".split():
            vars(signal).pop(name, None)
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios"]))
        from veles_lite.cli.app import main
        main()"""
    arguments = ["run", "digits", "epochs=1", "--device", "numpy", "--out", tmp_path]
    flags = ["-X", "warn_default_encoding", "-W", "error::EncodingWarning"]
    result = subprocess.run([sys.executable, *flags, "-c", code, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("package", ["flow", "compiler", "ops"])
def test_no_modules_import_each_other_in_a_circle(package):
    files = (ROOT / "veles_lite" / package).rglob("[!_]*.py")
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts): file for file in files}
    graph = networkx.DiGraph()
    for module, file in modules.items():
        for name in imported(ast.parse(file.read_text(encoding="utf-8"))):
            graph.add_edges_from((module, other) for other in modules.keys() & {name, name.rpartition(".")[0]})
    assert graph.number_of_edges() > 20
    assert list(networkx.simple_cycles(graph)) == []
