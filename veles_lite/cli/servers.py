"""The commands `serve` and `watch`."""

from __future__ import annotations

import re
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from veles_lite.cli.failures import reported, show_warnings
from veles_lite.cli.models import InputRange, OwnUnits, PrecisionOption, SampleShape, load_models
from veles_lite.cli.options import DeviceSpec, Threads, Tune
from veles_lite.errors import VelesError, extra
from veles_lite.serving import limits

if TYPE_CHECKING:
    from socket import socket

Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")]
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"


def serve(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Snapshots, .onnx files or pretrained names.")
    ],
    name: Annotated[list[str] | None, typer.Option(help="One for each model. By default, from its path.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token: Annotated[str | None, typer.Option(envvar="VELES_LITE_TOKEN", help="A bearer token to demand.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=128, help="The most samples that run at once.")] = 32,
    max_steps: Annotated[int, typer.Option(min=1, help="The longest sequence to take.")] = limits.STEPS,
    timeout: Annotated[
        float, typer.Option(min=1, help="The seconds that a model may leave a request waiting.")
    ] = limits.WAIT_SECONDS,
    device: DeviceSpec = "auto",
    workflow: OwnUnits = None,
    shape: SampleShape = None,
    input_range: InputRange = None,
    precision: PrecisionOption = None,
    threads: Threads = None,
    tune: Tune = True,
) -> None:
    """Serve models over HTTP: POST /predict, and the Open Inference Protocol."""
    from veles_lite.selection import open_device

    with reported():
        for module in ("httptools", "orjson", "prometheus_client", "python_multipart"):
            extra(module, "serve")
        from veles_lite.serving import server

        names = name or [*map(_name_of, models)]
        if len({*names}) != len(names) or len(names) != len(models):
            raise VelesError(f"Each model needs a --name of its own, and these are {', '.join(names)}.")
        for odd in (odd for odd in names if not re.fullmatch(_NAME, odd)):
            raise VelesError(f"A name may have letters, digits, _, . and -, unlike {odd!r}.")
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise VelesError("The token must be ASCII without spaces, and not empty.")
        opening = partial(open_device, device, threads=threads, tune=tune)
        loading = partial(
            load_models, workflow=workflow, shape=shape, input_range=input_range, precision=precision,
            batch_size=batch_size,
        )  # fmt: skip
        works = {
            own: partial(_serve_one, own, partial(loading, [model]), opening, max_steps)
            for own, model in zip(names, models, strict=True)
        }
        server.serve(works, host, port, token, timeout)


def _serve_one(name: str, load: Callable[..., Any], opening: Callable[[], Any], max_steps: int, server: socket) -> None:
    """In the model's own process. A signal may go to the whole group, and the server ends this one in its own time."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    from veles_lite.serving import worker

    show_warnings()
    try:
        with reported():
            worker.work(worker.served_as(name, load(opening()), max_steps), server)
    except typer.Exit as end:
        sys.exit(end.exit_code)


def watch(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Of runs, of searches, or above those.")],
    host: Host = "127.0.0.1",
    port: Port = 8001,
) -> None:
    """Show runs live, on a page that only reads their folders."""
    from veles_lite.addresses import url_of
    from veles_lite.watch.page import server_for

    with reported():
        for folder in (folder for folder in folders if folder.is_file()):
            raise VelesError(f"{folder} is a file. Name the folder of a run.")
        with server_for([folder.expanduser().resolve() for folder in folders], host, port) as server:
            print(f"Watching on {url_of(host, server.server_port)}", flush=True)
            server.serve_forever()


def _name_of(model: str) -> str:
    """A run's snapshot goes by its folder."""
    path = Path(model).expanduser().resolve()
    name = path.stem if path.suffix.lower() in (".safetensors", ".onnx") else path.name
    name = path.parent.name if name in ("best", "last", "model") else name
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.") or "model"
