"""The status page, and the server that gives it out."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from veles_lite.addresses import is_loopback, listening_on
from veles_lite.report import drawings
from veles_lite.report.templates import template
from veles_lite.watch.runs import Run, runs_in

_MOST_CURVES = 10
_PAGE = template(Path(__file__).with_name("watch.html.jinja"))
# It fetches itself again, and takes the new content. The server has escaped all text.
_SCRIPT = """
async function refresh() {
  try {
    const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
    const [now, next] = [document, page].map(one => one.querySelector("main"));
    if (now.innerHTML !== next.innerHTML && getSelection().isCollapsed) now.replaceWith(next);
    document.querySelector("#lost").hidden = true;
  } catch {
    document.querySelector("#lost").hidden = false;
  }
  setTimeout(refresh, 2000);
}
setTimeout(refresh, 2000);
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; img-src data:"


def render(runs: Sequence[Run], asked: str | None) -> str:
    """All the runs side by side, and below them the one `asked` for, or else the first that is running."""
    chosen = min(runs, key=lambda run: (run.name != asked, run.status.state != "running"), default=None)
    drawn = sorted(runs, key=lambda run: (run is not chosen, run.status.state != "running", run.best("loss") or 1e300))
    drawn = [run for run in runs if any(run is other for other in drawn[:_MOST_CURVES])]
    charts = []
    for figure in dict.fromkeys(figure for run in drawn for figure in run.curves):
        curves = {
            f"{split} run{place}": values
            for place, run in enumerate(drawn)
            for split, values in run.curves.get(figure, {}).items()
        }
        charts.append(drawings.chart(figure, curves, ".1%" if figure.endswith("accuracy") else "g"))
    names = dict.fromkeys(name for run in runs for name in run.status.settings)
    return _PAGE.render(
        runs=runs,
        chosen=chosen,
        colours={run.name: f"run{place}" for place, run in enumerate(drawn)},
        charts=charts,
        varied=[name for name in names if len({run.status.settings.get(name) for run in runs} - {None}) > 1],
        graph=chosen and drawings.graph(chosen.status.nodes, chosen.status.links),
        duration=_duration,
    )


def server_for(folders: Sequence[Path], host: str, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            url = urlsplit(self.path)
            # Or any website could read the page, through a name of its own that leads here.
            if is_loopback(host) and not is_loopback(self.headers.get("Host", "").rsplit(":", 1)[0].strip("[]")):
                self.send_error(HTTPStatus.MISDIRECTED_REQUEST, "Open it as localhost")
            elif url.path == "/":
                self._send("text/html", render(runs_in(folders), parse_qs(url.query).get("run", [""])[0]))
            elif url.path == "/refresh.js":
                self._send("text/javascript", _SCRIPT)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def _send(self, kind: str, text: str) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Security-Policy", _POLICY)
            self.send_header("Cache-Control", "no-store")
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(text.encode(errors="replace"))

        def log_message(self, format: str, *args: object) -> None:
            """A line every two seconds would say nothing."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with listening_on(host, port):
        return Server((host, port), Handler)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
