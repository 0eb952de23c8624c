"""A pipeline's folder: its lines, its settings, and the snapshot of its state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from veles_lite.errors import BadFormatError, VelesError, blame, spelt
from veles_lite.files import claimed, remove_drafts, writing_into
from veles_lite.snapshot import Snapshot, read_snapshot, understanding
from veles_lite.units.parallel.ranks import Ranks
from veles_lite.units.pipelines.identity import Identity
from veles_lite.units.pipelines.journal import FileJournal, key_of_line
from veles_lite.units.training.run_folder import LAST, LINES, STATUS, results_in

SETTINGS = "settings.json"
_OBSTACLE = "it holds the state of a pipeline's stages, and no model."


class Folder:
    """A snapshot holds the lines that came with its state, and is written before them, so a kill can't part the two."""

    def __init__(self, path: Path, journal: FileJournal) -> None:
        self.path, self.journal, self.done = path, journal, journal.read_keys()
        self.saved = self._take_up(path / LAST) if (path / LAST).exists() else None

    def drop_the_snapshot(self) -> None:
        """Ranks keep none."""
        if self.saved is not None:
            if changed := self.saved.facts["changed"]:
                raise VelesError(f"In {self.path}, {changed} changes from item to item. Resume it in one process.")
            self.journal.sync()
            (self.path / LAST).unlink()

    def commit(self, state: Snapshot, lines: Sequence[bytes]) -> None:
        self.journal.sync()
        facts = {"obstacle": _OBSTACLE, "earlier_lines": self.journal.count, "lines": [*map(bytes.decode, lines)]}
        Snapshot(facts | state.facts, state.tensors).write(self.path / LAST)
        self.journal.append(lines)

    def _take_up(self, path: Path) -> Snapshot:
        snapshot = read_snapshot(path)
        with understanding(path), blame(f"{self.path} can't be resumed"):
            if "lines" not in snapshot.facts:
                raise BadFormatError(f"its {LAST} isn't a pipeline's. Choose another folder.")
            lines = {key_of_line(line): line for line in map(str.encode, snapshot.facts["lines"])}
            expected, found = snapshot.facts["earlier_lines"] + len(lines), len(self.done | lines.keys())
            if found != expected and snapshot.facts["changed"]:
                raise BadFormatError(
                    f"its stages' state is that after {expected:,} items, but {LINES} has {found:,}. "
                    "Put that file back as it was, or choose another folder."
                )
        self.journal.append([line for key, line in lines.items() if key not in self.done])
        self.done.update(lines)
        return snapshot


@contextmanager
def opened(path: Path, resume: bool, identity: Identity, ranks: Ranks) -> Iterator[Folder]:
    with ExitStack() as stack:
        ranks.from_leader(lambda: stack.enter_context(_claimed(path, resume, identity, ranks)))
        journal = stack.enter_context(closing(FileJournal(path / LINES, is_shared=ranks.size > 1)))
        folder = Folder(path, journal)
        ranks.gathered(None)  # all have read the same lines before any adds one
        yield folder


@contextmanager
def _claimed(path: Path, resume: bool, identity: Identity, ranks: Ranks) -> Iterator[None]:
    with claimed(path):
        with writing_into(path):
            found = results_in(path)
            foreign = [name for name in found if name not in (LINES, LAST)]
            if foreign or (found and not resume):
                way_on = "" if foreign else f", or go on with that run: {spelt('resume=True', '--resume')}"
                raise VelesError(f"{path} holds another run's {(foreign or found)[0]}. Choose another folder{way_on}.")
            for name in (LAST, SETTINGS, STATUS):
                remove_drafts(path / name)
        if found and (path / SETTINGS).exists():
            identity.require_as_in(path / SETTINGS)
        else:
            identity.write(path / SETTINGS)
        if ranks.size > 1 and LAST in found:
            with closing(FileJournal(path / LINES, is_shared=False)) as journal:
                Folder(path, journal).drop_the_snapshot()
        yield
