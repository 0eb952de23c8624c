"""What a pipeline's units carry from one item to the next, such as a running mean."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from operator import methodcaller

from veles_lite.array import Values
from veles_lite.flow.unit import Unit
from veles_lite.snapshot import Snapshot
from veles_lite.units.pipelines.ends import End, EndKeeper, ReadKeeper
from veles_lite.units.pipelines.keeper import Keeper
from veles_lite.units.pipelines.sink import Sink
from veles_lite.units.pipelines.source import Source

_LOG = logging.getLogger("veles_lite.run")


class State:
    """Units join as they are initialized, and get what a snapshot has `saved` of them."""

    def __init__(self, saved: Snapshot | None) -> None:
        self._keepers: list[Keeper] = []
        self._waiting = _by_unit(saved) if saved else {}
        self.exists = bool(self._waiting)
        """Whether any unit may have state. If not, items don't depend on each other."""
        self.of_write: Keeper | None = None
        """If the sink's `write` may have any. It can be read only while nothing is being written."""
        self._changed: str | None = saved.facts["changed"] if saved else None
        self._was_saved = saved is not None

    def add(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if (keeper := Keeper.of(unit, was_saved=unit.path in self._waiting)) is not None:
                self._add(keeper)

    def add_ends(self, source: Source, sink: Sink, *, is_resumed: bool) -> None:
        """Before either has been called."""
        read, write = End(source, source.read), End(sink, sink.write)
        self.of_write = EndKeeper(write) if write.variables else None
        for keeper in filter(None, (ReadKeeper(read) if read.variables else None, self.of_write)):
            self._add(keeper)
        for end in read, write:
            self._waiting.pop(end.unit.path, None)
        if is_resumed and write.collections:
            _LOG.warning("The run is resumed, so its sink adds only the remaining items to %s.", write.collections[0])

    def _add(self, keeper: Keeper) -> None:
        saved = self._waiting.get(keeper.unit.path)
        if saved is not None:
            keeper.require_room_for(saved)
        self._keepers.append(keeper)
        self.exists = self.exists or keeper.may_change()
        if saved is not None:
            go_back = self.mark(self._keepers[:-1])  # earlier units may have changed what they share with it
            keeper.restore(self._waiting.pop(keeper.unit.path))
            go_back()

    def restore_idle(self, units: Sequence[Unit]) -> None:
        """Units that no item has reached get their state too, for those that read it at the end."""
        self.add([unit for unit in units if unit.path in self._waiting])

    def mark(self, keepers: Sequence[Keeper] | None = None) -> Callable[[], None]:
        """A function that puts back the state as it is now."""
        marks = {keeper: keeper.mark() for keeper in (self._keepers if keepers is None else keepers)}

        def go_back() -> None:
            for keeper in self._keepers if keepers is None else keepers:
                marks.get(keeper, keeper.first_mark)()

        return go_back

    def changed(self) -> str | None:
        """The first thing that an item has left for later ones, if any has."""
        self._changed = self._changed or next(filter(None, map(methodcaller("changed"), self._keepers)), None)
        return self._changed

    def watch_outputs(self) -> None:
        """Call it between items, after all else that reads the state."""
        for keeper in self._keepers if self._changed is None else ():
            keeper.watch_outputs()

    def capture(self) -> Snapshot | None:
        """None if there is nothing to keep."""
        changed = self.changed()
        parts = self._waiting | {keeper.unit.path: keeper.capture() for keeper in self._keepers}
        tensors = {f"{path}/{key}": values for path, part in parts.items() for key, values in part.tensors.items()}
        self._was_saved = self._was_saved or bool(changed or tensors)
        if not self._was_saved:
            return None
        return Snapshot({"changed": changed, "units": {path: part.facts for path, part in parts.items()}}, tensors)


def _by_unit(snapshot: Snapshot) -> dict[str, Snapshot]:
    def tensors_of(path: str) -> dict[str, Values]:
        tensors = snapshot.tensors.items()
        return {key.removeprefix(f"{path}/"): values for key, values in tensors if key.startswith(f"{path}/")}

    return {path: Snapshot(facts, tensors_of(path)) for path, facts in snapshot.facts["units"].items()}
