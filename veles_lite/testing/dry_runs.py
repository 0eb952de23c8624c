"""What makes a workflow's run a trial: it writes no files, and a pipeline takes only a few items."""

import copy
import io
import itertools
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.flow.unit import Unit
from veles_lite.flow.variables import Variables
from veles_lite.flow.workflow import Workflow
from veles_lite.testing.inputs import in_precision_of
from veles_lite.testing.units import public_arrays
from veles_lite.trees import leaves_of
from veles_lite.units.pipelines.models import ModelStage
from veles_lite.units.pipelines.outlets import owned
from veles_lite.units.pipelines.pipeline import Pipeline
from veles_lite.units.pipelines.source import Source
from veles_lite.units.pipelines.stages import OnHost, Stage
from veles_lite.units.training.recorder import Recorder

_MOST_ITEMS = 30


class DryRuns:
    """All runs get the same items, which are read once, so a source may be endless or a camera."""

    def __init__(self, items: int) -> None:
        self._count = items
        self._read: dict[str, tuple[list[Any], list[Any]]] = {}

    @contextmanager
    def of(self, flow: Workflow, device: Device) -> Iterator[None]:
        """Enter it before the workflow is initialized."""
        with ExitStack() as stack:
            for unit in [flow, *flow.walk()]:
                if unit.THREADED:
                    unit.THREADED = False
                if isinstance(unit, Recorder):
                    unit.out, unit.resume, unit.tensorboard = None, False, False
                elif isinstance(unit, Pipeline):
                    unit.out, unit.resume, unit.console, unit.sink.write = None, False, None, lambda *_: None
                    self._replace_items(unit.source, device)
                    stack.enter_context(redirect_stdout(io.StringIO()))  # without a folder, it prints its lines
                elif isinstance(unit, ModelStage):
                    members = getattr(unit.model, "models", [unit.model])
                    unit.model = copy.deepcopy(unit.model, {id(member.device): device for member in members})
                elif isinstance(unit, Stage | OnHost):
                    for array in _arrays_named_by(unit.function):
                        stack.callback(array.hold, array.peek())
            yield

    def _replace_items(self, source: Source, device: Device) -> None:
        if source.path not in self._read:
            pairs = _samples(source, self._count)
            self._read[source.path] = [item for item, _ in pairs], [values for _, values in pairs]
        source.items, read = self._read[source.path]
        in_turn = itertools.cycle(in_precision_of(device, read))
        source.read, source.threads = lambda item: next(in_turn), 1


def _samples(source: Source, count: int) -> list[tuple[Any, Any]]:
    """The first items with their values. In a list, those of a new shape or type replace those that repeat one."""
    pairs: list[tuple[Any, Any]] = []
    forms: list[object] = []
    for item in itertools.islice(source.items, max(count, _MOST_ITEMS) if isinstance(source.items, Sized) else count):
        # Each is copied before the next is taken, since a generator may use its buffer again.
        values = owned(item if source.read is None else source.read(item))
        form = [(leaf.shape, leaf.dtype) for leaf in leaves_of(values) if hasattr(leaf, "dtype")]
        if len(pairs) == count:
            repeats = [place for place, own in enumerate(forms) if own in forms[:place]]
            if not repeats:
                break
            if form in forms:
                continue
            del pairs[repeats[-1]], forms[repeats[-1]]
        pairs.append((item, values))
        forms.append(form)
    return pairs


def _arrays_named_by(function: Any) -> list[Array]:
    """A stage may keep its state in a global or in its closure, which all the workflows then share."""
    leaves = leaves_of(Variables([function]).values())
    leaves += [array for leaf in leaves if isinstance(leaf, Unit) for array in public_arrays(leaf).values()]
    return [leaf for leaf in leaves if isinstance(leaf, Array) and leaf.allocated and leaf.elided is None]
