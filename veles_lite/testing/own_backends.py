"""Units that call the driver themselves. They make no launch that could be sent away, so the whole check is."""

import io
import logging
import pickle
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import cloudpickle
from zope.interface import classImplements, implementedBy
from zope.interface.declarations import Implements

from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import VelesError
from veles_lite.flow.accelerated import AcceleratedUnit
from veles_lite.flow.kernel_unit import KernelUnit, overrides
from veles_lite.flow.traced import CompiledUnit
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.sanitizer.isolation import Worker
from veles_lite.sanitizer.worker import Watch

_LOG = logging.getLogger("veles_lite.run")
_WATCHES: list[Watch] = []
"""There is one in the other process."""


def calling_the_driver(unit: Unit) -> list[Unit]:
    """The unit, or those in it, whose backends are written by hand."""
    if isinstance(unit, Workflow):
        return [own for member in unit.units for own in calling_the_driver(member)]
    if not isinstance(unit, AcceleratedUnit) or unit.force_numpy:
        return []
    base = CompiledUnit if isinstance(unit, CompiledUnit) else KernelUnit
    return [unit] if not isinstance(unit, KernelUnit) or overrides(unit, base, "ocl_run", "cuda_run") else []


def watched(unit: Unit) -> AbstractContextManager[None]:
    """Goes around a firing and the wait for it, so that a crash or a hang names the unit."""
    return _WATCHES[0].running(f"{unit}: its own backend") if _WATCHES else nullcontext()


def in_another_process(check: Callable[[KernelDevice], Any], device: KernelDevice, name: str, timeout: float) -> Any:
    """What the check gives. One that holds what can't be sent, such as an open context, runs here."""
    try:
        _Pickler(pickled := io.BytesIO()).dump(check)
        worker = Worker(device)  # a new one, since a module may have been edited
        try:
            return worker.run(pickle.dumps(partial(_run, pickled.getvalue(), device.target)), name, timeout)
        finally:
            worker.stop()
    except (pickle.PickleError, TypeError) as error:
        _LOG.warning("%s can't be sent to another process (%s), so a crash would end this one.", name, error)
    return check(device)


def _run(pickled: bytes, target: Target, device: KernelDevice, watch: Watch) -> Any:
    try:
        check = pickle.loads(pickled)
    except Exception as error:
        raise pickle.UnpicklingError(str(error)) from None
    _WATCHES.append(watch)
    device.target = target
    try:
        return check(device)
    except VelesError:
        raise
    except Exception:  # a driver's own errors can't be pickled
        raise VelesError(f"the check has raised:\n{traceback.format_exc()}") from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, item: object) -> Any:
        """A class that is sent by value would arrive without its interfaces, which zope looks up by the class."""
        if isinstance(item, Implements) and item.inherit is not None:
            return _implementing, (item.inherit, tuple(item.declared))
        return super().reducer_override(item)


def _implementing(kind: type, interfaces: tuple[Any, ...]) -> object:
    classImplements(kind, *interfaces)  # type: ignore[misc]
    return implementedBy(kind)  # type: ignore[no-untyped-call]
