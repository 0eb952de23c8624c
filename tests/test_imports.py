"""A job imports only what it uses, and every public name is still there."""

import subprocess
import sys

import pytest

import veles_lite
from veles_lite import units

NEVER_AT_A_START = "PIL dateutil imagecodecs jinja2 ml_dtypes networkx pooch pyopencl simplejpeg tifffile"
COMMAND = "from veles_lite.cli.app import main; sys.argv[1:] = {!r}.split(); main()"
CPU = "import veles_lite; veles_lite.open_device('cpu')"


def last_line(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        ("import veles_lite.units", "numpy zope.interface"),
        (COMMAND.format("--help"), "numpy rich veles_lite.units"),
        (COMMAND.format("run digits epochs=1 --device numpy"), "veles_lite.onnx veles_lite.search"),
        (
            "from veles_lite.units import load_model",
            "rich veles_lite.compiler.executable veles_lite.units.training.training",
        ),
        (CPU, "veles_lite.ops veles_lite.kernels veles_lite.flow"),
    ],
    ids=["import", "help", "run", "load_model", "cpu"],
)
def test_a_job_leaves_out_what_it_does_not_use(code, unused, request):
    if code == CPU and request.config.getoption("--no-compiler"):
        pytest.skip("it needs a compiler")
    names = {*unused.split(), *NEVER_AT_A_START.split()}
    report = f"import atexit, sys; atexit.register(lambda: print(sorted({names} & sys.modules.keys())))"
    assert last_line(f"{report}\n{code}") == "[]"


@pytest.mark.parametrize("package", [veles_lite, units])
def test_every_public_name_is_listed_and_found(package):
    assert {*package.__all__} <= {*dir(package)}
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
    with pytest.raises(AttributeError, match="has no attribute 'absent'"):
        _ = package.absent


def test_a_module_is_an_attribute_of_the_package():
    assert (
        last_line("import veles_lite; print(veles_lite.ops.exp.__name__, veles_lite.units.Conv.__name__)") == "exp Conv"
    )


def test_the_registry_finds_every_built_in_type_by_itself():
    code = """if True:
        import importlib, pkgutil, veles_lite.units
        from veles_lite.flow.registry import find_type, unit_types
        assert find_type("conv", built_in=True).__name__ == "Conv"
        known = unit_types()
        for package in (veles_lite.units, veles_lite.flow, veles_lite.onnx, veles_lite.models):
            for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)
        print(unit_types().keys() - known.keys())"""
    assert last_line(code) == "set()"


def test_weights_in_bfloat16_import_their_type(tmp_path):
    header = b'{"w": {"dtype": "BF16", "shape": [1], "data_offsets": [0, 2]}}'
    (path := tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f")
    code = f"""if True:
        import numpy
        from veles_lite.tensor_files import parse_tensors
        print(parse_tensors(numpy.fromfile({str(path)!r}, "uint8")).tensors["w"].astype(float))"""
    assert last_line(code) == "[1.5]"
