"""`selftest` and `bench`: is this device right, and how fast is it?"""

import statistics
from collections.abc import Callable, Collection, Sequence

from rich.progress import track

from veles_lite.benchmark import ALL_NETS, NETS, step_seconds
from veles_lite.devices.device import Device
from veles_lite.errors import MismatchError, VelesError, suggest
from veles_lite.flow.workflow import Workflow
from veles_lite.parity.cases import CASES
from veles_lite.selection import as_device, open_to_test
from veles_lite.testing import TOLERANCE
from veles_lite.testing.parity import Check
from veles_lite.units import load_dataset
from veles_lite.units.training.display import describe_device, make_console, print_table

_BENCH_TURNS = 7


def selftest(device: Device | str = "auto", units: Sequence[str] = ()) -> bool:
    """Check every unit on a device, or those of these names. It prints their errors, and gives whether all passed."""
    console, device = make_console(), device if isinstance(device, Device) else open_to_test(device)
    _require_known(units, dict.fromkeys(case.unit for case in CASES), "unit")
    console.print(f"Device {describe_device(device)}\n")
    cases = [case for case in CASES if not units or case.unit in units]
    if lacking := [case for case in cases if not case.can_run_on(device)]:
        console.print(f"{len(lacking)} cases are left out, since the device lacks their types of 64 bits.\n")
        cases = [case for case in cases if case.can_run_on(device)]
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
        f"\n{len(outcomes) - len(failed)} of {len(outcomes)} cases agree with float64 numpy, to {TOLERANCE:g}, and "
        "stay inside their arrays."
    )
    return not failed


def selftest_workflow(make: Callable[[], Workflow], device: Device) -> bool:
    """Check a user's workflow unit by unit. It prints their errors, and gives whether all passed."""
    console, check, failure = make_console(), Check(device, every_unit=True), None
    console.print(f"Device {describe_device(device)}\n")
    try:
        with console.status("Checking"):
            check.run(make, {})
    except MismatchError as error:
        failure = "\n".join([str(error), *getattr(error, "__notes__", ())])
    rows = [[unit, f"{error:.1e}", "ok"] for unit, error in check.errors.items()]
    rows += [[unit, "", "didn't fire"] for unit in check.unreached]
    if rows and not failure:
        print_table(console, ["unit", "worst error", "result"], rows, right=["worst error"])
        console.print()
    console.print(f"FAILED: {failure}" if failure else "The workflow agrees with float64 numpy.")
    return not failure


def bench(device: Device | str = "auto", nets: Sequence[str] = ()) -> dict[str, float]:
    """Time a training step of each benchmark net, or of those of these names. It prints a table, and gives seconds."""
    console, device, known, medians = make_console(), as_device(device), ALL_NETS, {}
    _require_known(nets, known, "net")
    console.print(f"Device {describe_device(device)}\n")
    rows, pictures = [], load_dataset("digits").train
    for name in track(nets or list(NETS), "Timing", console=console, transient=True, disable=not console.is_terminal):
        training = known[name].training(pictures)
        training.initialize(device)
        _, *times = (step_seconds(training) for _ in range(_BENCH_TURNS + 1))  # the first warms up
        low, median, high = (1e3 * seconds for seconds in statistics.quantiles(times, n=4))
        medians[name] = median / 1e3
        rate = 1e3 * training.batch_size / median
        rows.append([name, str(training.batch_size), f"{median:.3f}", f"{low:.3f}-{high:.3f}", f"{rate:,.0f}"])
    headers = ["net", "batch", "ms per step", "quartiles", "samples per second"]
    print_table(console, headers, rows, right=headers[1:])
    return medians


def _require_known(names: Sequence[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            raise VelesError(f"There is no {kind} {name!r}.{suggest(name, known)} Choose from {', '.join(known)}.")
