"""`veles-lite serve` on loopback, under the load generator wrk. A time is that from one answer to the next."""

import json
import re
import shutil
import signal
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.races import peers
from benchmarks.races.model_files import MINILM, available, from_the_hub, minilm_fused, sentences
from benchmarks.races.race import Draw, Lineup, Target, Timed, UnavailableError, Way, peer, race, require
from benchmarks.races.servers import ROUTE, our_server, request_for, server
from benchmarks.races.small_nets import NETS, SmallNet
from veles_lite.units import load_model

Request = tuple[bytes, dict[str, int]]
_SCRIPT = """
local requests, place = {}, 0
function init()
  for _, body in ipairs({%s}) do table.insert(requests, wrk.format("POST", nil, {%s}, body)) end
end
function request()
  place = place %% #requests + 1
  return requests[place]
end
function done(_, latency) print("99th percentile: " .. latency:percentile(99)) end
"""


@dataclass(frozen=True)
class Load:
    requests: Sequence[Request]
    """They are sent in turn, and have the same headers."""
    clients: int
    seconds: float = 0.3

    def on(self, url: str, mode: str = "") -> Way:
        (body, headers), slowest = self.requests[0], list[float]()
        bodies = ('"' + "".join(f"\\{byte:03}" for byte in body) + '"' for body, _ in self.requests)
        fields = (f'["{name}"] = "{value}"' for name, value in headers.items())
        Path("requests.lua").write_text(_SCRIPT % (",".join(bodies), ",".join(fields)))

        def load() -> Timed:
            command = ["wrk", "-t1", f"-c{self.clients}", "-s", "requests.lua", url + ROUTE]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
                time.sleep(self.seconds)
                wrk.send_signal(signal.SIGINT)  # its own limit counts whole seconds
                output, _ = wrk.communicate()
            if wrk.returncode or "Non-2xx" in output or "Socket errors" in output:
                raise RuntimeError(f"Requests failed:\n{output}")
            slowest.append(float(re.search(r"99th percentile: (\S+)", output)[1]) / 1000)
            note = f"99% within {statistics.median(slowest):.3g} ms"
            return Timed(None, 1 / float(re.search(r"Requests/sec:\s*(\S+)", output)[1]), note=note)

        def answer() -> list[float]:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(urllib.request.Request(url + ROUTE, body, headers)) as response:
                return json.load(response)["outputs"][0]["data"]

        # The last turn's server finishes its queue, and its threads spin for a while.
        return Way(load, mode, answer, before=partial(time.sleep, min(self.seconds / 3, 0.3)))


@peer("onnxruntime", "onnxruntime")
def bare_server(draw: Draw, load: Load, *files: Path) -> Iterator[Way]:
    for threads in peers.THREADS:
        url = draw.cleanup.enter_context(server(Path(__file__).parents[1] / "serving_peer.py", threads, *files))
        yield load.on(url, peers.mode_of(threads, "behind Starlette"))


def _ours(draw: Draw, model: Path | str, load: Load) -> Way:
    require("starlette", "uvicorn", "orjson")
    if not shutil.which("wrk"):
        raise UnavailableError("It needs the program wrk.")
    return load.on(draw.cleanup.enter_context(our_server(model, draw.options.checkout)))


def _small_net(draw: Draw, kind: str, tensors: str, clients: int, file: str = "snapshot") -> Lineup:
    require("onnx")
    net, exported = SmallNet(draw, kind), Path("served.onnx")
    load_model(snapshot := net.snapshot(), "numpy").export(exported)
    load = Load([request_for(net.samples(1), tensors == "binary")], clients)
    ours = _ours(draw, snapshot if file == "snapshot" else exported, load)
    return Lineup(str(net), ours, [bare_server(draw, load, exported)])


@race(Target(1.5), net=NETS, tensors=["binary", "json"])
def many_clients(draw: Draw, net: str, tensors: str) -> Lineup:
    return _small_net(draw, net, tensors, clients=32)


@race(Target(1.5))
def onnx_file(draw: Draw) -> Lineup:
    return _small_net(draw, "mlp", "json", clients=32, file="onnx")


@race()
def one_client(draw: Draw) -> Lineup:
    return _small_net(draw, "mlp", "json", clients=1)


@race(Target(1.5))
def minilm(draw: Draw) -> Lineup:
    texts = [str(text) for text in draw.random.choice(sentences(), 256)]
    tensors = ({"name": "text", "datatype": "BYTES", "shape": [1], "data": [text]} for text in texts)
    load = Load([(json.dumps({"inputs": [tensor]}).encode(), {}) for tensor in tensors], clients=32, seconds=1.5)
    job = f"Sentences of {min(map(len, texts))} to {max(map(len, texts))} characters"
    rival = bare_server(draw, load, minilm_fused(), from_the_hub(MINILM, "tokenizer.json"))
    return Lineup(job, _ours(draw, available(MINILM), load), [rival])
