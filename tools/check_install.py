"""Installs the last commit as a stranger would, into empty environments, and trains there.

check_install.py [PYTHON...] tries a wheel, the sdist and a git URL with each interpreter, and then each extra alone.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_PRELUDE = """
import subprocess, sys, urllib.request
from veles_lite.units import *
rows = [{"a": n % 5, "y": n % 2} for n in range(40)]
def workflow(rate=0.1):
    return Training(load_dataset(rows, label="y"), [FullyConnected(2)], SoftmaxCrossEntropy(), SGD(rate), epochs=1)
(training := workflow()).fit(out="run")
open("rows.csv", "w").write("a\\n1\\n"); training.predict("rows.csv")
"""
# Something that needs it, for each.
EXTRAS = {
    "cuda12": "import veles_lite.devices.cuda.nvrtc",
    "cuda13": "import veles_lite.devices.cuda.nvrtc",
    "mpi": "import veles_lite.units.parallel.mpi",
    "onnx": "training.as_model().export('a.onnx'); load_model('a.onnx').predict(rows)",
    "plot": "training.decision.history.plot().savefig('a.png')",
    "pretrained": "load_model('timm/resnet18.a1_in1k')",
    "search": "search(workflow, {'rate': [0.1, 0.2]}, 'study')",
    "serve": """
command = [sys.executable, "-m", "veles_lite", "serve", "run/best.safetensors", "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    url = next(line for line in server.stdout if line.startswith("Ready")).split()[-1] + "/predict"
    try:
        request = urllib.request.Request(url, b'{"rows": [{"a": 1}]}', {"Content-Type": "application/json"})
        urllib.request.urlopen(request)
    finally:
        server.terminate()""",
    "sklearn": "from veles_lite.estimators import *; TableRegressor(folds=1).fit([[1], [2], [3]] * 9, [1, 2, 3] * 9)",
    "tables": "import python_calamine",
    "tensorboard": "workflow().fit(out='logged', tensorboard=True)",
    "text": "list(load_model('distilbert/distilgpt2').generate('It works', tokens=5))",
}


def run(*command: object, **environment: str) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def new_environment(python: str, folder: Path, *requirements: object) -> Path:
    run(python, "-m", "venv", "--clear", folder)
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    run(programs / "pip", "install", *requirements)
    return programs


def check(programs: Path, out: Path) -> None:
    program = programs / "veles-lite"
    # With nothing on the PATH, no compiler, linker or driver of the system's can help.
    bare = {"PATH": "", "OCL_ICD_VENDORS": str(out.with_suffix(".none")), "VELES_LITE_CACHE": f"{out}-cache"}
    lines = run(program, "run", "digits", "--out", out, **bare).splitlines()
    print(" ", lines[0], "\n ", next(line for line in lines if line.startswith("best epoch")))
    print(" ", run(program, "selftest", **bare).splitlines()[-1])
    run(programs / "pip", "uninstall", "--yes", "ziglang")
    print(" ", run(program, "run", "digits", "epochs=1", **bare).splitlines()[0], flush=True)


def check_extra(name: str, programs: Path, work: Path) -> None:
    """The tests can't: among all their packages, one that an extra forgets goes unnoticed."""
    with tempfile.TemporaryDirectory(dir=work) as scratch, contextlib.chdir(scratch):
        run(programs / "python", "-c", _PRELUDE + EXTRAS[name])
    print(f"  the extra {name} works alone", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.chdir(work := Path(name))
        run("git", "clone", ROOT, "clone")
        run(new_environment(sys.executable, work / "builder", "build") / "python", "-m", "build", "clone", "-o", "dist")
        for number, python in enumerate(sys.argv[1:] or [sys.executable]):
            for way, source in enumerate([*sorted((work / "dist").iterdir()), f"git+{ROOT.as_uri()}"]):
                print(run(python, "--version").strip(), "from", source, flush=True)
                check(new_environment(python, work / "environment", source), work / f"run-{number}-{way}")
            for name in EXTRAS:
                wanted = f"./clone[{name}]", *["mpich"] * (name == "mpi")  # the extra leaves the choice of an MPI open
                check_extra(name, new_environment(python, work / "environment", *wanted), work)
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
