"""Real servers in processes of their own, on loopback, and a real browser."""

import contextlib
import re
import shutil
import subprocess
import sys
import time

from playwright.sync_api import sync_playwright

from tests.backends import unavailable


@contextlib.contextmanager
def started(*arguments, until="Ready", may_fail=False):
    """Gives the process and its URL. Its errors would go to the log, which must stay free of tracebacks."""
    command = [sys.executable, "-m", "veles_lite", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            lines = []
            while not lines or not lines[-1].startswith(until):
                lines.append(process.stdout.readline())
                assert lines[-1], "".join(lines)
            process.log = "".join(lines)
            yield process, re.search(r"http://[\d.:]+", lines[-1])[0]
        finally:
            process.terminate()
            rest = process.communicate(timeout=90)[0]
            assert may_fail or "Traceback" not in rest, rest


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def browser_page(home):
    """It may load only what lies below `home`, and no script may fail or open a dialog."""
    if not (program := shutil.which("chromium")):
        unavailable("Debian's chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        page, trouble = browser.new_page(viewport={"width": 1000, "height": 700}), []
        page.on("pageerror", trouble.append)
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith((home, "data:")) or trouble.append(request.url))
        yield page
        assert trouble == []
