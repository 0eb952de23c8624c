"""Tests of the stand-in's PTX interpreter. Those of results also run on a real GPU, and so check what they expect."""

from dataclasses import replace

import numpy as np

from tests.backends import open_backend


def run(source, name, *arrays, blocks=1, threads=32, shared=0):
    """Launches the kernel on copies of the arrays, and returns the last one."""
    device = open_backend("cuda")
    kernel = replace(device.kernel(source, name), dynamic_local_bytes=shared)
    buffers, result = [device.constant_buffer(array) for array in arrays], np.empty_like(arrays[-1])
    device.submit((device.bind(kernel, buffers, blocks, threads),))
    device.download(buffers[-1], result)
    return result
