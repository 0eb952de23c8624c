"""Starlette, uvicorn and orjson around onnxruntime, as one would write it.

serving_peer.py THREADS FILE [TOKENIZER]. With a tokenizer, it embeds texts.
"""

import socket
import sys

import numpy as np
import onnxruntime
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

threads, file, *tokenizer_file = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(file, options)


async def infer(request):
    body = await request.body()
    end = int(request.headers.get("inference-header-content-length", len(body)))
    (tensor,) = orjson.loads(body[:end])["inputs"]
    x = np.frombuffer(body, np.float32, offset=end) if end < len(body) else np.array(tensor["data"], np.float32)
    feed = {tensor["name"]: x.reshape(tensor["shape"])}
    (y,) = session.run(None, feed)  # faster than in a thread
    return answer_with(y)


async def embed(request):
    (tensor,) = orjson.loads(await request.body())["inputs"]
    ids = np.array([tokenizer.encode(*tensor["data"]).ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = session.run(None, feed)[0].mean(axis=1)
    return answer_with(mean / np.linalg.norm(mean))


def answer_with(y):
    output = {"name": "output", "datatype": "FP32", "shape": y.shape, "data": y.ravel()}
    answer = orjson.dumps({"model_name": "m", "outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(answer, media_type="application/json")


if tokenizer_file:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(*tokenizer_file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
listener = socket.create_server(("127.0.0.1", 0))
print(f"Ready on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = Starlette(routes=[Route("/v2/models/m/infer", embed if tokenizer_file else infer, methods=["POST"])])
uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False, proxy_headers=False)).run([listener])
