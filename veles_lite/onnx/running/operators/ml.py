"""The operators of ai.onnx.ml that scikit-learn's scalers, linear models and MLPs are written in."""

from functools import partial

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running import calls
from veles_lite.onnx.running.calls import Call
from veles_lite.onnx.running.operators.indexing import gathered
from veles_lite.onnx.running.tensors import Maps, Tensor, reshaped
from veles_lite.ops.graph import FLOAT, Value

computes = partial(calls.computes, domain="ai.onnx.ml")
_TRANSFORMS = {"NONE": lambda x: x, "SOFTMAX": ops.softmax, "LOGISTIC": ops.sigmoid}


@computes("Scaler")
def _scale(call: Call) -> Tensor:
    return (call.value(0).astype(FLOAT) - np.float32(call["offset"] or 0)) * np.float32(call["scale"] or 1)


@computes("Normalizer", norm=["MAX", "L1", "L2"])
def _normalize(call: Call) -> Tensor:
    x = call.value(0).astype(FLOAT)
    sizes = {
        "MAX": ops.max(x, -1, keepdims=True),
        "L1": ops.sum(abs(x), -1, keepdims=True),
        "L2": ops.sqrt(ops.sum(x * x, -1, keepdims=True)),
    }[call["norm"]]
    return x / ops.where(sizes == 0, 1, sizes)


@computes("Binarizer")
def _binarize(call: Call) -> Tensor:
    return (call.value(0) > call["threshold"]).astype(call[0].dtype)


@computes("Imputer")
def _impute(call: Call) -> Tensor:
    x = call.value(0)
    if x.dtype.kind != "f":
        return ops.where(x == call["replaced_value_int64"], np.array(call["imputed_value_int64s"]), x)
    missing = call["replaced_value_float"]
    return ops.where(ops.isnan(x) if np.isnan(missing) else x == missing, np.float32(call["imputed_value_floats"]), x)


@computes("ArrayFeatureExtractor")
def _extract(call: Call) -> Tensor:
    x = call[0] if call[0].ndim > 1 else call[0][None]
    return gathered(call, x, reshaped(call[1], [call[1].size]), x.ndim - 1)


@computes("OneHotEncoder", cats_strings=[])
def _encode(call: Call) -> Tensor:
    hits = call.value(0).astype(ops.int32)[..., None] == call.walk.as_traced(np.array(call["cats_int64s"]))
    if not call["zeros"]:
        call.require(ops.any(hits, -1), "a value is none of its categories")
    return hits.astype(FLOAT)


@computes("LinearRegressor", post_transform=["NONE"])
def _regress(call: Call) -> Tensor:
    return _scores(call)


@computes("LinearClassifier", post_transform=[*_TRANSFORMS])
def _classify(call: Call) -> tuple[Tensor, Tensor]:
    scores, labels = _scores(call), np.array(class_labels(call.node.attributes), object)
    if scores.shape[1] == 1:
        scores = ops.concatenate([-scores, scores], 1)
    labels = labels if call["classlabels_strings"] else labels.astype(np.int64)
    return gathered(call, labels, ops.argmax(scores, 1), 0), _TRANSFORMS[call["post_transform"]](scores)


@computes("ZipMap")
def _zip(call: Call) -> Tensor:
    keys = class_labels(call.node.attributes)
    if call[0].shape[-1] != len(keys):
        raise ValueError(f"it has {len(keys)} labels")
    return Maps(reshaped(call[0], (-1, len(keys))), keys)


def class_labels(attributes: dict[str, list[object]]) -> list[object]:
    return next((labels for name, labels in attributes.items() if name.startswith("classlabels") and labels), [])


def _scores(call: Call) -> Value:
    x: Value = reshaped(call.value(0), (-1, call[0].shape[-1]))
    return x @ np.float32(call["coefficients"]).reshape(-1, x.shape[1]).T + np.float32(call["intercepts"] or 0)
