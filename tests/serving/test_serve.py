"""`veles-lite serve`, through real clients."""

import base64
import gzip
import http.client
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from PIL import Image

from tests.cli.test_commands import invoke
from tests.cli.test_own_files import NASTY
from tests.models.pretrained.tiny import TEXTS, saved
from tests.onnx.graphs import normal, parsed
from tests.serving.servers import browser_page, started, until
from veles_lite import ops
from veles_lite import units as u
from veles_lite.serving import limits, plain
from veles_lite.serving.worker import served_as
from veles_lite.testing import assert_close
from veles_lite.workflows import forecast

TOKEN = "s3cret"
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
ROWS = [{"size": n % 7 + 0.5, NASTY: "abc"[n % 3], "kind": [NASTY, "small"][n % 7 < 3]} for n in range(60)]
DAYS = [{"day": str(np.datetime64("2024-01-01") + n), "sold": n % 7} for n in range(90)]
TWO_OUTPUTS = """g (float[N, 3] a, int64[N] b) => (float[N, 3] sum, int64[N] largest)
    { c = Cast<to = 1>(b) d = Unsqueeze(c, one) sum = Add(a, d) largest = ArgMax<axis = 1, keepdims = 0>(sum) }"""
TOKENS = "g (int64[N, T] x) => (float16[N, T] y) { y = Cast<to = 10>(x) }"
MIXING = "g (float[N, 3] x) => (float[N, 3] y) { y = Softmax<axis = 0>(x) }"


class Centred(u.Layer):
    def forward(self, x):
        return x - ops.mean(x, axis=0)


class TwoHeads(u.Layer):
    def __init__(self):
        super().__init__()
        self.look = u.Embedding(5, 2)

    def forward(self, token, age):
        return {"vector": self.look(token)[:, 0], "older": age + 1}


class Stepping(u.Layer):
    def forward(self, x):
        return ops.scan(lambda total, entry: (ops.tanh(total + entry), total), x[:, 0], x, axis=1)[1]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """One server for every kind of model. `models` has them as this process loads them."""
    folder, scores, squares = tmp_path_factory.mktemp("models"), u.SoftmaxCrossEntropy, u.MeanSquaredError
    pictures = u.Dataset((PIXELS, np.arange(40) % 3), classes=["cat", "dog", NASTY], normalize=True)
    pairs = {"token": np.arange(20) % 5, "age": normal(20)}
    words = u.Dataset((u.Sequences([np.arange(3 + n % 6) for n in range(20)]), np.arange(20) % 2))
    trainings = {
        "pictures": u.Training(pictures, [u.Conv(4), u.Relu(), u.FullyConnected(3)], scores()),
        "table": u.Training(u.load_dataset(ROWS, label="kind", missing="fill"), [u.FullyConnected(2)], scores()),
        "centred": u.Training(u.Dataset(normal(20, 3)), [u.FullyConnected(3), Centred()], squares()),
        "stepping": u.Training(u.Dataset(normal(20, 3)), [u.FullyConnected(3), Stepping()], squares()),
        "heads": u.Training(u.Dataset((pairs, {"vector": normal(20, 2)})), [TwoHeads()], {"vector": squares()}),
        "words": u.Training(words, [u.Embedding(9, 4), u.GlobalAvgPooling(), u.FullyConnected(2)], scores()),
        "sales": forecast.workflow(DAYS, "day", "sold", 3, epochs=1, width=4),
    }
    for name, training in trainings.items():
        training.fit("numpy")
        training.save(folder / f"{name}.safetensors")
    trainings["pictures"].as_model().export(folder / "exported.onnx")
    onnx.save(parsed(TWO_OUTPUTS, one=np.array([1])), folder / "graph.onnx")
    onnx.save(parsed(MIXING), folder / "mixing.onnx")
    onnx.save(parsed(TOKENS), folder / "tokens.onnx")
    saved(folder / "bert", "Bert")
    models = {path.stem: u.load_model(path, "numpy") for path in folder.iterdir()}
    with (
        started("serve", *folder.iterdir(), "--token", TOKEN, "--device", "numpy") as (process, url),
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as client,
    ):
        yield SimpleNamespace(url=url, client=client, models=models, folder=folder, log=process.log)


def infer(site, model, binary=True, options=None, **inputs):
    tensors = []
    for name, values in inputs.items():
        tensor = triton.InferInput(name, values.shape, triton.np_to_triton_dtype(values.dtype))
        tensors.append(tensor.set_data_from_numpy(values, binary_data=binary))
    names = [port["name"] for port in site.client.get(f"/v2/models/{model}").json()["outputs"]]
    outputs = [triton.InferRequestedOutput(name, binary_data=binary) for name in names]
    with triton.InferenceServerClient(site.url.removeprefix("http://")) as client:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        result = client.infer(model, tensors, outputs=outputs, headers=headers, request_id="7", **options or {})
    assert result.get_response()["id"] == "7"
    return {name: result.as_numpy(name) for name in names}


def predictions(site, model, **request):
    response = site.client.post("/predict", params={"model": model}, **request)
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def chances(answers):
    return [[*answer["probabilities"].values()] for answer in answers]


def test_tritons_client_finds_health_and_metadata(site):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with triton.InferenceServerClient(site.url.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("table", "1", headers) and not client.is_model_ready("tabel", headers=headers)
        assert client.get_server_metadata(headers)["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("pictures", headers=headers)
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 8, 8, 3]}]
    assert metadata["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 3]}]


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_what_predict_gives(site, binary):
    expected, floats = site.models["pictures"].predict(PIXELS), np.float32(PIXELS / 255)
    for model, given in [("pictures", PIXELS), ("pictures", floats), ("exported", floats)]:
        assert_close(infer(site, model, binary, input=given)["output"], expected)
    columns = {"size": np.array([0.5, 5.5]), NASTY: np.array(["a", "c"], object)}
    assert_close(infer(site, "table", binary, **columns)["output"], site.models["table"].predict([ROWS[0], ROWS[5]]))
    assert_close(
        infer(site, "bert", binary, text=np.array(TEXTS, object))["output"], site.models["bert"].predict(TEXTS)
    )
    for model, inputs in [("graph", {"a": normal(35, 3), "b": np.arange(35)}), ("mixing", {"x": normal(35, 3)})]:
        for name, values in (outputs := infer(site, model, binary, **inputs)).items():
            assert_close(values, site.models[model].run(inputs)[name])
        assert len(outputs) == len(inputs)
    heads = {"token": np.int32([[4], [0]]), "age": normal(2, 1)}
    assert_close(infer(site, "heads", binary, **heads)["vector"], site.models["heads"].predict(heads)["vector"])


def test_images_go_in_in_every_way(site):
    files, expected = [*map(png, PIXELS[:2])], site.models["pictures"].predict(PIXELS[:2])
    compressed = {"request_compression_algorithm": "gzip"}
    assert_close(infer(site, "pictures", True, compressed, input=np.array(files, object))["output"], expected)
    for model in ("pictures", "exported"):
        assert_close(chances(predictions(site, model, files=[("image", file) for file in files])), expected)
    in_json = predictions(site, "pictures", json={"images": [base64.b64encode(file).decode() for file in files]})
    assert [answer["prediction"] for answer in in_json] == [["cat", "dog", NASTY][n] for n in expected.argmax(1)]
    alone = predictions(site, "pictures", content=files[1], headers={"Content-Type": "image/png"})
    assert_close(chances(alone), expected[1:])


def test_rows_texts_and_series(site):
    rows = [{NASTY: "b", "SIZE": "2.5", "note": ["unused"]}, {"size": None, NASTY: "z"}]
    answer = site.client.post("/predict?model=table", json={"rows": rows}).json()
    assert_close(chances(answer["predictions"]), site.models["table"].predict([ROWS[16], rows[1]]))
    assert "no known category" in " ".join(answer["warnings"])
    (text,) = predictions(site, "bert", content=TEXTS[2], headers={"Content-Type": "text/plain"})
    assert_close(text["prediction"], site.models["bert"].predict(TEXTS[2])[0])
    steps = predictions(site, "sales", json={"rows": DAYS})
    assert [step["time"] for step in steps] == ["2024-03-31", "2024-04-01", "2024-04-02"]
    assert_close([step["prediction"] for step in steps], site.models["sales"].predict(DAYS)[0])


def test_no_request_names_a_file(site):
    (path := site.folder.parent / "picture.png").write_bytes(png(PIXELS[0]))
    for body in ({"images": [str(path)]}, {"inputs": str(path)}, {"inputs": [str(path)]}, {"rows": str(path)}):
        assert site.client.post("/predict?model=pictures", json=body).status_code == 400
    for binary in (True, False):
        with pytest.raises(triton.InferenceServerException, match=r"not an image|bytes of their files"):
            infer(site, "pictures", binary, input=np.array([str(path)], object))
    (text,) = predictions(site, "bert", json={"texts": [str(path)]})
    assert_close(text["prediction"], site.models["bert"].predict(str(path))[0])


def tensor(**changes):
    return {"inputs": [{"name": "input", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]} | changes]}


INFER = "/v2/models/centred/infer"
RAW = {"Inference-Header-Content-Length": "0"}
FORM_TYPE = "multipart/form-data; boundary=edge"
FORM = b'--edge\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n%b\r\n' % png(PIXELS[0]) * 2
BAD = [
    (INFER, {"content": b"{"}, 400, "not JSON"),
    (INFER, {"content": b"[" * 100_000}, 400, "not JSON"),
    (INFER, {"json": tensor(name="x")}, 400, "inputs are input, not x"),
    (INFER, {"json": tensor(shape=[3, 1])}, 400, "takes samples of 3"),
    (INFER, {"json": tensor(shape=[1, 4])}, 400, "has 3 values, but its shape"),
    (INFER, {"json": tensor(shape=[1, 10**15])}, 400, "has 3 values"),
    (INFER, {"json": tensor(shape=[2000, 3])}, 413, "2,000 rows, and the limit is 1,024"),
    (INFER, {"json": tensor(data=[1, "2", 3])}, 400, "must be a list of numbers"),
    (INFER, {"json": tensor(data=[1, 1e39, 3])}, 400, "FP32 can't hold"),
    (INFER, {"json": tensor(datatype="INT8", data=[1, 300, 3])}, 400, "INT8 can't hold"),
    (INFER, {"json": tensor(parameters={"shared_memory_region": "a"})}, 400, "isn't supported"),
    (INFER, {"json": tensor(parameters={"binary_data_size": 12})}, 400, "doesn't fit the 0 bytes"),
    (INFER, {"json": tensor() | {"outputs": [{"name": "y"}]}}, 400, "no output 'y'"),
    (INFER, {"json": tensor(), "headers": {"Inference-Header-Content-Length": "999"}}, 400, "must count the bytes"),
    (INFER, {"json": tensor(), "headers": {"Authorization": "Bearer guess"}}, 401, "needs the header"),
    (INFER, {"content": gzip.compress(bytes(2**25)), "headers": {"Content-Encoding": "gzip"}}, 413, "limit is"),
    (INFER, {"json": tensor(shape=[0, 4], data=[])}, 400, "needs the shape [0, 3]"),
    (INFER, {"json": tensor(shape=[0, 10**15, 10**15], data=[])}, 413, "but for its zeros"),
    (INFER, {"content": bytes(13), "headers": RAW}, 400, "no whole number of FP32"),
    (INFER, {"content": gzip.compress(b"{}")[:-1], "headers": {"Content-Encoding": "gzip"}}, 400, "cut short"),
    ("/v2/models/graph/infer", {"content": bytes(12), "headers": RAW}, 400, "a model of one input"),
    ("/v2/models/graph", {"json": tensor()}, 405, "Not Allowed"),
    ("/v3", {"json": tensor()}, 404, "lists the routes"),
    ("/predict?model=words", {"json": {"inputs": [[1] * 100_000]}}, 413, "100,000 steps, and the limit is 8,192"),
    ("/v2/models/tokens/infer", {"content": bytes(8 * 9000), "headers": RAW}, 413, "9,000 steps"),
    ("/predict?model=tokens", {"json": {"inputs": [[1] * 9000]}}, 413, "9,000 steps, and"),
    ("/predict?model=tokens", {"json": {"inputs": {"z": [[1]]}}}, 400, "'z'"),
    ("/predict?model=bert", {"json": {"texts": ["a" * 100_000] * 50}}, 413, "5,000,000 characters"),
    ("/predict?model=pictures", {"content": FORM[:-9], "headers": {"Content-Type": FORM_TYPE}}, 400, "form is cut"),
    ("/v2/models/centered/infer", {"json": tensor()}, 404, "Did you mean 'centred'"),
    ("/predict", {"json": {"rows": []}}, 400, "Name a model"),
    ("/predict?model=table", {"json": {"texts": ["a"]}}, 400, "takes rows, not texts"),
    ("/predict?model=table", {"json": {"rows": [{"size": 1}]}}, 400, "No row has the column"),
    ("/predict?model=table", {"json": {"rows": [ROWS[0] | {"size": -3.4e38}]}}, 400, "too large to compute with"),
    ("/predict?model=table", {"json": {"rows": ROWS * 20}}, 413, "1,200 rows"),
    ("/predict?model=table", {"data": {"size": "1"}}, 415, "Content-Type must be"),
    ("/predict?model=heads", {"json": {"inputs": {"token": [7], "age": [1]}}}, 400, "7"),
    ("/predict?model=pictures", {"files": {"image": png(PIXELS[0])[:60]}}, 400, "Image 0 can't be read"),
    ("/predict?model=pictures", {"files": [("image", png(np.zeros((6000, 6000), bool)))] * 2}, 413, "pixels"),
    ("/predict?model=pictures", {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "form"),
]


@pytest.mark.parametrize(("path", "request_", "status", "cause"), BAD, ids=[case[3] for case in BAD])
def test_a_bad_request_is_told_why(site, path, request_, status, cause):
    response = site.client.post(path, **request_)
    assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


def test_the_protocols_rarer_forms(site):
    x = normal(2, 3)
    nulls = tensor(parameters=None) | {"id": None, "parameters": None, "outputs": None}
    assert site.client.post(INFER, json=nulls).json() == site.client.post(INFER, json=tensor()).json()
    for path, name in {INFER: "input", "/v2/models/mixing/infer": "x"}.items():
        (empty,) = site.client.post(path, json=tensor(name=name, shape=[0, 3], data=[])).json()["outputs"]
        assert (empty["shape"], empty["data"]) == ([0, 3], [])
    for model, body, expected in [
        ("centred", x.tobytes(), site.models["centred"].predict(x)),
        ("bert", TEXTS[0].encode(), site.models["bert"].predict(TEXTS[0])),
        ("words", np.float32([1, 2, 8]).tobytes(), site.models["words"].predict([[1, 2, 8]])),
    ]:
        raw = site.client.post(f"/v2/models/{model}/infer", content=body, headers=RAW)
        values = np.frombuffer(raw.content, np.float32, offset=int(raw.headers["Inference-Header-Content-Length"]))
        assert_close(values.reshape(expected.shape), expected)


@pytest.mark.parametrize("binary", [True, False])
def test_a_file_in_float16_keeps_its_types(site, binary):
    assert site.client.get("/v2/models/tokens").json()["outputs"][0]["datatype"] == "FP16"
    request = tensor(name="x", datatype="INT64") | {"parameters": {"binary_data_output": binary}}
    answer = site.client.post("/v2/models/tokens/infer", json=request).content
    assert b'"FP16"' in answer
    assert answer.endswith(np.float16([1, 2, 3]).tobytes() if binary else b"[1.0,2.0,3.0]}]}")


def test_a_request_with_unequal_counts_shares_no_batch(site):
    served = served_as("graph", site.models["graph"])
    served.warm_up()
    kinds = [served.from_arrays({"a": normal(2, 3), "b": np.arange(count)}).kind for count in (2, 1)]
    assert kinds[0] is not None and kinds[1] is None


def test_a_classifier_of_tokens_gives_their_spans(tmp_path):
    saved(tmp_path, "Bert", "ForTokenClassification")
    (served := served_as("tags", model := u.load_model(tmp_path, "numpy"))).warm_up()
    question = plain.read_question(served, b"application/json", json.dumps({"texts": TEXTS}).encode())
    answers = json.loads(plain.write_predictions(served, question, question.job.run(question.job.inputs), []))
    found = [[(*span.values(),)[:4] for span in answer["spans"]] for answer in answers["predictions"]]
    assert found == [[span[:4] for span in spans] for spans in model.spans(TEXTS)]


def test_a_large_request_gets_what_predict_gives(site):
    pixels, texts = np.tile(PIXELS, (3, 1, 1, 1)), ["a " * (n % 29) for n in range(70)]
    assert_close(infer(site, "pictures", input=pixels)["output"], site.models["pictures"].predict(pixels))
    assert_close(infer(site, "bert", text=np.array(texts, object))["output"], site.models["bert"].predict(texts))


def test_only_predictions_are_timed(site):
    def timed():
        return [line for line in site.client.get("/metrics").text.splitlines() if "request_seconds_count" in line]

    before = timed()
    assert site.client.get("/v2/models/centred/ready").is_success and timed() == before
    assert site.client.post(INFER, json=tensor()).is_success and timed() != before


def test_each_of_many_callers_gets_its_own_answer(site):
    def ask(number):
        x, token = normal(1 + number % 3, 3, seed=number), number % 6  # the last is no token of the model's
        heads = site.client.post("/predict?model=heads", json={"inputs": {"token": [token], "age": [number]}})
        assert (
            heads.status_code == 400
            if token == 5
            else heads.json()["predictions"][0]["prediction"]["older"] == [number + 1]
        )
        for model in ("centred", "mixing"):
            answers = predictions(site, model, json={"inputs": x.tolist()})
            ours = [[*answer.get("probabilities", {}).values()] or answer["prediction"] for answer in answers]
            assert np.allclose(ours, site.models[model].predict(x), atol=1e-5)
        (text,) = predictions(site, "bert", json={"texts": ["a " * number]})
        assert_close(text["prediction"], site.models["bert"].predict("a " * number)[0])

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(ask, range(48)))
    alone = [line.partition(":")[0] for line in site.log.splitlines() if "may depend on the rest of its batch" in line]
    assert sorted(alone) == ["centred", "mixing"]
    assert 'veles_lite_requests_total{model="heads",status="400"}' in site.client.get("/metrics").text


def opened(url, length, path=INFER):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", path)
    connection.putheader("Authorization", f"Bearer {TOKEN}")
    connection.putheader("Content-Length", length)
    connection.endheaders()
    return connection


def test_limits_tell_before_the_body_comes(site):
    assert opened(site.url, limits.BODY_BYTES + 1).getresponse().status == 413
    waiting = [opened(site.url, 9) for _ in range(limits.OPEN_REQUESTS)]
    until(lambda: f"veles_lite_open_requests {limits.OPEN_REQUESTS}" in site.client.get("/metrics").text)
    full = site.client.post(INFER, json=tensor())
    assert (full.status_code, full.headers["Retry-After"]) == (503, "1")
    assert predictions(site, "heads", json={"inputs": {"token": [1], "age": [1]}})  # each model keeps some room
    for connection in waiting:
        connection.close()
    until(lambda: site.client.post(INFER, json=tensor()).status_code == 200)


def test_it_compiles_before_it_is_ready_and_finishes_open_requests_on_sigterm(cpu, site, tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    arguments = site.folder / "table.safetensors", "--name", "m", "--device", "cpu", "--batch-size", "2"
    with started("serve", *arguments, until="Listening") as (process, url):
        assert httpx.get(f"{url}/v2/health/live").status_code == 200
        until(lambda: httpx.get(f"{url}/v2/health/ready").status_code == 200)
        compiled = {*tmp_path.rglob("*")}
        for count in (1, 2, 5):
            answers = httpx.post(f"{url}/predict", json={"rows": ROWS[:count]}).json()["predictions"]
            assert_close(chances(answers), site.models["table"].predict(ROWS[:count]))
        assert {*tmp_path.rglob("*")} == compiled
        body = json.dumps(
            {"inputs": [{"name": name, "datatype": "BYTES", "shape": [1], "data": ["1"]} for name in ("size", NASTY)]}
        )
        connection = opened(url, len(body), "/v2/models/m/infer")
        until(lambda: "veles_lite_open_requests 1" in httpx.get(f"{url}/metrics").text)
        process.terminate()
        time.sleep(0.5)
        connection.send(body.encode())
        assert connection.getresponse().status == 200
        assert process.wait(60) == 143


def test_what_cannot_be_served_says_so(site):
    table, port = site.folder / "table.safetensors", site.url.rpartition(":")[2]
    assert "a --name of its own" in invoke("serve", table, table).stderr
    assert "can't listen" in invoke("serve", table, "--port", port, "--device", "numpy").stderr
    command = [sys.executable, "-m", "veles_lite", "serve", table, "lost.onnx", "--port", "0", "--device", "numpy"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, "Traceback" in ended.stderr) == (1, "", False)
    assert "lost.onnx" in ended.stderr and "lost can't be served" in ended.stderr


@pytest.mark.slow
def test_schemathesis_finds_nothing(site, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", os.environ.get("EXAMPLES", "15"), "--generation-deterministic"]
    options += ["--header", f"Authorization: Bearer {TOKEN}", "--suppress-health-check", "all"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-4000:]


def test_a_person_tries_it_in_a_browser(site, tmp_path):
    (picture := tmp_path / "<i>.png").write_bytes(png(PIXELS[0]))
    with browser_page(site.url) as page:
        page.goto(site.url)
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_label("Token").blur()
        page.get_by_label("Model").select_option("pictures")
        page.get_by_label("Images").set_input_files(picture)
        page.get_by_role("button", name="Predict").click()
        expected = site.models["pictures"].predict(PIXELS[:1])[0]
        assert page.locator("h2").inner_text() == f"<i>.png: {['cat', 'dog', NASTY][expected.argmax()]}"
        assert f"{expected[2]:.1%}" in page.get_by_role("row").filter(has_text=NASTY).inner_text()
        page.get_by_label("Model").select_option("table")
        page.get_by_label(NASTY).fill("a")
        page.get_by_role("button", name="Predict").click()
        page.get_by_text("column 'size' are filled in").wait_for()


def test_a_model_with_a_loop_is_served_without_its_class(site):
    for rows in (1, 5):
        x = normal(rows, 3)
        assert_close(infer(site, "stepping", input=x)["output"], site.models["stepping"].predict(x))


def test_numbers_with_words_of_their_own_are_offered_as_strings():
    rows = [{"rooms": [1, 2, 3, "4+"][n % 4], "size": n % 7 + 0.5, "kind": "ab"[n % 2]} for n in range(60)]
    training = u.Training(u.load_dataset(rows, label="kind"), [u.FullyConnected(2)], u.SoftmaxCrossEntropy())
    training.initialize("numpy")
    ports = served_as("flats", training.as_model()).inputs
    assert [(port.name, port.datatype) for port in ports] == [("rooms", "BYTES"), ("size", "FP64")]
