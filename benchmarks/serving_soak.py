"""Sends `veles-lite serve` many requests from 32 clients, a third of them bad, and checks answers and memory.

Meanwhile, two more clients keep a second model busy with the longest sequences, and one asks for the server's health.
"""

import argparse
import asyncio
import json
import re
import tempfile
import time
import urllib.request
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.races.servers import ROUTE, request_for, server
from veles_lite import units as u
from veles_lite.benchmark import NETS
from veles_lite.serving import limits

CLIENTS, ROOT = 32, Path(__file__).resolve().parents[1]
HEALTH = "health", "GET /v2/health/live"
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def soak(folder: Path, count: int) -> None:
    training = NETS["lenet"].training(u.load_dataset("fashion-mnist").train)
    training.fit(progress=False)
    training.save(model := folder / "lenet.safetensors")
    words = u.Dataset((u.Sequences([np.arange(3 + n % 6) for n in range(20)]), np.arange(20) % 2))
    layers = [u.Embedding(9, 64), u.MultiHeadAttention(2), u.GlobalAvgPooling(), u.FullyConnected(2)]
    (attending := u.Training(words, layers, u.SoftmaxCrossEntropy())).initialize()
    attending.save(busy := folder / "busy.safetensors")
    x, random = np.asarray(training.data.train.x[:64]), np.random.default_rng(0)
    expected, outcomes = u.load_model(model).predict(x), Counter()
    good = [(rows, *request_for(x[rows], n % 4 > 0)) for n in range(60) for rows in [slice(n, n + 1 + n % 3)]]
    bad = [request_for(one, True) for one in (x[:1] * np.nan, x[:1, 1:], x[:1] * np.float32(3e38))]

    seconds = defaultdict(list)

    async def ask(streams: Streams, name: str, line: str, body: bytes, headers: dict[str, int]) -> tuple[str, dict]:
        (reader, writer), start = streams, time.perf_counter()
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | {"Content-Length": len(body)}).items())
        writer.write(f"{line} HTTP/1.1\r\nHost: localhost\r\n{lines}\r\n".encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        answer = json.loads(await reader.readexactly(int(re.search(r"content-length: (\d+)", head)[1])))
        seconds[name].append(time.perf_counter() - start)
        return head.split()[1], answer

    async def again_and_again(url: str, name: str, line: str, body: bytes = b"", headers: dict | None = None) -> None:
        streams = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        with closing(streams[1]):
            while True:
                outcomes[name, (await ask(streams, name, line, body, headers or {}))[0]] += 1
                await asyncio.sleep(0.01)

    async def client(url: str, requests: int) -> None:
        streams = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
        for _ in range(requests):
            (rows, body, headers), kind = good[random.integers(len(good))], random.integers(9)
            if kind < 3:
                cut, (other, its_headers) = random.integers(len(body)), bad[random.integers(len(bad))]
                body, headers = [(body[:cut], headers), (random.bytes(99), {}), (other, its_headers)][kind]
            status, answer = await ask(streams, "small", f"POST {ROUTE}", body, headers)
            right = (
                "error" in answer
                if kind < 3
                else np.allclose(answer["outputs"][0]["data"], expected[rows].ravel(), atol=1e-5)
            )
            outcomes["bad" if kind < 3 else "good", status, "right" if right else "WRONG"] += 1
        streams[1].close()

    async def wave(url: str) -> None:
        long = "long", "POST /v2/models/busy/infer", *request_for(np.ones((4, limits.STEPS), np.float32), True)
        others = [asyncio.create_task(again_and_again(url, *own)) for own in (long, long, HEALTH)]
        await asyncio.gather(*(client(url, count // (5 * CLIENTS)) for _ in range(CLIENTS)))
        for other in others:
            other.cancel()

    arguments = model, busy, "--name", "m", "--name", "busy", "--port", 0
    with server("-m", "veles_lite", "serve", *arguments, checkout=ROOT) as url:
        for _ in range(5):
            asyncio.run(wave(url))
            metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
            memory = float(re.search(r"^process_resident_memory_bytes (.*)", metrics, re.MULTILINE)[1])
            print(f"{outcomes.total():,} requests, {memory / 1e6:.1f} MB", flush=True)
    print(*(f"{' '.join(outcome)}: {number:,}" for outcome, number in sorted(outcomes.items())), sep="\n")
    for name, own in seconds.items():
        print(
            f"{name}: median, 99th percentile and longest:", np.round(1000 * np.percentile(own, [50, 99, 100]), 1), "ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", nargs="?", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), parser.parse_args().requests)


if __name__ == "__main__":
    main()
