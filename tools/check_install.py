"""Installs the last commit as a stranger would, into empty environments, and trains there.

check_install.py [PYTHON...] tries a wheel, the sdist and a git URL with each interpreter, and then the `text` extra.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: object, **environment: str) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def new_environment(python: str, folder: Path, requirement: object) -> Path:
    run(python, "-m", "venv", "--clear", folder)
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    run(programs / "pip", "install", requirement)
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


def check_texts(programs: Path) -> None:
    """The tests can't: beside transformers they get other versions of the extra's packages."""
    print(" ", run(programs / "veles-lite", "generate", "distilbert/distilgpt2", "It works", "--tokens", 5).strip())


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.chdir(work := Path(name))
        run("git", "clone", ROOT, "clone")
        run(new_environment(sys.executable, work / "builder", "build") / "python", "-m", "build", "clone", "-o", "dist")
        for number, python in enumerate(sys.argv[1:] or [sys.executable]):
            for way, source in enumerate([*sorted((work / "dist").iterdir()), f"git+{ROOT.as_uri()}"]):
                print(run(python, "--version").strip(), "from", source, flush=True)
                check(new_environment(python, work / "environment", source), work / f"run-{number}-{way}")
            check_texts(new_environment(python, work / "environment", "./clone[text]"))
        os.chdir(ROOT)


if __name__ == "__main__":
    main()
