"""A Windows PC under Wine, with conda-forge's Python, on which pip has installed a wheel of this checkout."""

import os
import shutil
import subprocess
import sys

from tests import ROOT
from veles_lite.devices.cpu.toolchain import _zig

PYTHON = "3.14"
HOME = "Zoë's work"
# Wine 8 aborts in two calls that Python makes only if it has them.
_SITE = "import sys, _winapi; sys.modules['_wmi'] = None; del _winapi.CopyFile2"
# It also lacks the DLL from which Rust's extensions, such as safetensors, take random bits.
_RANDOM_BITS = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng=advapi32.SystemFunction036"
# Microsoft's C library comes with Python. Nothing may open a window, or offer to install Mono.
_OVERRIDES = "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d"


class Windows:
    def __init__(self, folder):
        self._folder, self._drive = folder, folder / "prefix" / "drive_c"
        self.home = self._drive / HOME

    def install(self):
        self._wine("wineboot", "--init", folder=self._folder)
        self.home.mkdir()
        self._install_python()
        self._wine(self._drive / "python" / "python.exe", "-m", "venv", ".venv", folder=self.home)
        self.run("python", "-m", "pip", "install", "--no-compile", f"{self._wheel()}[serve]", "pytest", "hypothesis")
        shutil.copytree(ROOT / "tests", self.home / "tests", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", self.home)

    def run(self, program, *arguments, status=0, **environment):
        """What a program of the virtual environment prints."""
        program = self.home / ".venv" / "Scripts" / f"{program}.exe"
        return self._wine(program, *arguments, folder=self.home, status=status, **environment)

    def _install_python(self):
        python = self._drive / "python"
        options = "--yes", "--platform", "win-64", "--override-channels", "--channel", "conda-forge"
        command = ["micromamba", "create", "--prefix", python, *options, f"python={PYTHON}"]
        subprocess.run(command, check=True, env=os.environ | {"CONDA_OVERRIDE_WIN": "10"})
        (python / "Lib" / "sitecustomize.py").write_text(_SITE)
        system = self._drive / "windows" / "system32"
        (system / "bits.def").write_text(_RANDOM_BITS)
        _zig("clang", "--target=x86_64-pc-windows-msvc", "-x", "c", "-c", "-", "-o", "empty.o", folder=system)
        _zig("lld-link", "-dll", "-noentry", "-def:bits.def", "-out:bcryptprimitives.dll", "empty.o", folder=system)

    def _wheel(self):
        """From a copy, since a build leaves its files behind, and the next one packs them again."""
        source = shutil.copytree(ROOT, self._folder / "source", ignore=shutil.ignore_patterns(".*", "build", "runs"))
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", self.home, source], check=True)
        return next(self.home.glob("*.whl")).name

    def _wine(self, *command, folder, status=0, **environment):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST", "VELES"))
        }
        environment |= {"WINEPREFIX": str(self._drive.parent), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": _OVERRIDES}
        done = subprocess.run(
            ["wine", *command],
            cwd=folder,
            env=inherited | {"LC_ALL": "C.UTF-8"} | environment,
            input=b"",
            stdout=subprocess.PIPE,  # with a file, Python finds no valid handle
            stderr=subprocess.STDOUT,
            timeout=3600,
        )
        output = done.stdout.decode(errors="replace").replace("\r\n", "\n")
        assert done.returncode == status, output
        return output
