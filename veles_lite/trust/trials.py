"""Trying each program once on a driver, before it runs there.

A child process compiles and runs it, which shows a crash. Then it runs here, and numpy repeats each kernel from the
inputs that the device gave it. So an error can't build up from kernel to kernel, and a limit on rounding holds at any
depth. All of that happens on stand-ins.
"""

import hashlib
import itertools
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import DriverFaultError, KernelDevice, NoRoomError
from veles_lite.errors import DeviceError, MismatchError
from veles_lite.kernels.program import Program
from veles_lite.locks import Lock
from veles_lite.trust.verdicts import Verdict

SECONDS = 3.0
"""What numpy may take in any minute. The programs that are left over have their turn in a later run."""
_RUNS, _PASSED = b"runs", b"passed"
# A device may be so much slower than numpy, and still not hang.
_SLOWEST = 100


class Reference(Protocol):
    """What a program should compute."""

    @property
    def seconds(self) -> float:
        """A guess at what `mismatch` takes."""

    @property
    def free_inputs(self) -> Collection[Array]:
        """The arrays that may hold any floats."""

    def mismatch(self, before: Mapping[Array, Values], after: Mapping[Array, Values]) -> str | None:
        """From the program's inputs and outputs: which result is wrong, if any."""


@dataclass(eq=False)
class _Trial:
    program: Program
    reference: Reference | None
    digest: str
    verdict: Verdict

    @property
    def seconds(self) -> float:
        return 0.0 if self.reference is None else self.reference.seconds


class Trials:
    """Those of one device."""

    def __init__(self) -> None:
        self._lock, self._spent, self._since = Lock(), 0.0, -math.inf

    def require(self, programs: Sequence[Program], references: Mapping[Program, Reference]) -> None:
        """Raises DriverFaultError. The programs are in running order, and not yet compiled."""
        digests = {program: _digest(program) for program in programs if program.sources}
        trials = [_Trial(own, references.get(own), key, Verdict(own.device, key)) for own, key in digests.items()]
        with self._lock:
            if (found := {trial.verdict.find() for trial in trials}) <= {_PASSED}:
                return
            device = programs[0].device
            # A run that has no other device to go to has time for another try.
            with Verdict(device, repr([*digests.values()])).remembering_a_fault(retry=device.fallback is None):
                if None in found:
                    Context().run(_rehearse, device, trials)  # outside any trace
                with suppress(NoRoomError, MemoryError):
                    Context().run(self._compare, device, trials)

    def _compare(self, device: KernelDevice, trials: list[_Trial]) -> None:
        from veles_lite.trust.rehearsal import on_stand_ins, program_of  # a warm start needs none

        try:
            _load(trials, lambda _: None)
        except DeviceError:
            return  # it shows again when they are compiled, with the unit's name
        if time.monotonic() > self._since + 60:
            self._spent, self._since = 0, time.monotonic()
        chosen = _to_compare(trials, SECONDS - self._spent)
        rehearsals = on_stand_ins(trial.program for trial in trials)
        for trial in trials:
            if not chosen or self._spent > 2 * SECONDS:  # the guesses may be off
                break
            launches, stand_ins = rehearsals.pop(0)  # an array's memory goes with the last program that uses it
            if (reference := chosen.pop(trial, None)) is None:
                program_of(device, launches).run()
            else:
                self._compare_one(program_of(device, launches), stand_ins, reference)
                trial.verdict.store(_PASSED)

    def _compare_one(self, rehearsal: Program, stand_ins: Mapping[Array, Array], reference: Reference) -> None:
        rehearsal.bind()
        start = time.monotonic()
        inputs = _among(stand_ins, rehearsal.inputs)
        for array in inputs.keys() & reference.free_inputs:
            _enliven(inputs[array])
        before = {array: own.peek() for array, own in inputs.items()}
        for own in rehearsal.outputs:  # so that padding which a kernel skips is zero, as in numpy
            own.send(rehearsal.device)
        self._spent += time.monotonic() - start
        rehearsal.run()
        rehearsal.device.synchronize()  # a driver may compile only now
        start = time.monotonic()
        after = {array: own.peek() for array, own in _among(stand_ins, rehearsal.outputs).items()}
        wrong = reference.mismatch(before, after)
        self._spent += time.monotonic() - start
        if wrong:
            raise _fault(rehearsal.device, wrong)


def _among(stand_ins: Mapping[Array, Array], wanted: Collection[Array]) -> dict[Array, Array]:
    wanted = {*wanted}
    return {array: own for array, own in stand_ins.items() if own in wanted}


def _digest(program: Program) -> str:
    digest = hashlib.sha256()
    for launch, (source, _) in zip(program.launches, program.sources, strict=True):
        digest.update(f"{launch.grid} {source}".encode())
    return digest.hexdigest()


def _rehearse(device: KernelDevice, trials: Sequence[_Trial]) -> None:
    """In a child process, if one can do it. A mistake that it meets shows again in this one."""
    from veles_lite.trust.child import in_a_child
    from veles_lite.trust.rehearsal import compile_all, on_stand_ins, run_all

    try:
        _load(trials, lambda sources: in_a_child(device, partial(compile_all, sources), len(sources)))
        launches = [launch for own, _ in on_stand_ins(trial.program for trial in trials) for launch in own]
        seconds = _SLOWEST * sum(trial.seconds for trial in trials)
        in_a_child(device, partial(run_all, launches, device.target), seconds)
    except MismatchError as error:
        raise _fault(device, str(error)) from None
    except (DeviceError, MemoryError):
        return
    for trial in trials:
        if trial.verdict.find() is None:
            trial.verdict.store(_RUNS)


def _load(trials: Sequence[_Trial], first: Callable[[list[tuple[str, str]]], None]) -> None:
    """Until their launches are final. `first` gets the kernels before this process does."""
    programs = [trial.program for trial in trials]
    while programs:
        first([source for program in programs for source in program.sources])
        programs = [program for program in programs if not program.load()]


def _to_compare(trials: Sequence[_Trial], seconds: float) -> dict[_Trial, Reference]:
    """As many as fit in the time, the quickest of each kind first. One that could never fit passes by having run."""
    kinds: dict[object, list[_Trial]] = {}
    for trial in sorted({trial.digest: trial for trial in reversed(trials)}.values(), key=lambda own: own.seconds):
        if trial.verdict.find() == _PASSED:
            continue
        if trial.reference is None or trial.seconds > SECONDS:
            trial.verdict.store(_PASSED)
        else:
            kinds.setdefault(frozenset(launch.file for launch in trial.program.launches), []).append(trial)
    chosen = {}
    for trial in filter(None, itertools.chain(*itertools.zip_longest(*kinds.values()))):
        if trial.reference is not None and trial.seconds <= seconds:
            chosen[trial], seconds = trial.reference, seconds - trial.seconds
    return chosen


def _enliven(array: Array) -> None:
    """Zeros, as in a batch that is yet to come, and the NaN that they may cause, would hide most faults."""
    values = array.peek()
    if not values.any() or np.isnan(values).any():
        # Positive, since it may be a variance.
        array.hold((0.1 + np.random.default_rng(0).random(array.shape, np.float32)).astype(array.dtype))


def _fault(device: KernelDevice, what: str) -> DriverFaultError:
    return DriverFaultError(f"a fault on {device}. In a trial, {what} Update the driver, or use another device.")
