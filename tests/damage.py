"""Random edits of models' files. Snapshots get a fresh checksum, or nearly all would fail at that."""

import copy
import inspect
import json
import random
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from veles_lite import ops
from veles_lite.snapshot import _checksum, read_snapshot
from veles_lite.torch.operators.table import OPERATORS

# Text of the file, which must never reach a kernel's source.
MARKER = "1; from_the_file"
NUMBERS = [0, -1, 1, 2, 3, 7, 255, 10**4, 10**6, 4 * 10**7, 2**31 - 1, -(2**31), 10**12]
ODDITIES = [*NUMBERS, 0.5, -1e30, float("nan"), None, True, "", "same", "conv1", MARKER, [], [1], [[1, 2], [3]], {}]
INTEGERS = onnx.TensorProto.INT64, onnx.TensorProto.INT32
STEPS = [*ops.__all__, "index", "with_shape", "parameter", "call", "draw", "add_loss"]
STEPS += ["value_and_grad", "vmap", "custom_vjp", "functional_call"]


def places(tree):
    for key in [*tree] if isinstance(tree, dict) else range(min(len(tree), 40)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def edit_anything(facts, dice):
    spots = [spot for part in ("layers", "layers", "signature", "loss") for spot in places(facts[part])]
    for owner, key in dice.sample(spots, dice.choice([1, 1, 2])):
        other, its_key = dice.choice(spots)
        owner[key] = copy.deepcopy(other[its_key] if dice.random() < 0.2 else dice.choice(ODDITIES))


def edit_a_number(tree, dice):
    """A number for a number gets past the checks of types, to those of shapes and sizes."""
    if spots := [(owner, key) for owner, key in places(tree) if type(owner[key]) in (int, float)]:
        owner, key = dice.choice(spots)
        owner[key] = dice.choice([*NUMBERS, MARKER])


def edit_settings(facts, dice):
    edit_a_number([owner[key] for owner, key in places(facts) if key in ("settings", "signature")], dice)


def last_value(program, back=1):
    return {"value": [program["name"], -back] if "name" in program else -back}


def argument(dice, program, others):
    few = [dice.choice([1, 2, 4, -1, *NUMBERS]) for _ in range(dice.randint(1, 4))]
    batch, value = {"size": [0, 0, 1]}, last_value(program, dice.choice([0, 1, 1, 2]))
    if (functions := [other for other in others if "name" in other]) and dice.random() < 0.2:
        function = copy.deepcopy(dice.choice(functions))
        return dice.choice([{"function": function}, last_value(function)])
    return dice.choice([value, value, few[0], few[0], {"tuple": few}, {"tuple": [batch, *few]}, MARKER])


def edit_a_recorded_graph(facts, dice):
    programs = [
        owner for owner, key in places([facts["layers"], facts["loss"]]) if key == "result" and owner.get("steps")
    ]
    if not programs:
        return edit_settings(facts, dice)
    steps = (program := dice.choice(programs))["steps"]
    place = dice.randrange(len(steps))
    match dice.randrange(5):
        case 0:
            steps[place][0] = dice.choice(STEPS)
        case 1:
            edit_a_number(steps, dice)
        case 2 if arguments := steps[place][1]:
            arguments[dice.randrange(len(arguments))] = argument(dice, program, programs)
        case 3:
            steps[place : place + 1] = [steps[place]] * dice.choice([0, 2, 50])
        case _:
            arguments = [last_value(program), *(argument(dice, program, programs) for _ in range(dice.randrange(3)))]
            steps[place + 1 :] = [[dice.choice(STEPS), arguments, {}]] * dice.choice([1, 1, 40])
            program["result"] = last_value(program)
    return None


def damage_snapshot(source: Path, path: Path, dice: random.Random) -> None:
    snapshot = read_snapshot(source)
    facts, tensors = snapshot.facts, snapshot.tensors
    for owner, key in places([facts["layers"], facts["loss"]]):
        if key == "recording" and dice.random() < 0.9:
            owner["type"] = f"Undefined{owner['type']}"  # or its class would run in its place
    dice.choice([edit_anything, edit_settings, edit_a_recorded_graph, edit_a_recorded_graph])(facts, dice)
    if dice.random() < 0.1:
        values = tensors[key := dice.choice([*tensors])]
        tensors[key] = np.ascontiguousarray(
            dice.choice([values.ravel(), values[:-1], values.T, values.astype(np.int8)])
        )
    _save(facts, tensors, path)


def _save(facts, tensors, path):
    text = json.dumps(facts)
    safetensors.numpy.save_file(tensors, path, {"veles_lite": text, "veles_lite_crc32": _checksum(text, tensors)})


def with_graph_text(source: Path, path: Path, edit) -> None:
    """`edit` gets the JSON of the snapshot's PyTorch module, and gives another."""
    snapshot = read_snapshot(source)
    (key,) = (key for key in snapshot.tensors if key.endswith("graph"))
    text = edit(snapshot.tensors[key].tobytes().decode())
    _save(snapshot.facts, snapshot.tensors | {key: np.frombuffer(text.encode(), np.uint8)}, path)


def edit_a_step(steps, dice):
    """Mostly so that the graph stays well-formed, and gets as far as its operators."""
    place = dice.randrange(1, len(steps))
    step, earlier = steps[place]["Step"], [{"Ref": [other["Step"][0]]} for other in steps[:place]]
    few = [dice.choice([1, 2, 4, -1, *NUMBERS]) for _ in range(dice.randint(1, 3))]
    arguments = [dice.choice([*earlier[-2:], few, few, *few, [*earlier[-2:]], None, False, MARKER]) for _ in range(7)]
    match dice.randrange(4):
        case 0:
            edit_a_number(step, dice)
        case 1 if step[2]:
            step[2][dice.randrange(len(step[2]))] = arguments[0]
        case 2:
            step[1] = dice.choice([*OPERATORS])
        case _:
            name = dice.choice([*OPERATORS])
            count = len(inspect.getfullargspec(OPERATORS[name]).args) or dice.randint(1, 3)
            given = [dice.choice([earlier[-1], earlier[-1], *arguments]), *arguments][:count]
            step[1:] = name, given, {"dict": []}, step[4], None


def damage_a_module(source: Path, path: Path, dice: random.Random) -> None:
    def edit(text):
        tree = json.loads(text)
        if dice.random() < 0.2:
            owner, key = dice.choice([*places(tree)])
            owner[key] = dice.choice(ODDITIES)
        else:  # the usual variant for evaluation is the one that predicts
            edit_a_step(tree["Capture"][2][0]["Variant"][0]["Graph"][1], dice)
        return json.dumps(tree)

    with_graph_text(source, path, edit)


def graphs_in(graph):
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from graphs_in(attribute.g)


def damage_onnx(source: Path, path: Path, dice: random.Random) -> None:
    main = (model := onnx.load(source)).graph
    graph = dice.choice([*graphs_in(main)])
    node, tensor, number = dice.choice(graph.node), dice.choice(main.initializer), dice.choice(NUMBERS)
    attributes = [attribute for node in graph.node for attribute in node.attribute if attribute.ints or attribute.i]
    integers = [tensor for tensor in main.initializer if tensor.data_type in INTEGERS]
    match dice.randrange(7):
        case 0 if attributes and (attribute := dice.choice(attributes)).ints:
            attribute.ints[dice.randrange(len(attribute.ints))] = number
        case 0 | 1 if attributes:
            dice.choice(attributes).i = number
        case 2 if integers and (values := onnx.numpy_helper.to_array(tensor := dice.choice(integers)).copy()).size:
            values.flat[dice.randrange(values.size)] = np.int64(number).astype(values.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case 3:
            node.op_type = dice.choice(graph.node).op_type
        case 4 if node.input:
            node.input[dice.randrange(len(node.input))] = dice.choice(
                [tensor.name, "", (graph.input or main.input)[0].name]
            )
        case 5:
            tensor.dims[:] = dice.choice([tensor.dims[::-1], [*tensor.dims, 1], [number]])
        case _:
            model = None
    content = bytearray(model.SerializeToString() if model else source.read_bytes())
    for _ in range(0 if model else dice.choice([1, 3])):
        content[dice.randrange(len(content))] = dice.randrange(256)
    path.write_bytes(content)
