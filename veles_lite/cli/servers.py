"""The commands `serve` and `watch`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from veles_lite.cli.failures import reported
from veles_lite.cli.models import InputRange, OwnUnits, PrecisionOption, SampleShape, load_models
from veles_lite.cli.options import DeviceSpec, Threads, Tune
from veles_lite.errors import VelesError, extra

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
        for module in ("starlette", "uvicorn", "orjson", "prometheus_client", "python_multipart"):
            extra(module, "serve")
        from veles_lite.serving import server

        names = name or [*map(_name_of, models)]
        if len({*names}) != len(names) or len(names) != len(models):
            raise VelesError(f"Each model needs a --name of its own, and these are {', '.join(names)}.")
        for odd in (odd for odd in names if not re.fullmatch(_NAME, odd)):
            raise VelesError(f"A name may have letters, digits, _, . and -, unlike {odd!r}.")
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise VelesError("The token must be ASCII without spaces, and not empty.")
        opened = open_device(device, threads=threads, tune=tune)
        loaded = [load_models([model], opened, workflow, shape, input_range, precision, batch_size) for model in models]
        server.serve(dict(zip(names, loaded, strict=True)), host, port, token)  # type: ignore[arg-type]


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
