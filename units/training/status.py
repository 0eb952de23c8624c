"""The file by which `veles-lite watch` follows a run. A thread rewrites it, so its age shows whether the run lives."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veles_lite.errors import VelesError
from veles_lite.files import replace_file
from veles_lite.flow.drawing import outline
from veles_lite.flow.kernel_unit import programs_of
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.units.loading.loader import Loader
from veles_lite.units.training.run_folder import STATUS

if TYPE_CHECKING:
    from veles_lite.units.pipelines.progress import Tally

BEAT_SECONDS = 2.0
# The first steps warm up.
_TIMED_ROUNDS = range(2, 12)


@contextmanager
def reporting_status(
    flow: Workflow, folder: Path, settings: Mapping[str, object], tally: Tally | None = None
) -> Iterator[None]:
    """It also has a few rounds timed, unless all are. A pipeline's `tally` counts items, in the place of epochs."""
    if flow.profile is None or flow.profiled_rounds is not None:
        flow.profile, flow.profiled_rounds = {}, _TIMED_ROUNDS
    status, ended = _Status(flow, folder / STATUS, settings, tally), threading.Event()

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            status.write("running")

    status.write("running")
    (thread := threading.Thread(target=beat, name="veles-lite-status", daemon=True)).start()
    state, cause = "finished", ""
    try:
        yield
    except BaseException as error:
        stopped = not isinstance(error, Exception) or type(error).__name__ == "TrialPruned"
        state, cause = ("stopped", "") if stopped else ("failed", str(error) or type(error).__name__)
        raise
    finally:
        ended.set()
        thread.join()
        status.write(state, cause)


def working_units(flow: Workflow) -> list[Unit]:
    """Those that compute, or launch kernels."""
    return [*filter(_works, flow.walk())]


def unit_seconds(flow: Workflow, units: Iterable[Unit]) -> dict[Unit, float]:
    """A firing's time, for those that were timed."""
    timings = ((unit, (flow.profile or {}).get(unit)) for unit in units)
    return {unit: timing.seconds / timing.firings for unit, timing in timings if timing and timing.firings}


def _works(unit: Unit) -> bool:
    bookkeeping = type(unit).run is Unit.run or isinstance(unit, Workflow) or getattr(unit, "IS_BOOKKEEPING", False)
    return not bookkeeping and not (
        wiring(unit).program is not None and unit.device.backend != "numpy" and not programs_of(unit)
    )


class _Status:
    def __init__(self, flow: Workflow, path: Path, settings: Mapping[str, object], tally: Tally | None) -> None:
        self._flow, self._path, self._tally, units = flow, path, tally, [flow, *flow.walk()]
        self._loader = next((unit for unit in units if isinstance(unit, Loader)), None)
        self._counter = next((unit for unit in units if isinstance(getattr(unit, "epochs", None), int)), None)
        self._units, (nodes, links) = units[1:], outline(flow)
        given = {name: str(value) for name, value in settings.items()}
        self._fixed = {"device": str(flow.device), "nodes": nodes, "links": links, "settings": given}
        self._start, self._first = time.monotonic(), self._epochs_done()

    def write(self, state: str, cause: str = "") -> None:
        """A status that can't be written is no reason to end a run."""
        done, epochs = self._epochs_done(), getattr(self._counter, "epochs", None)
        if self._tally is not None:
            epochs = self._tally.total
        seconds, moved = time.monotonic() - self._start, done - self._first
        facts: dict[str, Any] = {"state": state, "cause": cause, "written": time.time(), "seconds": seconds}
        facts |= {"done": done, "epochs": epochs, "left": epochs and moved and seconds * (epochs - done) / moved}
        facts["counts"] = "epochs" if self._tally is None else "items"
        facts["times"] = {unit.path: own for unit, own in unit_seconds(self._flow, self._units).items() if _works(unit)}
        with suppress(VelesError):
            replace_file(self._path, json.dumps(self._fixed | facts, default=int).encode())

    def _epochs_done(self) -> float:
        if self._tally is not None:
            return self._tally.done
        if (loader := self._loader) is None:
            return 0
        return loader.epoch - 1 + (min(1, loader.position / (loader.samples or 1)) if loader.training else 1)
