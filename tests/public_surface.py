"""All that programs and stored files may rely on, a line each. Run as a script, it prints public_surface.txt."""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import typer
from typer.testing import CliRunner

import veles_lite
import veles_lite.estimators
import veles_lite.testing
from veles_lite import ops, units
from veles_lite.cli.app import app
from veles_lite.cli.workflow_file import bundled, load_workflow
from veles_lite.data import preprocessing
from veles_lite.data.signature import Signature
from veles_lite.flow.registry import unit_types
from veles_lite.flow.unit import name_stem
from veles_lite.serving.openapi import describe

# The documented members, by an object that has them. Any other attribute may change.
MEMBERS = {
    "Unit": "MAPPING STATE UNIT_ARGUMENTS name gate_block gate_skip initialize run link_from unlink_from link_attrs "
    "demand describe state random path THREADED on_device",
    "Workflow": "start_point end_point graph units profile __getitem__ walk initialize run",
    "KernelUnit": "prepare launches numpy_init numpy_run ocl_init ocl_run cuda_init cuda_run",
    "Array": "zeros allocated shape size dtype allocate read write keep buffer",
    "Bool": "set",
    "Device": "backend name driver kind reason dtype synchronize",
    "Tensor": "gradient parts",
    "OpsUnit": "output",
    "Value": "shape dtype ndim size T mT reshape transpose swapaxes squeeze astype clip sum mean max min var std prod "
    "any all argmax argmin real imag conj",
    "Layer": "RUNNING device input output frozen output_shape output_lengths numpy_forward numpy_backward "
    "forward_launches backward_launches input_gradient live dtype parameters freeze tune __call__ one backward twin "
    "forward parameter add_loss",
    "Activation": "FILE SLOPE_NEEDS_INPUT function derivative constants",
    "MaxPooling": "input_offset",
    "Depooling": "output_offset output_shape_source",
    "Split": "x y weights",
    "History": "plot",
    "LSTM": "memory __call__",
    "Sequential": "layers output parameters state freeze tune twin __call__ one backward",
    "Loss": "input target value __call__ backward take_score forward predict",
    "Optimizer": "rate step steps_per_epoch epochs history parameters DECOUPLED_DECAY moment_count corrections "
    "direction update minimize",
    "Schedule": "at",
    "Sequences": "lengths padded shape",
    "Dataset": "train validation test splits classes preprocessing reconstruction merge_validation folds class_weights",
    "Loader": "output target indices training pass_ended split epoch steps_per_epoch weights",
    "Decision": "epoch_ended complete history best test",
    "Training": "data layers loader loss optimizer decision ranks batch_size epochs settings fit predict evaluate save "
    "stop refit as_model",
    "KohonenTrainer": "winners",
    "GibbsStep": "visible hidden done",
    "Ranks": "rank size leads",
    "Model": "layers classes preprocessing network predict evaluate export gradient generate spans precision",
    "Ensemble": "models classes predict evaluate",
}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def examples(folder):
    relu = units.Relu()
    training = units.Training(
        units.load_dataset("digits"), [relu, units.FullyConnected(10)], units.SoftmaxCrossEntropy()
    )
    training.epochs = 1
    training.fit("numpy", out=folder)
    both = units.load_model([folder / "best.safetensors"] * 2, "numpy")
    found = [training, training.data, training.loader, training.decision, training.ranks, both, both.models[0]]
    found += [units.MaxPooling(), units.LSTM(1), units.Sequential(units.Relu()), units.Sequences([[1]]), units.Tensor()]
    found += [veles_lite.Unit(), veles_lite.Workflow(), veles_lite.KernelUnit(), veles_lite.Bool(), units.Schedule(1)]
    found += [training.decision.history, training.data.test, depooling := units.Depooling(units.MaxPooling())]
    found += [units.KohonenTrainer(), units.GibbsStep()]
    depooling.output_shape_source = relu.output
    named = {"Layer": relu, "Activation": relu, "Array": relu.output, "Device": training.device, "Loss": training.loss}
    named |= {"Value": ops.zeros((1, 1)), "OpsUnit": type("Own", (veles_lite.OpsUnit,), {"forward": lambda self: 0})()}
    return {type(one).__name__: one for one in found} | named | {"Optimizer": training.optimizer}


def printed_fields(folder):
    def output(command, *arguments):
        return CliRunner().invoke(app, [command, f"{folder}/best.safetensors", *arguments]).stdout.partition("\n")[0]

    np.save(samples := f"{folder}/x.npy", np.zeros((1, 8, 8, 1)))
    yield f"predict {output('predict', samples, '--device', 'numpy')}"
    for command, data, form in (("predict", samples, "jsonl"), ("evaluate", "digits", "json")):
        yield " ".join([command, form, *json.loads(output(command, data, "--device", "numpy", "--format", form))])
    output("export", f"{folder}/a.onnx")
    file = onnx.load(folder / "a.onnx")
    yield " ".join(
        ["export", file.graph.input[0].name, file.graph.output[0].name, *(p.key for p in file.metadata_props)]
    )


def lines():
    for module in (veles_lite, ops, ops.fft, ops.linalg, units, veles_lite.testing, veles_lite.estimators):
        for name in module.__all__:
            item = getattr(module, name)
            function = item.__init__ if isinstance(item, type) else item
            callable_by_users = inspect.isfunction(function) and name not in ("Model", "Value")
            yield f"{module.__name__}.{name}{signature(function) if callable_by_users else ''}"
    with tempfile.TemporaryDirectory() as folder:
        for owner, example in sorted(examples(Path(folder)).items()):
            for name in MEMBERS[owner].split():
                member = getattr(example, name)
                yield f"{owner}.{name}{signature(member) if inspect.ismethod(member) else ''}"
        for file in sorted(path.name for path in Path(folder).glob("[!.]*")):
            fields = json.loads(Path(folder, file).read_text()) if ".json" in file else [""]
            yield from (f"file {file} {field}".strip() for field in fields)
        yield from printed_fields(Path(folder))
    # Snapshots and ONNX files hold these by their fields' names.
    for kind in (Signature, *filter(dataclasses.is_dataclass, vars(preprocessing).values())):
        yield f"stored {kind.__name__}{signature(kind)}"
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            default = f" = {parameter.default}" if parameter.opts[0].startswith("-") else ""
            yield f"command {name} {' '.join(parameter.opts + parameter.secondary_opts)}{default}"
        yield f"command {name}"
    for path, methods in describe([])["paths"].items():
        yield f"route {' '.join(methods)} {path}"
    for name in bundled():
        yield f"workflow {name}{signature(load_workflow(name).function)}"
    for name, kind in sorted(unit_types().items()):
        if kind.__module__.startswith("veles_lite."):
            stored = "" if kind.__name__ in veles_lite.__all__ + units.__all__ else signature(kind.__init__)
            yield " ".join([f"type {name} {kind.__name__}{stored} named {name_stem(kind)}", *kind.STATE])


if __name__ == "__main__":
    print("\n".join(lines()))
