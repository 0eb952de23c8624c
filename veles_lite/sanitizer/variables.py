"""Finds variables that are read before they are set. Trials can't: such a one is often 0, by luck."""

import json
from contextlib import suppress

from veles_lite.devices import cache
from veles_lite.devices.device import Target
from veles_lite.errors import DeviceError
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.source import kernel_source


def unset_variables(launch: Launch, target: Target) -> list[list[str]]:
    """Each with its file and its line. The cpu device's compiler tells, for any device, if it can read the kernel."""
    with suppress(ImportError, DeviceError):
        from veles_lite.devices.cpu.toolchain import host_toolchain  # some systems have none

        toolchain, source = host_toolchain(), kernel_source(launch, "cpu", target)
        key = f"unset variables\n{toolchain.version}\n{source}"
        found = cache.fetch(key, lambda: json.dumps(toolchain.unset_variables(source)).encode(), cheap=True)
        return [*json.loads(found)]
    return []
