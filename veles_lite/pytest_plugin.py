"""The fixture `veles_device`. pytest loads this file in every run, so it imports nothing until a test asks for that."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from veles_lite.devices.device import Device


def pytest_addoption(parser: pytest.Parser) -> None:
    help = "A device for the fixture veles_device, which fails if it doesn't work. By default, all that are listed."
    parser.addoption("--veles-device", action="append", metavar="DEVICE", help=help)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    if "veles_device" in metafunc.fixturenames and not any("veles_device" in str(mark.args[:1]) for mark in marks):
        names = metafunc.config.getoption("--veles-device") or _listed_devices()
        metafunc.parametrize("veles_device", names, indirect=True, scope="session")


@pytest.fixture(scope="session")
def veles_device(request: pytest.FixtureRequest) -> Device:
    """Each device of this machine in turn."""
    from veles_lite.errors import DeviceError
    from veles_lite.selection import open_device

    try:
        return open_device(request.param)
    except DeviceError as error:
        if request.config.getoption("--veles-device"):
            raise
        pytest.skip(str(error))


def _listed_devices() -> list[str]:
    from veles_lite.errors import DeviceError
    from veles_lite.selection import BACKENDS, list_candidates

    names: list[str] = []
    for backend in reversed(BACKENDS):
        try:
            candidates = list_candidates(backend)
        except DeviceError:
            continue
        numbers = [number for number, candidate in enumerate(candidates) if candidate.kind != "simulator"]
        names += [backend] if numbers == [0] else [f"{backend}:{number}" for number in numbers]
    return names
