"""A request that repeats an earlier one's form gets the answer that it would have got as the first."""

import json
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from tests.onnx.graphs import normal
from veles_lite import ops
from veles_lite import units as u
from veles_lite.serving import worker
from veles_lite.serving.messages import Offer, Unpacker, packed
from veles_lite.serving.protocol import HEADER_LENGTH
from veles_lite.serving.repeats import Repeats


class Root(u.Layer):
    def forward(self, x):
        return ops.sqrt(x)


@contextmanager
def asking(model):
    ours, theirs = socket.socketpair()
    (thread := threading.Thread(target=worker.work, args=[worker.served_as("m", model), theirs])).start()
    unpacker = Unpacker()

    def ask(questions):
        answers = {}
        ours.sendall(packed([*enumerate(questions)]))
        while len(answers) < len(questions):
            for message in unpacker.feed(ours.recv(2**16)):
                answers |= {} if isinstance(message, Offer) else dict(message[1])
        return [answers[place] for place in range(len(questions))]

    with theirs:
        with ours:
            yield ask
        thread.join()


def question(values, form):
    tensor, raw = {"name": "input", "datatype": "FP32", "shape": [1, 3]}, b""
    if form in ("binary", "raw"):
        with np.errstate(over="ignore"):
            raw = np.float32(values).tobytes()
    tensor |= {"parameters": {"binary_data_size": 12}} if form == "binary" else {"data": values}
    extras = {"to binary": {"parameters": {"binary_data_output": True}}, "id": {"id": str(values)}}
    header = b"" if form == "raw" else json.dumps({"inputs": [tensor], **extras.get(form, {})}).encode()
    return "infer", {HEADER_LENGTH: b"%d" % len(header)} if raw else {}, header + raw


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
@pytest.mark.parametrize("form", ["json", "binary", "raw", "to binary", "id"])
def test_repeats_get_the_same_bytes(form, suffix, monkeypatch, tmp_path):
    training = u.Training(u.Dataset(np.abs(normal(8, 3))), [Root(), last := u.FullyConnected(3)], u.MeanSquaredError())
    training.initialize("numpy")
    last.weights.write(np.eye(3))  # so that no batch rounds differently
    model = training.as_model()
    if suffix == "onnx":
        model.export(tmp_path / "m.onnx")
        model = u.load_model(tmp_path / "m.onnx", "numpy")
    good = np.abs(normal(70, 3)).tolist()
    bad = [[-1, 1, 1], [1e39, 1, 1], [1, 2], [1, 2, 3, 4], [[1, 2, 3]]]
    bad += [[np.nan, 1, 1]] if form in ("binary", "raw") else ["abc", [1, None, 2], None]
    waves = [[question(values, form) for values in wave] for wave in (good[:1], good, good[:3] + bad + good[3:6])]
    take, taken = Repeats.take, []
    monkeypatch.setattr(Repeats, "take", lambda *arguments: taken.append(take(*arguments)) or taken[-1])
    with asking(model) as ask:
        answers = [*map(ask, waves)]
    assert sum(taken) == 0 if form == "id" else sum(taken) >= len(good)
    monkeypatch.setattr(Repeats, "take", lambda *_: False)
    with asking(model) as ask:
        assert [*map(ask, waves)] == answers
    assert {status for status, _, _ in answers[1]} == {200} < {status for status, _, _ in answers[2]}
