"""Work that runs as a whole process, and the scripts that races of starts and of new shapes share."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.races.model_files import MINILM, from_the_hub
from benchmarks.races.peers import THREADS, mode_of
from benchmarks.races.race import Timed, Way, Work, peer

CACHES = "warm", "cold"
CHANNELS_LAST = "predict = lambda x, run=predict: run(x.transpose(0, 3, 1, 2).copy())"
"""Follows the code for an ONNX file of images, and makes its `predict` take ours."""


def python(
    arguments: Sequence[object],
    checkout: Path | None = None,
    cache: str = "warm",
    read: Callable[[str], Any] = json.loads,
) -> Callable[[], Timed]:
    """Work that starts Python, with the veles_lite in `checkout`. Its answer is what `read` makes of the output.

    A warm cache is the user's own, which the untimed first run fills. Only that run may reach the Hub.
    """
    environment = os.environ | {"PYTHONPATH": str(checkout or "")}

    def work() -> Timed:
        with tempfile.TemporaryDirectory(dir=".") if cache == "cold" else contextlib.nullcontext() as empty:
            own = environment | ({"VELES_LITE_CACHE": os.path.abspath(empty)} if empty else {})
            start = time.perf_counter()
            done = subprocess.run([sys.executable, *map(str, arguments)], env=own, capture_output=True, text=True)
            seconds = time.perf_counter() - start
        if done.returncode:
            raise RuntimeError(f"A process ended with the status {done.returncode}:\n{done.stderr[-2000:]}")
        environment["HF_HUB_OFFLINE"] = "1"
        return Timed(read(done.stdout), seconds)

    return work


def script(*parts: str) -> list[str]:
    """Python's arguments to run these pieces of code, each of which may be indented."""
    return ["-c", "\n".join(map(textwrap.dedent, parts))]


# In the following code, a model is a function predict(x).


def our_model(source: object) -> str:
    return f"""
        from veles_lite.units import load_model
        predict = load_model({str(source)!r}).predict
    """


@peer("onnxruntime", "onnxruntime")
def onnxruntime_process(file: Path, code: Sequence[str], start: Callable[[list[str]], Work] = python) -> Iterator[Way]:
    """A process that loads the file, and goes on with `code`."""
    for threads in THREADS:
        model = f"""
            import onnxruntime
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = {threads}
            session = onnxruntime.InferenceSession({str(file)!r}, options)
            predict = lambda x: session.run(None, x if isinstance(x, dict) else dict(x=x))[0]
        """
        yield Way(start(script(model, *code)), mode_of(threads))


def openvino_model(file: Path) -> str:
    return f"""
        import sys
        sys.modules["openvino_telemetry"] = None
        import openvino
        settings = dict(INFERENCE_PRECISION_HINT="f32", CACHE_DIR="openvino")
        compiled = openvino.Core().compile_model({str(file)!r}, "CPU", settings)
        predict = lambda x: compiled(x)[0]
    """


def embedding_texts() -> str:
    """Follows the code for MiniLM's ONNX file, and makes its `predict` take equally long texts."""
    return f"""
        import numpy as np
        from tokenizers import Tokenizer
        tokenizer, states_of = Tokenizer.from_file({str(from_the_hub(MINILM, "tokenizer.json"))!r}), predict
        tokenizer.no_padding()

        def predict(texts):
            ids = np.array([encoding.ids for encoding in tokenizer.encode_batch_fast(texts)])
            means = states_of(dict(input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)).mean(axis=1)
            return means / np.linalg.norm(means, axis=1, keepdims=True)
    """


def token_feed(ids: Any) -> dict[str, Any]:
    """The inputs of MiniLM's ONNX file, for tokens that are padded with zeros."""
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(ids.dtype), "token_type_ids": 0 * ids}


def pickled(inputs: Any) -> str:
    """Code that defines `inputs` as these."""
    Path("inputs.pickle").write_bytes(pickle.dumps(inputs))
    return "import pickle\ninputs = pickle.load(open('inputs.pickle', 'rb'))"
