"""The short selftest that a driver passes once, before its first use."""

import functools
import hashlib
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import Context
from pathlib import Path
from typing import TYPE_CHECKING

import veles_lite
from veles_lite.devices.device import DriverFaultError, KernelDevice, NoRoomError
from veles_lite.errors import DeviceError, MismatchError, VelesError
from veles_lite.trust.verdicts import Verdict

if TYPE_CHECKING:
    from veles_lite.sanitizer.worker import Watch

# Parity cases with the main kinds of kernels, in shapes that drivers have got wrong.
CASES = ("Loader, bytes and labels", "Conv, depthwise", "FullyConnected, ragged", "FusedLayers, 5×5, pool")
_LOG = logging.getLogger("veles_lite.run")


def require_selftest(device: KernelDevice, *, retry: bool = False) -> None:
    """With `retry`, it runs whatever the cache says."""
    verdict = Verdict(device, f"{CASES} {veles_lite.__version__} {digest_of_kernels()}")
    if not retry and verdict.find() == b"passed":
        return
    if retry:
        verdict.store(b"withdrawn")
    with verdict.remembering_a_fault(retry=retry):
        _LOG.info("Testing %s before its first use.", device)
        if failure := _failure(device):
            raise DriverFaultError(
                f"It fails the selftest: {' '.join(failure.split())} "
                "If the driver has been updated or mended, `veles-lite devices` tries it again."
            )
    verdict.store(b"passed")


def _failure(device: KernelDevice) -> str | None:
    from veles_lite.trust.child import in_a_child  # a warm start needs none

    try:
        return in_a_child(device, functools.partial(_run_cases, CASES))
    except MismatchError as error:
        return str(error)
    except DeviceError:
        return Context().run(_run_cases, CASES, device, None)  # outside any trace that is opening the device


def _run_cases(names: Sequence[str], device: KernelDevice, watch: "Watch | None") -> str | None:
    from veles_lite.parity.cases import case_named

    for name in names:
        try:
            with watch.running(f"the case {name!r}") if watch else nullcontext():
                case_named(name).check(device)
        except NoRoomError:
            raise
        except VelesError as error:
            return str(error)
    return None


@functools.cache
def digest_of_kernels() -> str:
    root, digest = Path(veles_lite.__path__[-1]), hashlib.sha256()
    for file in sorted([*(root / "ocl").rglob("*.cl"), *(root / "cuda").rglob("*.cuh")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()
