"""`veles-lite serve` on loopback with 32 clients: its speed beside onnxruntime, or with --soak its soundness.

The speed takes the program wrk.
"""

import argparse
import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.turns import in_turns
from veles_lite.benchmark import NETS
from veles_lite.units import load_dataset, load_model

CLIENTS, ROUTE = 32, "/v2/models/m/infer"


@contextlib.contextmanager
def server(*arguments):
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Ready")).split()[-1]
        finally:
            process.terminate()


def ours(model: Path, *options: str):
    return server("-m", "veles_lite", "serve", model, "--name", "m", "--port", 0, *options)


def saved(net: str, folder: Path) -> np.ndarray:
    """Gives some samples."""
    training = NETS[net].training(load_dataset("fashion-mnist").train)
    training.fit(progress=False)
    training.save(folder / f"{net}.safetensors")
    training.as_model().export(folder / f"{net}.onnx")
    x = np.asarray(training.data.train.x[:64])
    return np.float32(x / 255 if x.dtype == np.uint8 else x)


def request_for(x: np.ndarray, binary: bool) -> tuple[bytes, dict[str, int]]:
    tensor = {"name": "input", "datatype": "FP32", "shape": x.shape}
    tensor |= (
        {"parameters": {"binary_data_size": x.nbytes}}
        if binary
        else {"data": x.ravel().astype(float).round(6).tolist()}
    )
    header = json.dumps({"inputs": [tensor]}).encode()
    return (header + x.tobytes(), {"Inference-Header-Content-Length": len(header)}) if binary else (header, {})


def rate(url: str, script: Path, seconds: int) -> float:
    command = ["wrk", "-t1", f"-c{CLIENTS}", f"-d{seconds}s", "-s", script, url + ROUTE]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in output and "Socket errors" not in output, output
    return float(re.search(r"Requests/sec:\s*(\S+)", output)[1])


def compare(net: str, folder: Path, turns: int, seconds: int) -> None:
    x, peer = (
        saved(net, folder)[:1],
        partial(server, Path(__file__).with_name("serving_peer.py"), folder / f"{net}.onnx"),
    )
    with contextlib.ExitStack() as stack:
        servers = {"ours": ours(folder / f"{net}.safetensors")}
        servers |= {f"{mode}, {n} threads": peer(mode, n) for mode, n in [("inline", 1), ("inline", 2), ("pool", 1)]}
        urls = {name: stack.enter_context(one) for name, one in servers.items()}
        for binary in (True, False):
            body, headers = request_for(x, binary)
            answers = (
                urllib.request.urlopen(urllib.request.Request(url + ROUTE, body, headers)) for url in urls.values()
            )
            first, *others = (json.load(answer)["outputs"][0]["data"] for answer in answers)
            assert np.allclose(others, first, atol=1e-4)
            lines = ['wrk.method = "POST"', 'wrk.body = "' + "".join(f"\\{byte:03}" for byte in body) + '"']
            lines += [f'wrk.headers["{name}"] = "{value}"' for name, value in headers.items()]
            (script := folder / "request.lua").write_text("\n".join(lines))
            rates = in_turns({name: partial(rate, url, script, seconds) for name, url in urls.items()}, turns)
            medians = {name: statistics.median(own) for name, own in rates.items()}
            own, best = medians.pop("ours"), max(medians, key=medians.get)
            cells = f"`{net}`", "binary" if binary else "JSON", f"{own:,.0f}", f"{medians[best]:,.0f}", best
            print(f"| {' | '.join(cells)} | {own / medians[best]:.2f}× |", flush=True)


def soak(folder: Path, count: int) -> None:
    """A third of the requests are bad. Each good one's answer is checked."""
    x, random = saved("lenet", folder), np.random.default_rng(0)
    expected, outcomes = load_model(folder / "lenet.safetensors").predict(x), Counter()
    good = [(rows, *request_for(x[rows], n % 4 > 0)) for n in range(60) for rows in [slice(n, n + 1 + n % 3)]]
    bad = [request_for(one, True) for one in (x[:1] * np.nan, x[:1, 1:], x[:1] * np.float32(3e38))]

    async def client(url: str, requests: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        for _ in range(requests):
            (rows, body, headers), kind = good[random.integers(len(good))], random.integers(9)
            if kind < 3:
                cut, (other, its_headers) = random.integers(len(body)), bad[random.integers(len(bad))]
                body, headers = [(body[:cut], headers), (random.bytes(99), {}), (other, its_headers)][kind]
            lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": len(body)}).items())
            writer.write(f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode() + body)
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            answer = json.loads(await reader.readexactly(int(re.search(r"content-length: (\d+)", head)[1])))
            right = (
                "error" in answer
                if kind < 3
                else np.allclose(answer["outputs"][0]["data"], expected[rows].ravel(), atol=1e-5)
            )
            outcomes["bad" if kind < 3 else "good", head.split()[1], "right" if right else "WRONG"] += 1
        writer.close()

    async def wave(url: str) -> None:
        await asyncio.gather(*(client(url, count // (5 * CLIENTS)) for _ in range(CLIENTS)))

    with ours(folder / "lenet.safetensors") as url:
        for _ in range(5):
            asyncio.run(wave(url))
            metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
            memory = float(re.search(r"^process_resident_memory_bytes (.*)", metrics, re.MULTILINE)[1])
            print(f"{outcomes.total():,} requests, {memory / 1e6:.1f} MB", flush=True)
    print(*(f"{' '.join(outcome)}: {number:,}" for outcome, number in sorted(outcomes.items())), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=["cnn", "lenet"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.soak:
            return soak(Path(folder), options.soak)
        print("| Net | Tensors | veles-lite | onnxruntime | Its best mode | Ratio |\n" + "|---" * 6 + "|")
        for net in options.nets:
            compare(net, Path(folder), options.turns, options.seconds)


if __name__ == "__main__":
    main()
