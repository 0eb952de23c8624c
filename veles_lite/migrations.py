"""Brings snapshots of earlier formats up to the current one."""

from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import extra
from veles_lite.state_names import state_names

Facts = dict[str, Any]
Tensors = dict[str, Values]

# Any other type in such a file is a user's, even if a built-in layer has its name today.
_BUILT_IN_AT_FORMAT_1 = """
    affine avg_pooling batch_norm binary_cross_entropy clip concat_join conv crop deconv depooling dropout elu
    embedding erf flatten fully_connected gelu global_avg_pooling global_max_pooling global_min_pooling gru huber
    identity layer_norm leaky_relu local_response_norm lstm max_abs_pooling max_pooling mean_absolute_error
    mean_squared_error merge_join min_pooling pad random_flip random_shift recurrent relu remap reshape sigmoid
    sinusoid softmax softmax_cross_entropy softplus tanh transpose upsample
"""
_TAKING_A_TYPE = "arange asarray astype full ones ones_like zeros zeros_like"


def migrated(facts: Facts, tensors: Tensors) -> tuple[Facts, Tensors]:
    if facts["format"] == 1:
        facts = _from_format_1(facts)
    if facts["format"] == 2:
        facts, tensors = (_by_hand_from_format_2 if "workflow" in facts else _training_from_format_2)(facts, tensors)
    if facts["format"] == 3:
        facts, tensors = _with_narrow_types(facts) | {"format": 4}, _with_narrow_constants(tensors)
        facts, tensors = _with_onnx_names(facts, tensors)
        if "run" in facts:  # see units/training/stored_layers.py
            facts["run"]["has_stored_layers"] = True
    return facts, tensors


def _with_onnx_names(facts: Facts, tensors: Tensors) -> tuple[Facts, Tensors]:
    """Up to format 3, the weights of an ONNX graph were numbered."""
    states = [layer["state"] for layer in facts.get("layers", ())]
    keys = {key: key for key in facts["checkpoint"]["state"]}
    renamed: dict[str, str] = {}
    for state in (*states, keys):
        names: dict[str, str] = {}
        for path in (name.removesuffix("graph") for name in state if name.rpartition("/")[2] == "graph"):
            if any(name.startswith(f"{path}weights") for name in state):
                numbered = enumerate(_onnx_weights(tensors[state[f"{path}graph"]]))
                names |= {f"{path}weights{number}": path + name for number, name in numbered}
        for name in names.keys() & state.keys():
            renamed[state[name]] = f"{state[name].rpartition('/')[0]}/{names[name].rpartition('/')[2]}"
        entries = [(names.get(name, name), renamed.get(key, key)) for name, key in state.items()]
        state.clear()
        state.update(entries)
    facts["checkpoint"]["state"] = [*keys.values()]
    return facts, {renamed.get(key, key): values for key, values in tensors.items()}


def _onnx_weights(graph: Values) -> list[str]:
    """None if the array is a user's own, which is merely named so."""
    if graph.dtype != np.uint8:
        return []
    onnx = extra("onnx", "onnx")
    try:
        initializers = onnx.ModelProto.FromString(graph.tobytes()).graph.initializer
    except Exception:  # protobuf's own
        return []
    return [*state_names(own.name for own in initializers if own.data_location == own.EXTERNAL).values()]


def _with_narrow_types(item: Any) -> Any:
    """Up to format 3, a recorded call that asked for any type of more than a byte got float32 or int32."""
    match item:
        case {"dtype": str(name)} if len(item) == 1:
            return {"dtype": _narrow(name)}
        case [str(name), list(arguments), dict(options)] if name in _TAKING_A_TYPE.split():
            arguments = [_narrow(own) if isinstance(own, str) else own for own in arguments]
            options = {key: _narrow(own) if isinstance(own, str) else own for key, own in options.items()}
            return [name, _with_narrow_types(arguments), {key: _with_narrow_types(own) for key, own in options.items()}]
        case {"inputs": _, "any_length": _}:  # a recording, whose sums of integers were int32 and whose products floats
            return {key: _with_narrow_types(own) for key, own in item.items()} | {"narrow_integers": True}
        case dict():
            return {key: _with_narrow_types(own) for key, own in item.items()}
        case list():
            return [*map(_with_narrow_types, item)]
    return item


def _narrow(name: str) -> str:
    dtype = np.dtype(name)
    return name if dtype.itemsize == 1 else "float32" if dtype.kind == "f" else "int32"


def _with_narrow_constants(tensors: Tensors) -> Tensors:
    """Those of int64 and float64 are weak, as they were."""
    others = {key for key, values in tensors.items() if values.dtype.name in ("int16", "uint16", "uint32", "uint64")}
    return tensors | {key: tensors[key].astype(np.int32) for key in others if key.startswith("/constants/")}


def _from_format_1(facts: Facts) -> Facts:
    def marked(entry: Facts) -> Facts:
        return entry | {"built_in": entry["type"] in _BUILT_IN_AT_FORMAT_1.split()}

    run = {"accumulate": 1, "ema": None, "precision": "float32"} | facts["run"]
    decision = {"stopping": False} | run["decision"]
    decision.setdefault("train", {"loss": decision.pop("train_loss", None)})
    model = {"layers": [*map(marked, facts["layers"])], "loss": marked(facts["loss"])}
    return facts | model | {"format": 2, "run": run | {"decision": decision}}


def _training_from_format_2(facts: Facts, tensors: Tensors) -> tuple[Facts, Tensors]:
    run = {"epoch_samples": facts["run"]["data"]["train"]["shape"][0], "first_model": None} | facts["run"]
    # Its units were recorded only once, so the run may have changed any of them since.
    run["changing"] = [*(layer["name"] for layer in facts["layers"]), "/loss"]
    weights = dict.fromkeys(key for layer in facts["layers"] for key in layer["state"].values())
    others = [key.removeprefix("/units/") for key in tensors if key.startswith("/units/")]
    best = [{"tensor": f"/best/{key}"} if f"/best/{key}" in tensors else None for key in weights]
    progress = {
        "/loader": run.pop("loader"),
        "/loss": {"totals": {"tensor": "/totals"}},
        "/decision": run.pop("decision") | {"best_state": best},
        "/optimizer": {"step": run.pop("step"), "rate": run.pop("rate", None), "moments": _listed("/moments", tensors)},
    }
    checkpoint = {"state": [*weights, *others], "values": {}, "progress": progress}
    renamed = {key.removeprefix("/units/"): values for key, values in tensors.items()}
    layers = [*map(_frozen_by_part, facts["layers"])]
    return facts | {"format": 3, "layers": layers, "run": run, "checkpoint": checkpoint}, renamed


def _frozen_by_part(layer: Facts) -> Facts:
    """A layer's `frozen` used to cover its parts, whatever their own said."""
    if "parts" not in layer or not layer["frozen"]:
        return layer
    return layer | {"parts": {path: part | {"frozen": True} for path, part in layer["parts"].items()}}


def _by_hand_from_format_2(facts: Facts, tensors: Tensors) -> tuple[Facts, Tensors]:
    facts = dict(facts)
    values, progress = facts.pop("values"), facts.pop("progress")
    for path, own in progress.items():
        if "history" in own:  # a Decision
            own["best_state"] = _listed(f"/best/{path}", tensors)
    # The file doesn't tell which units are optimizers. Progress under the name of another unit is never read.
    for path in {key.removesuffix("/step") for key in values if key.endswith("/step")} - progress.keys():
        step, rate = values[f"{path}/step"], values.get(f"{path}/assigned_rate")
        progress[path] = {"step": step, "rate": rate, "moments": _listed(f"{path}/moments", tensors)}
    # A layer's tuning was among its attributes. Other units have no tuning, and pass these over.
    for key, value in [*values.items()]:
        path, _, name = key.rpartition("/")
        if name in ("frozen", "rate_factor", "weight_decay"):
            values[f"{path}/_tuning/{name}"] = value
    checkpoint = {"state": facts.pop("learned"), "values": values, "progress": progress}
    return facts | {"format": 3, "checkpoint": checkpoint}, tensors


def _listed(prefix: str, tensors: Tensors) -> list[dict[str, str]]:
    """References to the tensors PREFIX/0, PREFIX/1 and so on."""
    count = sum(key.rpartition("/")[0] == prefix for key in tensors)
    return [{"tensor": f"{prefix}/{number}"} for number in range(count)]
