"""`check_parity`: the same run on float64 numpy and on a device."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.devices.device import Device, KernelDevice, NumpyDevice
from veles_lite.errors import BadFormatError, MismatchError, suggest
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.kernels.tuning import proofs_must_hold
from veles_lite.sanitizer.device import Sanitizer
from veles_lite.selection import as_device
from veles_lite.testing.closeness import Comparison, Limits, default_tolerance
from veles_lite.testing.functions import OpsFunction
from veles_lite.testing.inputs import Input, Inputs, arrays_of, draw
from veles_lite.testing.noise import Noise
from veles_lite.testing.own_backends import calling_the_driver, in_another_process
from veles_lite.testing.subject import Label, Run, Subject
from veles_lite.testing.units import OneUnit
from veles_lite.testing.workflows import WholeWorkflow
from veles_lite.units.networks.composite import Composite

TIMEOUT = 60.0
_KEYWORDS = ["firings", "seed", "tolerance", "rtol", "atol", "timeout"]


def check_parity(
    make: Callable[..., Any],
    device: Device | str,
    *,
    firings: int = 1,
    seed: int = 0,
    tolerance: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = TIMEOUT,
    **inputs: Input,
) -> float:
    """Compare a unit, a workflow or a function on a device with float64 numpy, and return the worst error.

    Kernels run between guard bands. Your own run in another process, in two orders, and in parts.

    Args:
        make: Gives a fresh unit or workflow, whose public arrays are compared. Or it is a function of `ops`, whose
            results are. Layers, losses and functions have their gradients compared too.
        device: The device to check.
        firings: How often to fire or call it. A workflow's loop is followed for at least three turns.
        seed: For random inputs and gradients.
        tolerance: The limit for the whole, as a share of an array's largest magnitude.
        rtol: With `atol`, the limit for each element: `atol + rtol * abs(expected)`.
        atol: The only limit that applies to integers, which must otherwise be equal.
        timeout: The seconds after which a kernel of your own counts as hanging.
        **inputs: A unit's Array attributes, or a function's arguments. Each is an array, which keeps its type, or the
            shape of random float32 values.

    Raises:
        MismatchError: It names the unit, the array or the kernel, and where the wrong values lie.

    Examples:
        >>> check_parity(lambda: Conv(4), "auto", input=(2, 5, 5, 3)) < 1e-4
        True
        >>> check_parity(lambda x: x @ x.T, "auto", x=(5, 7)) < 1e-4
        True
    """
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise BadFormatError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    check = Check(as_device(device), Limits(tolerance, rtol, atol), timeout)
    return check.run(make, inputs, settings.integer("firings", firings, 1), settings.integer("seed", seed, 0))


@dataclass
class Check:
    device: Device
    limits: Limits = field(default_factory=Limits)
    timeout: float = TIMEOUT
    isolate_all: bool = False
    """Whether built-in kernels run in another process too."""
    every_unit: bool = False
    """Whether a workflow that agrees runs without fusion too, which gives each unit an error of its own."""
    errors: dict[str, float] = field(default_factory=dict)
    """The worst error of each unit that has passed so far."""
    unreached: Sequence[str] = ()
    """A workflow's units that have not fired."""

    def run(self, make: Callable[..., Any], inputs: Mapping[str, Input], firings: int = 1, seed: int = 0) -> float:
        values = draw(inputs, np.random.default_rng(seed))
        first = None if _is_a_function_of(make, values) else _made(make)
        by_hand = [] if first is None else calling_the_driver(first)
        if by_hand and self.device.backend == "cpu" and self.device.fallback:
            self.device = self.device.fallback()
        if by_hand and isinstance(self.device, KernelDevice) and self.device.backend != "cpu":
            whole = partial(_run_whole, self.limits, self.timeout, make, values, firings, seed)
            self.errors, self.unreached = in_another_process(whole, self.device, str(by_hand[0]), self.timeout)
        else:
            self.run_here(make, first, values, firings, seed)
        return max(self.errors.values())

    def run_here(self, make: Callable[..., Any], first: Unit | None, inputs: Inputs, firings: int, seed: int) -> None:
        """`first` is the unit that `make` has given already, unless that is a function of `ops`."""
        subject = _subject_of(make, first, firings, seed)
        known = [name for name in inputs if first is None or name in wiring(first).demands or hasattr(first, name)]
        expected = _reference(subject, inputs)
        self.unreached = subject.unreached
        for name in (name for name in inputs if name not in known):
            _require_used(name, _subject_of(make, make(), firings, seed), inputs, expected)
        try:
            met_users_kernels = self._compare_runs(subject, inputs, expected)
        except MismatchError as error:
            if self._compare_unit_by_unit(subject, inputs):
                error.add_note("With fuse=False, every unit agrees.")
            raise
        # With fusion, the arrays of a user's kernel may have lain in larger buffers.
        if met_users_kernels or self.every_unit:
            self._compare_unit_by_unit(subject, inputs)

    def _compare_unit_by_unit(self, subject: Subject, inputs: Inputs) -> bool:
        """Gives whether there is such a way."""
        if (unfused := subject.unit_by_unit()) is not None:
            expected = _reference(unfused, inputs)
            self.errors = {label.unit: self.errors.get(label.unit, 0.0) for label in expected}  # in firing order
            try:
                self._compare_runs(unfused, inputs, expected)
            except MismatchError as error:
                raise error from None
        return unfused is not None

    def _compare_runs(self, subject: Subject, inputs: Inputs, expected: dict[Label, Values]) -> bool:
        """First with each launch checked, and then as it really runs. Gives whether it met kernels of the user's."""
        noise = Noise(subject, inputs, expected, NumpyDevice(self.device.dtype))
        sanitizer = Sanitizer(self.timeout, isolate_all=self.isolate_all)
        if (sanitizing := sanitizer.around(self.device)) is not self.device:
            self._compare(subject, Run(sanitizing, inputs, sanitizer.around), expected, noise)
        # A stray read that was harmless between the bands could still crash this process.
        if not sanitizer.met_users_kernels:
            self._compare(subject, Run(self.device, inputs, lambda own: own), expected, noise)
        return sanitizer.met_users_kernels

    def _compare(self, subject: Subject, run: Run, expected: dict[Label, Values], noise: Noise) -> None:
        """A wrong result comes before any failure that followed it."""
        failure = None
        try:
            with proofs_must_hold():
                subject.observe(run)
        except MismatchError as error:
            failure = error
        floats = [values for values in arrays_of(run.inputs) if values.dtype.kind in "fc"]
        from_doubles = bool(floats) and all(values.dtype.char in "dD" for values in floats)
        for label in expected:
            what = f"{label.unit} on {run.device.backend}: {label.array}"
            what += f", in firing {label.firing + 1}," if label.firing else ""
            if label in run.results:
                comparison = Comparison(run.results[label], expected[label], what)
                share = default_tolerance(run.results[label].dtype, from_doubles=from_doubles)
                comparison.require(self.limits, share, cache(partial(noise.of, label, comparison, share)))
                self.errors[label.unit] = max(self.errors.get(label.unit, 0.0), comparison.worst)
            elif failure is None and not isinstance(subject, WholeWorkflow):  # fusion leaves some arrays out
                raise MismatchError(f"{what} is missing.")
        if failure is not None:
            raise failure


def _reference(subject: Subject, inputs: Inputs) -> dict[Label, Values]:
    device = NumpyDevice(np.float64)
    subject.observe(run := Run(device, inputs, lambda _: device))
    return run.results


def _run_whole(
    limits: Limits, timeout: float, make: Callable[[], Unit], inputs: Inputs, firings: int, seed: int, device: Device
) -> tuple[dict[str, float], Sequence[str]]:
    (check := Check(device, limits, timeout)).run_here(make, make(), inputs, firings, seed)
    return check.errors, check.unreached


def _made(make: Callable[[], Any]) -> Unit:
    if not isinstance(unit := make(), Unit):
        raise BadFormatError(f"make must give a unit or a workflow, not {unit!r}. Or pass a function's inputs by name.")
    return unit


def _subject_of(make: Callable[..., Any], first: Unit | None, firings: int, seed: int) -> Subject:
    if first is None:
        return OpsFunction(make, firings, seed)
    unused = [first]

    def fresh() -> Unit:
        if unused:
            return unused.pop()
        if (unit := _made(make)) is first:
            raise BadFormatError(f"make gives the same {unit} each time. It must make a new one.")
        return unit

    if isinstance(first, Workflow) and not isinstance(first, Composite):
        return WholeWorkflow(fresh, firings)
    return OneUnit(fresh, firings, seed)


def _is_a_function_of(make: Callable[..., Any], inputs: Inputs) -> bool:
    """Or else it makes a unit. A function that the inputs don't fit is refused."""
    if isinstance(make, Unit) or not callable(make):
        raise BadFormatError(f"check_parity needs several, so it takes a function that makes one, not {make!r}.")
    if inspect.isclass(getattr(make, "func", make)):
        return False
    signature = inspect.signature(make)
    if _unfit(signature, {}) is None and not signature.parameters.keys() & inputs.keys():
        return False
    if unknown := _unfit(signature, inputs):
        name = next((name for name in inputs if name not in signature.parameters), "")
        advice = suggest(name, [*signature.parameters, *_KEYWORDS])
        raise BadFormatError(f"the inputs don't fit the function: {unknown}.{advice}")
    return True


def _unfit(signature: inspect.Signature, inputs: Inputs) -> str | None:
    try:
        signature.bind(**inputs)
    except TypeError as error:
        return str(error)
    return None


def _require_used(name: str, subject: Subject, inputs: Inputs, expected: dict[Label, Values]) -> None:
    """A misspelt keyword would otherwise pass for an input. The unit uses one if it fails or differs without it."""
    try:
        without = _reference(subject, {key: given for key, given in inputs.items() if key != name})
    except Exception:
        return
    labels = [label for label in expected if label.array != name]
    if all(label in without and without[label].tobytes() == expected[label].tobytes() for label in labels):
        raise BadFormatError(
            f"{subject.name} makes no use of {name!r}, and check_parity has no such setting.{suggest(name, _KEYWORDS)}"
        )
