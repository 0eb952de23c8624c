"""A processor's AMX is used only after it has matched the plain kernels, in a process that may crash."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import veles_lite
from veles_lite.devices.device import DriverFaultError, KernelDevice, Target
from veles_lite.errors import DeviceError, MismatchError
from veles_lite.locks import Lock
from veles_lite.trust.selftest import digest_of_kernels
from veles_lite.trust.verdicts import Verdict

if TYPE_CHECKING:
    from veles_lite.sanitizer.worker import Watch

_LOG = logging.getLogger("veles_lite.run")
_TURNS = Lock()


def offer_amx(device: KernelDevice) -> None:
    """Unless the cache knows that it works, its trial waits for the first product that could use it."""
    if _verdict(device).find() == b"passed":
        device.target = with_amx(device.target)
    else:
        device.pending_trial = _try_amx


def with_amx(target: Target) -> Target:
    return replace(target, has_amx=True, sums_pairs=False, dot_types=target.dot_types | {"bfloat16", "uint8"})


def _try_amx(device: KernelDevice) -> None:
    with _TURNS:
        if device.pending_trial is None:
            return
        try:
            _require_a_match(device)
            device.target = with_amx(device.target)
        except DeviceError as error:
            _LOG.warning("%s won't use its AMX, so bfloat16 and int8 are slower than they could be: %s", device, error)
        device.pending_trial = None


def _require_a_match(device: KernelDevice) -> None:
    from veles_lite.trust.child import in_a_child  # a warm start needs none

    with (verdict := _verdict(device)).remembering_a_fault(retry=False):
        _LOG.info("Testing the AMX of %s before its first use.", device)
        try:
            in_a_child(device, _compare)
        except MismatchError as error:
            raise DriverFaultError(" ".join(str(error).split())) from None
    verdict.store(b"passed")


def _compare(device: KernelDevice, watch: "Watch") -> None:
    from veles_lite.parity.words import compare_products

    with watch.running("its trial"):
        compare_products(device, with_amx(device.target))


def _verdict(device: KernelDevice) -> Verdict:
    return Verdict(device, f"AMX {veles_lite.__version__} {digest_of_kernels()}")
