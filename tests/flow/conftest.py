from tests.devices.conftest import device, kernel_device  # noqa: F401
