"""ONNX's backend interface. The module itself is the backend, as `onnx.backend.test.BackendTest` takes one."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, DeviceError
from veles_lite.onnx.file import read_file
from veles_lite.onnx.float16 import half_outputs, widen_float16, widened
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.onnx.running.session import Session
from veles_lite.onnx.running.support import require_support
from veles_lite.ops.graph import DType
from veles_lite.selection import as_device


class Prepared(base.BackendRep):
    def __init__(self, session: Session, halves: Mapping[str, DType]) -> None:
        """`halves` are the types of the outputs that have 16 bits in the file."""
        self._session, self._halves = session, halves

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The inputs are a dict, a list in the graph's order, or a single array. Outputs go by place or by name."""
        file = self._session.file
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(file.inputs):
                raise BadFormatError(f"The graph takes {len(file.inputs)} inputs, not {len(listed)}.")
            inputs = dict(zip(file.inputs, listed, strict=True))
        results = self._session.run({name: widened(x) for name, x in inputs.items()})
        with np.errstate(over="ignore"):
            results |= {name: results[name].astype(dtype) for name, dtype in self._halves.items()}
        return base.namedtupledict("Outputs", file.graph.outputs)(*(results[name] for name in file.graph.outputs))


class Backend(base.Backend):
    """A device is ONNX's "CPU" or "CUDA", or any of ours."""

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            require_support(read_file(_in_float32(model)))
        except BadFormatError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: Device | str = "CPU", **kwargs: Any) -> Prepared:
        return Prepared(OnnxGraph.of(_in_float32(model)).session(_opened(device)), half_outputs(model))

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        types = [dtype for dtype, _ in outputs_info] if outputs_info else [None] * len(node.output)
        given, made = (
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) if dtype else 0, None
                )
                for name, dtype in ports
                if name
            ]
            for ports in (((name, x.dtype) for name, x in arrays.items()), zip(node.output, types, strict=True))
        )
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", given, made), opset_imports=[opset])
        return cls.prepare(model, device).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _opened(device)
        except DeviceError:
            return False
        return True


def _in_float32(model: ModelProto) -> ModelProto:
    widen_float16(copy := deepcopy(model))
    return copy


def _opened(device: Device | str) -> Device:
    return as_device(device.lower() if isinstance(device, str) and device.startswith(("CPU", "CUDA")) else device)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
