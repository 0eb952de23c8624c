"""The unit that writes a run's figures to a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from veles_lite.devices.device import Device
from veles_lite.errors import VelesError
from veles_lite.flow.unit import Unit
from veles_lite.units.training.decision import Decision

METRICS, SUMMARY = "metrics.jsonl", "summary.json"


class Recorder(Unit):
    """Writes a line of metrics.jsonl when an epoch has ended, and summary.json when the run is complete.

    With no `folder` it writes nothing.
    """

    MAPPING = ("recorder",)
    UNIT_ARGUMENTS = ("decision",)

    def __init__(self, decision: Decision, folder: str | Path | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.decision, self.folder = decision, folder

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        self.restart()

    def restart(self) -> None:
        """Make sure now, and not an epoch later, that the folder can take a new run."""
        if self.folder is None:
            return
        with self._writing() as folder:
            for name in (METRICS, SUMMARY):
                if (folder / name).exists() and (folder / name).stat().st_size:
                    raise VelesError(f"{folder} holds another run's {name}. Choose another folder, or remove that one.")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / METRICS).touch()

    def run(self) -> None:
        decision = self.decision
        if self.folder is None or not (decision.epoch_ended or decision.complete):
            return
        with self._writing() as folder:
            if decision.epoch_ended:
                with (folder / METRICS).open("a", encoding="utf-8") as file:
                    file.write(json.dumps(decision.history[-1]) + "\n")
            if decision.complete:
                (folder / SUMMARY).write_text(json.dumps(self._summary(), indent=2) + "\n", encoding="utf-8")

    def _summary(self) -> dict[str, object]:
        test, best = self.decision.test, self.decision.best
        return {
            "device": str(self.device),
            "seed": self.workflow.seed if self.workflow else 0,
            "epochs": len(self.decision.history),
            "best_epoch": best and best["epoch"],
            "test_loss": test and test.loss,
            "test_accuracy": test and test.accuracy,
        }

    @contextmanager
    def _writing(self) -> Iterator[Path]:
        try:
            yield Path(self.folder or "").expanduser()
        except OSError as error:
            raise VelesError(f"it can't write into {self.folder}: {error.strerror}.") from None
