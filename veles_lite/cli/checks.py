"""`selftest` and `bench`: is this device right, and how fast is it?"""

import statistics
from collections.abc import Collection, Sequence

from rich.console import Console
from rich.progress import track

from veles_lite.benchmark import NETS, ODD_NETS, step_seconds
from veles_lite.cli.display import describe_device, print_table
from veles_lite.devices.device import Device
from veles_lite.errors import VelesError, suggest
from veles_lite.selftest.cases import CASES
from veles_lite.testing import TOLERANCE
from veles_lite.units import load_dataset

_BENCH_TURNS = 7


def selftest(console: Console, device: Device, units: Sequence[str]) -> bool:
    """Print each unit's worst error, and return whether all passed."""
    _require_known(units, dict.fromkeys(case.unit for case in CASES), "unit")
    console.print(f"Device {describe_device(device)}\n")
    cases = [case for case in CASES if not units or case.unit in units]
    outcomes = [
        case.attempt(device)
        for case in track(cases, "Checking", console=console, transient=True, disable=not console.is_terminal)
    ]
    rows = []
    for unit in dict.fromkeys(outcome.unit for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.unit == unit]
        verdict = "FAILED" if any(outcome.failure for outcome in own) else "ok"
        rows.append([unit, str(len(own)), f"{max(outcome.error for outcome in own):.1e}", verdict])
    print_table(console, ["unit", "cases", "worst error", "result"], rows, right=["cases", "worst error"])
    failed = [outcome for outcome in outcomes if outcome.failure]
    for outcome in failed:
        console.print(f"\n{outcome.unit}, {outcome.case}: {outcome.failure}")
    console.print(
        f"\n{len(outcomes) - len(failed)} of {len(outcomes)} cases agree with float64 numpy, to {TOLERANCE:g} of the "
        "largest value."
    )
    return not failed


def bench(console: Console, device: Device, names: Sequence[str]) -> None:
    nets = NETS | ODD_NETS
    _require_known(names, nets, "net")
    console.print(f"Device {describe_device(device)}\n")
    rows, pictures = [], load_dataset("digits").train
    for name in track(names or list(NETS), "Timing", console=console, transient=True, disable=not console.is_terminal):
        training = nets[name].training(pictures)
        training.initialize(device)
        _, *times = (step_seconds(training) for _ in range(_BENCH_TURNS + 1))  # the first warms up
        low, median, high = (1e3 * seconds for seconds in statistics.quantiles(times, n=4))
        rate = 1e3 * training.batch_size / median
        rows.append([name, str(training.batch_size), f"{median:.3f}", f"{low:.3f}-{high:.3f}", f"{rate:,.0f}"])
    headers = ["net", "batch", "ms per step", "quartiles", "samples per second"]
    print_table(console, headers, rows, right=headers[1:])


def _require_known(names: Sequence[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise VelesError(f"There is no {kind} {name!r}.{suggest(name, known)} Choose from {', '.join(known)}.")
