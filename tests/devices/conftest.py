"""These tests are about the drivers, so they run on each."""

import pytest

from tests.backends import EVERY_BACKEND, KERNEL_BACKENDS, open_backend


@pytest.fixture(params=EVERY_BACKEND)
def device(request):
    return open_backend(request.param)


@pytest.fixture(params=KERNEL_BACKENDS)
def kernel_device(request):
    return open_backend(request.param)
