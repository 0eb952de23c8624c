"""Listening, compiling meanwhile, and ending well."""

import logging
import socket
import threading
from collections.abc import Mapping, Sequence

import uvicorn

from veles_lite.addresses import is_loopback, listening_on, url_of
from veles_lite.errors import blame
from veles_lite.models.model import Model
from veles_lite.serving.app import application
from veles_lite.serving.served import Served

_SECONDS_TO_FINISH = 60


def served_as(name: str, model: Model) -> Served:
    if not hasattr(model, "session"):
        return Served(name, model)
    from veles_lite.serving.served_onnx import ServedOnnx

    return ServedOnnx(name, model)  # type: ignore[arg-type]


def serve(models: Mapping[str, Model], host: str, port: int, token: str | None) -> None:
    """Until SIGINT or SIGTERM, after which open requests are still answered."""
    served, failures = [served_as(name, model) for name, model in models.items()], list[Exception]()
    with listening_on(host, port):
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    url = url_of(host, listener.getsockname()[1])
    if not (token or is_loopback(host)):
        logging.getLogger("veles_lite.run").warning("Anyone who reaches %s can use it. Set VELES_LITE_TOKEN.", url)
    config = uvicorn.Config(
        application(served, token), ws="none", lifespan="off", log_level="error", access_log=False,
        proxy_headers=False, server_header=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )  # fmt: skip
    server = uvicorn.Server(config)

    def warm_up(each: Sequence[Served]) -> None:
        try:
            for one in each:
                with blame(one.name):
                    one.warm_up()
            print(f"Ready: {', '.join(models)} on {url}", flush=True)
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    print(f"Listening on {url}, and compiling kernels", flush=True)
    threading.Thread(target=warm_up, args=[served], name="veles-lite-warm-up", daemon=True).start()
    server.run([listener])
    for failure in failures:
        raise failure
