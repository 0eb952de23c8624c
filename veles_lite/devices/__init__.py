"""Devices allocate, copy, compile, launch and synchronize. They know no unit."""
