"""The unit that owns a run's folder, and writes its figures there."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from veles_lite.devices.device import Device
from veles_lite.errors import VelesError, extra, spelt
from veles_lite.files import claimed, replace_file, writing_into
from veles_lite.flow.steady import UNLIMITED, Steady
from veles_lite.flow.unit import Unit, wiring
from veles_lite.units.training.decision import Decision
from veles_lite.units.training.history import Epoch
from veles_lite.units.training.run_folder import EVENTS, METRICS, REPORT, SUMMARY, claimed_for_a_run


class Recorder(Unit, Steady):
    """Writes a line of metrics.jsonl when an epoch has ended, and summary.json when the run is complete.

    With no `out` folder it writes nothing, and among several ranks only the first writes.

    Examples:
        >>> decision = Decision(Loader(load_dataset("digits")), SoftmaxCrossEntropy(), epochs=5)
        >>> recorder = Recorder(decision, out="runs/first").link_from(decision)
    """

    MAPPING = ("recorder",)
    IS_BOOKKEEPING = ONLY_WATCHES = True
    UNIT_ARGUMENTS = ("decision",)

    def __init__(self, decision: Decision, out: str | Path | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.decision, self.out = decision, out
        self.resume = self.tensorboard = False
        self.reports = True
        """Whether a Training ends with report.html."""
        self._events: Any = None
        self._is_recording = self._has_written = False
        wiring(self).around_runs = self._claimed_unless_recording

    @property
    def is_writing(self) -> bool:
        return self.out is not None and self.decision.loader.ranks.leads

    def path_of(self, name: str) -> Path:
        return Path(self.out or "").expanduser() / name

    def initialize(self, device: Device) -> None:
        """Make sure now, and not an epoch later, that the folder can take the run."""
        super().initialize(device)
        if self.out is None and (self.resume or self.tensorboard):
            what = "resuming" if self.resume else "TensorBoard"
            raise VelesError(f"{what} needs a folder: {spelt('fit(out=...)', '--out DIR')}.")
        if self.tensorboard:
            extra("tensorboardX", "tensorboard")
        self._has_written = False
        with self.claimed():
            pass

    def claimed(self) -> AbstractContextManager[None]:
        return claimed_for_a_run(self.path_of(""), self.resume) if self.is_writing else nullcontext()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Starts the files over from the history so far, which drops what a killed run wrote after its snapshot.

        The caller has claimed the folder.
        """
        with ExitStack() as stack:
            self._is_recording = True
            stack.callback(setattr, self, "_is_recording", False)
            if self.is_writing:
                replace_file(self.path_of(METRICS), "".join(map(_line, self.decision.history)).encode())
                with writing_into(self.path_of("")):
                    outdated = [*self.path_of(EVENTS).glob("events.out.tfevents.*")] if self.tensorboard else []
                    for path in [self.path_of(SUMMARY), self.path_of(REPORT), *outdated] if self.resume else ():
                        path.unlink(missing_ok=True)
            if self.is_writing and self.tensorboard:
                writer = extra("tensorboardX", "tensorboard").SummaryWriter(str(self.path_of(EVENTS)))
                self._events = stack.enter_context(closing(writer))
                stack.callback(setattr, self, "_events", None)
                for epoch in self.decision.history:
                    self._add_events(epoch)
            yield

    def run(self) -> None:
        decision, self._has_written = self.decision, True
        if self.is_writing and decision.epoch_ended:
            with writing_into(self.path_of("")), self.path_of(METRICS).open("a", encoding="utf-8") as file:
                file.write(_line(decision.history[-1]))
                self._add_events(decision.history[-1])
        if self.is_writing and decision.complete:
            replace_file(self.path_of(SUMMARY), (json.dumps(self.summary(), indent=2) + "\n").encode())

    def steady_firings(self) -> int:
        return 0 if self.decision.epoch_ended or self.decision.complete else UNLIMITED

    def _claimed_unless_recording(self) -> AbstractContextManager[None]:
        """A workflow that is wired by hand and simply run has nobody else to claim the folder. It may run again."""
        if self._is_recording or not self.is_writing:
            return nullcontext()
        return claimed(self.path_of("")) if self._has_written else self.claimed()

    def _add_events(self, epoch: Epoch) -> None:
        if self._events is not None:
            for name, value in epoch.items():
                if name != "epoch" and value is not None:
                    self._events.add_scalar(name.replace("_", "/", 1), value, epoch["epoch"])
            self._events.flush()

    def summary(self) -> dict[str, object]:
        test, best = self.decision.test, self.decision.best
        return {
            "device": str(self.device),
            "seed": self.workflow.seed if self.workflow else 0,
            "ranks": self.decision.loader.ranks.size,
            "epochs": len(self.decision.history),
            "best_epoch": best and best["epoch"],
            "test_loss": test and test.loss,
            "test_accuracy": test and test.accuracy,
            **{f"test_{name}": value for name, value in (test.others if test else {}).items()},
        }


def _line(epoch: Epoch) -> str:
    return json.dumps(epoch) + "\n"
