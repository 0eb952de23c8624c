"""A real server with a model that hangs, dies or works for nobody, beside one that must go on."""

import http.client
import json
import os
import runpy
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest

from tests.serving.servers import started, until
from veles_lite import units as u

MOODY = '''
import os
import time
from pathlib import Path

from veles_lite.units import Layer


class Moody(Layer):
    """It notes each input from 2 up. At 2 it waits for a file, and at 3 it ends its process."""

    def output_shape(self, shape):
        return shape

    def numpy_forward(self, x):
        folder = Path(__file__).parent
        if (mood := int(x.max())) > 1:
            (folder / f"saw {mood}").touch()
        while mood == 2 and not (folder / "go on").exists():
            time.sleep(0.01)
        if mood == 3:
            os._exit(1)
        if mood == 4:
            raise ZeroDivisionError("a secret")
        return x
'''


@pytest.fixture
def site(tmp_path, request):
    (file := tmp_path / "moody.py").write_text(MOODY)
    for name, layer in {"moody": runpy.run_path(str(file))["Moody"](), "calm": u.Relu()}.items():
        training = u.Training(u.Dataset(np.float32([[0], [1]] * 5)), [layer, u.FullyConnected(1)], u.MeanSquaredError())
        training.initialize("numpy")
        training.save(tmp_path / f"{name}.safetensors")
    options = "--workflow", file, "--device", "numpy", "--timeout", getattr(request, "param", 600)
    with (
        started("serve", *tmp_path.glob("*.safetensors"), *options, may_fail=True) as (process, url),
        httpx.Client(base_url=url, timeout=60) as client,
    ):

        def ask(model, value):
            return client.post(f"/predict?model={model}", json={"inputs": [[value]]})

        def send(value):
            connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
            body = json.dumps({"inputs": [[value]]})
            connection.request("POST", "/predict?model=moody", body, {"Content-Type": "application/json"})
            return connection

        def has_open(count):
            return f"veles_lite_open_requests {count}.0" in client.get("/metrics").text

        yield SimpleNamespace(client=client, ask=ask, send=send, has_open=has_open, process=process)
        (tmp_path / "go on").touch()


def test_a_busy_model_holds_up_nothing_else_and_drops_what_nobody_waits_for(site, tmp_path):
    first = site.send(2)
    until((tmp_path / "saw 2").exists)
    leaving, staying = site.send(5), site.send(6)
    until(lambda: site.has_open(3))
    leaving.close()
    until(lambda: site.has_open(2))
    assert site.client.get("/v2/health/live").status_code == site.ask("calm", 1).status_code == 200
    (tmp_path / "go on").touch()
    assert first.getresponse().status == staying.getresponse().status == 200
    assert sorted(path.name for path in tmp_path.glob("saw*")) == ["saw 2", "saw 6"]
    failed = site.ask("moody", 4)
    assert (failed.status_code, "secret" in failed.text, site.ask("moody", 1).status_code) == (500, False, 200)


@pytest.mark.slow
@pytest.mark.parametrize("site", [5], indirect=True)
def test_a_model_that_hangs_or_dies_is_loaded_again(site):
    expected = site.ask("moody", 1).json()
    for mood, cause in {2: "5 seconds", 3: "has ended"}.items():
        answer = site.ask("moody", mood)
        assert (answer.status_code, cause in answer.json()["error"]) == (503, True), answer.text
        until(lambda: site.ask("moody", 1).json() == expected)
    assert site.has_open(0)


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="it has no SIGKILL")
def test_no_process_outlives_a_server_that_is_killed(site):
    children = psutil.Process(site.process.pid).children()
    site.process.kill()
    assert len(children) >= 2
    until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
