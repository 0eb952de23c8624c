"""Everything that needs an NVIDIA GPU, in one command that needs no network and ends within 8 minutes.

It runs the selftest on CUDA and on an OpenCL GPU, a part of it under compute-sanitizer, and the benchmarks beside
PyTorch's best mode, and writes the results as JSON. The most telling steps come first, and `--resume` goes on with
those that there was no time for. The machine needs Python with a CUDA build of PyTorch; gather_wheels.py gathers
the rest. Nothing is installed.
"""

import argparse
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SANITIZERS = ("memcheck", "racecheck")
TELLING = ("large-conv", "cnn", "gpt", "lstm-512", "resnet")
STEP_SECONDS = 200


def unpack_missing(wheels: Path, folder: Path) -> None:
    """The machine's own packages stay in charge, since its PyTorch was built against them."""
    found = sorted(wheels.glob("*.whl"))
    if not found:
        sys.exit(f"{wheels} holds no wheels. Gather them with benchmarks/gather_wheels.py.")
    for wheel in found:
        try:
            importlib.metadata.distribution(wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)


class Runner:
    """Runs steps within a time limit, and rewrites the report after each, so that a hang loses only one."""

    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options, self.work, self.deadline = options, work, time.monotonic() + options.seconds
        paths = [ROOT, work / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        self.python = [sys.executable, *([ROOT / "tests" / "cuda_glue.py"] if options.rehearse else [])]
        earlier = json.loads(options.out.read_text())["steps"] if options.resume and options.out.exists() else {}
        self.steps = {title: step for title, step in earlier.items() if step["status"] != "out of time"}

    def benchmark_names(self) -> list[str]:
        code = "from veles_lite.benchmark import ALL_NETS; print(*ALL_NETS, 'large-conv')"
        return subprocess.check_output([sys.executable, "-c", code], env=self.environment, text=True).split()

    def run(self, title: str, *arguments: str, wrapper: tuple[str, ...] = ()) -> None:
        result, start = self.work / f"{len(self.steps)}.json", time.monotonic()
        if title in self.steps:
            return
        if start >= self.deadline:
            self.record(title, {"status": "out of time"})
            return
        command = [*wrapper, *self.python, ROOT / "benchmarks" / "gpu_steps.py", *arguments, result]
        with subprocess.Popen(
            command + ["--rehearsal"] * self.options.rehearse,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=min(STEP_SECONDS, self.deadline - start))
                report = json.loads(result.read_text()) if result.exists() else {}
                report |= {"status": "failed", "output": output[-4000:]} if process.returncode else {}
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                report = {"status": "out of time"}
        self.record(title, report | {"seconds": round(time.monotonic() - start, 1)})

    def record(self, title: str, report: dict[str, object]) -> None:
        self.steps[title] = report
        print(f"{title:28}{report['status']:12}{report.get('speed_ratio', '')}", flush=True)
        self.options.out.write_text(
            json.dumps({"emulated": self.options.rehearse, "steps": self.steps}, indent=2) + "\n"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="the folder that gather_wheels.py filled")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=470, help="the time limit")
    parser.add_argument("--resume", action="store_true", help="keep the steps that --out has, and run the others")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the benchmarks, only these")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the tests' stand-in driver; the times mean nothing"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        runner = Runner(options, Path(work))
        if options.wheels:
            unpack_missing(options.wheels, runner.work / "packages")
        names = options.only or runner.benchmark_names()
        first = [name for name in TELLING if name in names]
        runner.run("a case of each unit", "part")
        for name in first:
            runner.run(name, name)
        runner.run("selftest cuda", "cuda")
        for name in (name for name in first if name != "large-conv"):
            runner.run(f"{name}, compiled", name, "--compiled")
        runner.run("selftest opencl", "opencl")
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        for tool in SANITIZERS:
            if sanitizer:
                runner.run(tool, "part", wrapper=(sanitizer, "--tool", tool, "--error-exitcode", "1"))
            else:
                runner.record(tool, {"status": "absent", "reason": "compute-sanitizer is not on the PATH"})
        for flags in ((), ("--compiled",)):
            for name in (name for name in names if name not in first):
                runner.run(name + ", compiled" * bool(flags), name, *flags)
    print(f"Wrote {options.out}")
    sys.exit(any(step["status"] not in ("ok", "absent") for step in runner.steps.values()))


if __name__ == "__main__":
    main()
