"""Warm starts of a model by name, with a Hub that this test serves."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from tests.models.pretrained.tiny import TEXTS, edit, saved
from veles_lite.models import hub
from veles_lite.units import load_model

NAME = "someone/tiny"
pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture
def served(tmp_path, monkeypatch):
    state = SimpleNamespace(commit="first", status=200, questions=[], downloads=0)
    home = tmp_path / "hub"

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            state.questions.append(self.path)
            self.send_response(state.status)
            self.end_headers()
            self.wfile.write(json.dumps({"sha": state.commit}).encode())

        def log_message(self, *arguments):
            pass

    def download(name, patterns, commit=None):
        state.downloads += 1
        (home / "refs" / "main").write_text(state.commit)
        return home / "snapshots" / state.commit

    (home / "refs").mkdir(parents=True)
    for commit in ("first", "second"):
        saved(home / "snapshots" / commit, "Bert")
    edit(home / "snapshots" / "second" / "config.json", layer_norm_eps=0.5)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(hub, "download", download)
        state.first = load_model(NAME, "cpu").predict(TEXTS)
        state.downloads = 0
        yield state
        server.shutdown()


def test_one_question_shows_that_a_name_is_current(served, builds):
    model = load_model(NAME, "cpu")
    np.testing.assert_array_equal(model.predict(TEXTS), served.first)
    assert (served.questions, builds) == ([f"/api/models/{NAME}/revision/main?expand=sha"], [])
    assert (model.predict(TEXTS, layer="features").shape, served.downloads) == (served.first.shape, 0)


@pytest.mark.parametrize("status", [200, 401])
def test_a_new_commit_is_noticed(served, status):
    served.commit, served.status = "second", status
    assert not np.allclose(load_model(NAME, "cpu").predict(TEXTS), served.first)


def test_the_hubs_library_decides_if_the_question_fails(served, builds):
    served.status = 401
    np.testing.assert_array_equal(load_model(NAME, "cpu").predict(TEXTS), served.first)
    assert (served.downloads, builds) == (1, [])


def test_offline_nothing_is_asked(served, builds, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    np.testing.assert_array_equal(load_model(NAME, "cpu").predict(TEXTS), served.first)
    assert (served.questions, served.downloads, builds) == ([], 0, [])
