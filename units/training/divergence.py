"""Why a Training's loss has turned NaN or infinite.

The host sees the loss only when a pass ends. So a healthy run keeps a recent mark of its state. A failed one goes back
there, runs step by step up to the first bad one, and has numpy repeat that. Units with `ONLY_WATCHES` are left out.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import DivergenceError, VelesError
from veles_lite.flow.checkpoint import state_of
from veles_lite.flow.graph import firing_order
from veles_lite.flow.plan import Firing
from veles_lite.flow.schedule import Schedule
from veles_lite.flow.unit import wiring
from veles_lite.kernels.launch import ceil_div
from veles_lite.ops.printing import muted
from veles_lite.transforms.nans.inspector import Findings, Inspector
from veles_lite.transforms.nans.messages import describe, is_an_overflow, number_text
from veles_lite.transforms.nans.taints import Fault
from veles_lite.units.batches.tensor import parts_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.training.marks import Marks, are_finite, learned_arrays

if TYPE_CHECKING:
    from veles_lite.units.training.training import Training

_LOG = logging.getLogger("veles_lite.run")
# Weights that have grown so much explain an overflow, and any fault.
_GROWTH_FOR_AN_OVERFLOW, _GROWTH_FOR_ANY_FAULT = 3, 1000
_HUGE_INPUT = 1e4


class _EndOfTheReplay(Exception):
    pass


class Replay:
    """Make it once the decision has given up. Among ranks, all do so together."""

    def __init__(self, training: Training, marks: Marks, first_state: dict[Array, Values]) -> None:
        self._training, self._marks, self._first_state = training, marks, first_state
        self._failed_in = training.loader.epoch, training.loader.split
        self._inspector, self._learned = Inspector(), learned_arrays(training)
        self._is_found = False

    def explanation(self) -> str:
        """The decision keeps its history, and puts its best weights back. Without any, the last finite ones stay."""
        training, decision = self._training, self._training.decision
        kept = {name: getattr(decision, name) for name in ("history", "best", "best_state", "callback")}
        losses = [epoch["train_loss"] for epoch in decision.history]
        if training.ranks.leads:
            _LOG.info("The loss isn't finite. Replaying from epoch %d on, to find out why.", max(1, self._marks.epoch))
        try:
            # A callback is called a second time only if the run goes otherwise without it.
            for callback in [None, kept["callback"]] if kept["callback"] else [None]:
                self._marks.rewind()
                decision.callback = callback
                self._run()
                if self._is_found and all(a == b["train_loss"] for a, b in zip(losses, decision.history, strict=False)):
                    return self._explained()
            return "A replay didn't fail in the same way, so the data or a unit of yours differs from run to run."
        finally:
            vars(decision).update(kept)
            decision.restore_best()
            self._forget_the_programs()

    def _run(self) -> None:
        training, self._is_found = self._training, False
        order = firing_order(training.start_point)
        actions = [_nothing if getattr(unit, "ONLY_WATCHES", False) else unit.run for unit in order]
        self._forget_the_programs()
        self._inspector.forget()
        with self._inspector.active(), muted(), suppress(_EndOfTheReplay):
            try:
                Schedule(order, training.end_point).run(lambda _: (actions, 0), None, self._after_round)
            except DivergenceError:  # in the last batch of a pass
                self._is_found = True

    def _after_round(self, signals: Callable[[], object]) -> None:
        training, loader = self._training, self._training.loader
        is_bad = not are_finite([training.loss.tallies, *(self._results() if loader.training else ())])
        self._is_found, is_stopping = map(bool, training.ranks.largest([is_bad, training.decision.stop_asked]))
        has_passed = loader.pass_ended and (loader.epoch, loader.split) == self._failed_in
        if self._is_found or has_passed or loader.epoch > self._failed_in[0]:
            raise _EndOfTheReplay
        self._inspector.forget()
        if is_stopping:
            training.decision.wind_down()

    def _results(self) -> list[Array]:
        """Of a training step. A gradient shows a fault before the weights do, where several are accumulated."""
        gradients = (getattr(array, "gradient", Array()) for array in self._learned)
        return [*(array for array in gradients if array.allocated and array.elided is None), *self._learned]

    def _explained(self) -> str:
        training, loader, tallies = self._training, self._training.loader, self._training.loss.tallies
        spoilt = [array for array in (tallies, *self._results()) if not are_finite([array])]
        before = self._inspector.first_values
        for array in before.keys() & self._learned:
            array.write(before[array])
        try:
            findings = self._inspector.repeat()
        except VelesError:  # a layer that has kernels alone
            findings = Findings([], {})
        faults = findings.faults_in(tallies) if tallies in spoilt else []
        if tallies not in spoilt:
            faults = sorted((f for array in spoilt for f in findings.faults_in(array)), key=lambda f: f.root.moment)
        # A rank may only have got its NaN from another, which then has the earlier fault.
        order = tallies not in spoilt, not faults, faults[0].root.moment if faults else 0
        text = self._account(faults[0], findings) if faults else self._unexplained(spoilt)
        (is_loss_finite, *_), text = min(training.ranks.gathered((order, text)), key=lambda found: found[0])
        batch = f"batch {ceil_div(loader.position, loader.batch_size)} of the {loader.split} set"
        finite = ", whose loss was still finite" if is_loss_finite else ""
        return f"It began in epoch {loader.epoch}, with {batch}{finite}.\n{text}"

    def _account(self, fault: Fault, findings: Findings) -> str:
        root, batch, loader = fault.root, self._batch_names(), self._training.loader
        row = self._only_row(fault, findings)
        row = root.row if row is None and root.array in batch else row
        if row is None:
            return "\n".join([describe(fault, self._state_names()), *self._advice(root, slice(None))])
        sample = f"ample {loader.indices.peek()[row]} of the {loader.split} set"
        names = self._state_names() | {array: f"The {name} of s{sample}" for array, name in batch.items()}
        which = [] if root.array in batch else [f"That was for s{sample}."]
        return "\n".join([describe(fault, names), *which, *self._advice(root, row)])

    def _only_row(self, fault: Fault, findings: Findings) -> int | None:
        """The first sample whose loss the fault has spoilt, unless it has spoilt all."""
        taints = findings.taints.get(self._training.loss.tallies)
        if taints is None:
            return None
        rows = np.flatnonzero((taints == findings.faults.index(fault)).any(axis=1))
        count = self._training.loader.indices.size
        return int(rows[0]) if 0 < len(rows) < max(2, count) else None

    def _advice(self, root: Fault, rows: int | slice) -> list[str]:
        if not root.node.inputs:
            return []
        growth, overflows = self._growth(), is_an_overflow(root)
        served = [np.abs(array.peek()[rows], dtype=float) for array in self._batch_names() if array.dtype.kind == "f"]
        largest = max((values[np.isfinite(values)].max(initial=0) for values in served), default=0)
        if overflows and largest >= _HUGE_INPUT:
            return [f"The data has values as large as {number_text(largest)} there. Scale it."]
        if growth >= (_GROWTH_FOR_AN_OVERFLOW if overflows else _GROWTH_FOR_ANY_FAULT):
            return [f"The updates diverge: the weights have grown {growth:.3g}-fold. Lower the learning rate."]
        if overflows and root.node.scope.owner is self._training.optimizer:
            return ["The update itself overflows. Lower the learning rate."]
        return []

    def _growth(self) -> float:
        """Of the norm of all weights, since the run began."""
        tensors = {tensor for layer in self._training.layers for tensor in Layer.parameters(layer)}
        pairs = [(tensor.peek(), self._first_state[tensor]) for tensor in tensors & self._first_state.keys()]
        now, first = (math.fsum(np.square(pair[side], dtype=float).sum() for pair in pairs) for side in (0, 1))
        return math.sqrt(now / first) if first else 1.0

    def _unexplained(self, spoilt: list[Array]) -> str:
        names = {self._training.loss.tallies: "The loss"} | self._state_names()
        name = next((names[array] for array in spoilt if array in names), "A gradient")
        return (
            f"{name} isn't finite after that step, but is when numpy repeats its operations. Look at your own kernels "
            "and units, and for values near the limits of float32."
        )

    def _batch_names(self) -> dict[Array, str]:
        loader = self._training.loader
        sides = {"weight": loader.weights, "target": loader.target, "input": loader.output}
        return {
            part: f"{side} {key!r}" if key else side
            for side, whole in sides.items()
            if whole is not None
            for key, part in parts_of(whole).items()
        }

    def _state_names(self) -> dict[Array, str]:
        states = ((layer, state_of(layer)) for layer in self._training.layers)
        return {array: f"The array {name} of {layer}" for layer, state in states for name, array in state.items()}

    def _forget_the_programs(self) -> None:
        for unit in self._training.walk():
            if isinstance(firing := wiring(unit).program, Firing):
                firing.plan.forget_programs()


def _nothing() -> None:
    pass
