"""Starlette, uvicorn and orjson around onnxruntime, as one would write it: serving_peer.py FILE THREADS."""

import socket
import sys

import numpy as np
import onnxruntime
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

file, threads = sys.argv[1:]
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
    output = {"name": "output", "datatype": "FP32", "shape": y.shape, "data": y.ravel()}
    answer = orjson.dumps({"model_name": "m", "outputs": [output]}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(answer, media_type="application/json")


listener = socket.create_server(("127.0.0.1", 0))
print(f"Ready on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = Starlette(routes=[Route("/v2/models/m/infer", infer, methods=["POST"])])
uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False, proxy_headers=False)).run([listener])
