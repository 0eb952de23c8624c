"""`veles-lite serve` on loopback, under the load generator wrk. A time is that from one answer to the next."""

import json
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Timed, UnavailableError, Way, peer, race, require
from benchmarks.races.servers import ROUTE, our_server, request_for, server
from benchmarks.races.small_nets import NETS, SmallNet
from veles_lite.units import load_model

_LOAD_SECONDS, _PAUSE_SECONDS = 0.3, 0.1
Request = tuple[bytes, dict[str, int]]


def _loading(url: str, request: Request, clients: int, mode: str = "") -> Way:
    body, headers = request
    lines = ['wrk.method = "POST"', 'wrk.body = "' + "".join(f"\\{byte:03}" for byte in body) + '"']
    lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
    Path("request.lua").write_text("\n".join(lines))

    def load() -> Timed:
        command = ["wrk", "-t1", f"-c{clients}", "-s", "request.lua", url + ROUTE]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            time.sleep(_LOAD_SECONDS)
            wrk.send_signal(signal.SIGINT)  # its own limit counts whole seconds
            output, _ = wrk.communicate()
        if wrk.returncode or "Non-2xx" in output or "Socket errors" in output:
            raise RuntimeError(f"Requests failed:\n{output}")
        return Timed(None, 1 / float(re.search(r"Requests/sec:\s*(\S+)", output)[1]))

    def answer() -> list[float]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(url + ROUTE, body, headers)) as response:
            return json.load(response)["outputs"][0]["data"]

    # The threads of the last turn's server spin for a while, in a process of their own.
    return Way(load, mode, answer, before=partial(time.sleep, _PAUSE_SECONDS))


@peer("onnxruntime", "onnxruntime")
def bare_server(draw: Draw, file: Path, request: Request, clients: int) -> Iterator[Way]:
    for threads in peers.THREADS:
        url = draw.cleanup.enter_context(server(Path(__file__).parents[1] / "serving_peer.py", file, threads))
        yield _loading(url, request, clients, peers.mode_of(threads, "behind Starlette"))


def _lineup(draw: Draw, kind: str, tensors: str, clients: int) -> Lineup:
    require("onnx", "starlette", "uvicorn", "orjson")
    if not shutil.which("wrk"):
        raise UnavailableError("It needs the program wrk.")
    net, exported = SmallNet(draw, kind), Path("served.onnx")
    load_model(snapshot := net.snapshot(), "numpy").export(exported)
    request = request_for(net.samples(1), tensors == "binary")
    ours = _loading(draw.cleanup.enter_context(our_server(snapshot, draw.options.checkout)), request, clients)
    return Lineup(str(net), ours, [bare_server(draw, exported, request, clients)])


@race(net=NETS, tensors=["binary", "json"])
def many_clients(draw: Draw, net: str, tensors: str) -> Lineup:
    return _lineup(draw, net, tensors, clients=32)


@race()
def one_client(draw: Draw) -> Lineup:
    return _lineup(draw, "mlp", "json", clients=1)
