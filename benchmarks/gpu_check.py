"""Everything that needs an NVIDIA GPU, in one command that needs no network and ends within 10 minutes.

Parity on CUDA and on an OpenCL GPU runs first, side by side with a part of it under compute-sanitizer. Then come our
own timings, and only then the races against PyTorch. Each failure is printed with its reason, and the results are
written as JSON. `--resume` runs every step again that hasn't passed. The machine needs Python with a CUDA build of
PyTorch; gather_wheels.py gathers the rest. Nothing is installed.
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
import textwrap
import threading
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SANITIZERS = ("memcheck", "racecheck")
TELLING = ("large-conv", "cnn", "gpt", "lstm-512", "resnet")
# The shares of the time limit that one step may take, so that a hang leaves time for the others.
PARITY_SHARE, TIMING_SHARE, RACE_SHARE = 0.4, 0.3, 0.7
MOST_RESTARTS, MOST_PRINTED = 20, 10
Report = dict[str, Any]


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
    """Runs steps within a time limit, and rewrites the results after each."""

    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options, self.work, self.deadline = options, work, time.monotonic() + options.seconds
        paths = [ROOT, work / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        # The processes have a core each.
        self.environment |= dict.fromkeys(["OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"], "1")
        self.python = [sys.executable, *(["-m", "tests.cuda_glue"] if options.rehearse else [])]
        earlier = json.loads(options.out.read_text())["steps"] if options.resume and options.out.exists() else {}
        self.steps = {title: step for title, step in earlier.items() if step["status"] == "ok"}
        self._printing = threading.Lock()

    def benchmark_names(self) -> list[str]:
        code = "from benchmarks.gpu_steps import STEPS; print(*STEPS)"
        return subprocess.check_output([sys.executable, "-c", code], env=self.environment, text=True).split()

    def check_parity(self, title: str, *arguments: str, wrapper: Sequence[str] = ()) -> None:
        if title in self.steps:
            return
        start, count = time.monotonic(), max(1, self.options.jobs // 4)  # four such steps run side by side
        with ThreadPoolExecutor(count) as threads:
            shares = [[*arguments, "--share", str(first), str(count)] for first in range(count)]
            results = [self.work / f"{title} {first}.json" for first in range(count)]
            reports = [*threads.map(partial(self._check_share, wrapper), results, shares)]
        errors = {case: error for report in reports for case, error in report.get("errors", {}).items()}
        failures = [*dict.fromkeys(failure for report in reports for failure in report["failures"])]
        report = {"device": reports[0].get("device"), "errors": errors, "failures": failures}
        self.record(title, report | {"summary": f"{len(errors)} cases agree with numpy"}, start)

    def _check_share(self, wrapper: Sequence[str], result: Path, arguments: Sequence[str]) -> Report:
        """A process that crashes or loses its device fails one case, and a new one goes on with the next."""
        report: Report = {"begun": 0}
        failures, deadline = [], self._deadline_for(PARITY_SHARE)
        for _ in range(MOST_RESTARTS):
            begun = report["begun"]
            failure = self._run([*wrapper, *self.python, self._script("gpu_parity"), result, *arguments], deadline)
            report = json.loads(result.read_text()) if result.exists() else report
            if failure:
                failures.append(f"{report['running']}: {failure}" if report.get("running") else failure)
            if report["begun"] in (begun, report.get("cases")) or time.monotonic() >= deadline:
                break
        if left := report.get("cases", 0) - report["begun"]:
            failures.append(f"{left} of the {report['cases']} cases in {result.stem} didn't run.")
        return report | {"failures": report.get("failures", []) + failures}

    def sanitize(self, tool: str) -> None:
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        if sanitizer is None:
            self.record(tool, {"failures": [f"compute-sanitizer isn't on the PATH. Add it, or --skip {tool}."]})
            return
        # cuda-bindings probes the driver with calls that are meant to fail.
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        self.check_parity(tool, "cuda", "--part", wrapper=[sanitizer, *flags])

    def benchmark(self, title: str, share: float, *arguments: str) -> None:
        if title in self.steps:
            return
        result, start = self.work / f"{title}.json", time.monotonic()
        command = [*self.python, self._script("gpu_steps"), result, *arguments]
        failure = self._run([*command, "--rehearsal"] if self.options.rehearse else command, self._deadline_for(share))
        report = json.loads(result.read_text()) if result.exists() else {}
        self.record(title, report | {"failures": [*report.get("failures", ()), *filter(None, [failure])]}, start)

    def record(self, title: str, report: Report, start: float | None = None) -> None:
        failures, seconds = report["failures"], 0 if start is None else time.monotonic() - start
        with self._printing:
            self.steps[title] = report | {"status": "failed" if failures else "ok", "seconds": round(seconds, 1)}
            print(f"{title:56}{self.steps[title]['status']:8}{seconds:4.0f} s  {report.get('summary', '')}")
            for failure in failures[:MOST_PRINTED]:
                print(textwrap.indent(failure, "    "))
            if failures[MOST_PRINTED:]:
                print(f"    {self.options.out} has {len(failures) - MOST_PRINTED} more.")
            sys.stdout.flush()
            results = {"emulated": self.options.rehearse, "steps": self.steps}
            self.options.out.write_text(json.dumps(results, indent=2) + "\n")

    def _script(self, name: str) -> Path:
        return ROOT / "benchmarks" / f"{name}.py"

    def _deadline_for(self, share: float) -> float:
        return min(self.deadline, time.monotonic() + share * self.options.seconds)

    def _run(self, command: Sequence[object], deadline: float) -> str | None:
        """Gives the reason, if the command fails."""
        if (seconds := deadline - time.monotonic()) <= 0:
            return "There was no time left. Go on with --resume."
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log, start_new_session=True)
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                return f"It was stopped after {seconds:.0f} s."
            log.seek(0)
            lines = log.read().splitlines()
        # A sanitizer's first finding says the most, and a traceback's end.
        shown = lines if len(lines) <= 24 else [*lines[:12], "...", *lines[-12:]]
        ending = f"It died of {signal.Signals(-code).name}." if code < 0 else f"It ended with status {code}."
        return "\n".join([ending, *shown]) if code else None


def run_steps(runner: Runner, names: Sequence[str], skipped: Sequence[str]) -> None:
    part = ["--part"] if runner.options.rehearse else []
    with ThreadPoolExecutor() as threads:
        jobs = [] if "cuda" in skipped else [threads.submit(runner.check_parity, "parity on CUDA", "cuda", *part)]
        if "opencl" not in skipped:
            jobs.append(threads.submit(runner.check_parity, "parity on an OpenCL GPU", "opencl:gpu", *part))
        jobs += [threads.submit(runner.sanitize, tool) for tool in SANITIZERS if tool not in skipped]
    for job in jobs:
        job.result()
    names = [*(name for name in TELLING if name in names), *(name for name in names if name not in TELLING)]
    rounds = [] if "alone" in skipped else [[(name, TIMING_SHARE, name) for name in names]]
    for peers in (peers for peers in ("eager", "compiled") if peers not in skipped):
        rounds.append([(f"{name}, beside {peers} PyTorch", RACE_SHARE, name, "--peers", peers) for name in names])
    # In waves, since a step that starts to compile would hold up all that wait for quiet.
    size = runner.options.jobs
    for wave in (steps[first : first + size] for steps in rounds for first in range(0, len(steps), size)):
        with ThreadPoolExecutor(size) as threads:
            list(threads.map(lambda step: runner.benchmark(*step), wave))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="the folder that gather_wheels.py filled")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--resume", action="store_true", help="keep the steps that passed in --out, and run the others")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="of the benchmarks, only these")
    parser.add_argument(
        "--skip", nargs="+", default=[], choices=["cuda", "opencl", *SANITIZERS, "alone", "eager", "compiled"]
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at once; each holds GPU memory")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes on the tests' stand-in driver; the times mean nothing"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        runner = Runner(options, Path(work))
        if options.wheels:
            unpack_missing(options.wheels, runner.work / "packages")
        skipped = [*options.skip, "opencl", *SANITIZERS] if options.rehearse else options.skip
        run_steps(runner, options.only or runner.benchmark_names(), skipped)
    failed = [title for title, step in runner.steps.items() if step["status"] != "ok"]
    print(f"Wrote {options.out}. {len(runner.steps) - len(failed)} of {len(runner.steps)} steps passed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
