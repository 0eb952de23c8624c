"""Sends `veles-lite serve` many requests from 32 clients, a third of them bad, and checks answers and memory."""

import argparse
import asyncio
import json
import re
import tempfile
import urllib.request
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.races.servers import ROUTE, our_server, request_for
from veles_lite.benchmark import NETS
from veles_lite.units import load_dataset, load_model

CLIENTS, ROOT = 32, Path(__file__).resolve().parents[1]


def soak(folder: Path, count: int) -> None:
    training = NETS["lenet"].training(load_dataset("fashion-mnist").train)
    training.fit(progress=False)
    training.save(model := folder / "lenet.safetensors")
    x, random = np.asarray(training.data.train.x[:64]), np.random.default_rng(0)
    expected, outcomes = load_model(model).predict(x), Counter()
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

    with our_server(model, ROOT) as url:
        for _ in range(5):
            asyncio.run(wave(url))
            metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
            memory = float(re.search(r"^process_resident_memory_bytes (.*)", metrics, re.MULTILINE)[1])
            print(f"{outcomes.total():,} requests, {memory / 1e6:.1f} MB", flush=True)
    print(*(f"{' '.join(outcome)}: {number:,}" for outcome, number in sorted(outcomes.items())), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", nargs="?", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), parser.parse_args().requests)


if __name__ == "__main__":
    main()
