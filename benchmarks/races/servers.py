"""Servers on loopback, and requests in the Open Inference Protocol."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

ROUTE = "/v2/models/m/infer"


@contextlib.contextmanager
def server(*arguments: object, checkout: Path | None = None) -> Iterator[str]:
    """Starts Python, and gives the URL that it announces."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(checkout or "")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            if not (ready := next((line for line in process.stdout if line.startswith("Ready")), None)):
                raise RuntimeError(f"The server ended with the status {process.wait()} before it was ready.")
            yield ready.split()[-1]
        finally:
            process.terminate()


def our_server(model: Path | str, checkout: Path | None = None) -> contextlib.AbstractContextManager[str]:
    return server("-m", "veles_lite", "serve", model, "--name", "m", "--port", 0, checkout=checkout)


def request_for(x: np.ndarray, binary: bool) -> tuple[bytes, dict[str, int]]:
    """Its body and its headers."""
    tensor = {"name": "input", "datatype": "FP32", "shape": x.shape}
    if not binary:
        return json.dumps({"inputs": [tensor | {"data": x.ravel().astype(float).round(6).tolist()}]}).encode(), {}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]}).encode()
    return header + x.tobytes(), {"Inference-Header-Content-Length": len(header)}
