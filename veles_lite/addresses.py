"""Where the servers listen."""

import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager

from veles_lite.errors import VelesError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def listening_on(host: str, port: int) -> Iterator[None]:
    """Goes around binding a socket."""
    try:
        yield
    except OSError as error:
        raise VelesError(f"It can't listen on {url_of(host, port)}: {error.strerror}. Try another --port.") from None
