"""What a file uses that is missing, as far as that shows without any shape."""

from collections.abc import Iterable, Iterator

from veles_lite.onnx.file import File, Graph, Node
from veles_lite.onnx.refusals import UnsupportedError
from veles_lite.onnx.running import operators  # noqa: F401 (they register)
from veles_lite.onnx.running.calls import OPERATORS
from veles_lite.onnx.running.tensors import TYPES, type_name

NEWEST_OPSET = 29
SHAPE_OPS = ("Shape", "Size")
# Their results vary from run to run, or take memory that their shapes don't show.
_NEVER_CONSTANT = ("Random", "Bernoulli", "Multinomial", "ImageDecoder", "Sequence", "String", "ai.", "com.")


def require_support(file: File) -> None:
    reasons = [
        f"an input of {type_name(port.dtype)}" if port.dtype else "an input that is no tensor"
        for port in file.inputs.values()
        if port.dtype is None or port.dtype not in TYPES
    ]
    if reasons := [*reasons, *_missing(file.graph, file.inputs)]:
        raise UnsupportedError(reasons)


def takes_doubles(file: File) -> bool:
    return any(port.dtype is not None and port.dtype.name == "float64" for port in file.inputs.values())


def is_a_function(node: Node) -> bool:
    """Whether the standard defines it by other operators."""
    schema = node.schema
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def is_foldable(node: Node) -> bool:
    """Whether ONNX's reference may compute it on constants, where we lack the operator."""
    return node.schema is not None and not node.subgraphs and not node.kind.startswith(_NEVER_CONSTANT)


def unsupported_features(node: Node) -> list[str]:
    if node.body is not None:
        return []
    if node.kind not in OPERATORS and not is_a_function(node):
        return [node.kind]
    if node.schema is not None and node.schema.since_version > NEWEST_OPSET:
        return [f"{node.kind} of operator set {node.schema.since_version}"]
    only = OPERATORS[node.kind].only if node.kind in OPERATORS else {}
    return [
        f"{node.kind} with {name}" + f"={value}" * (name in only)
        for name, value in node.attributes.items()
        if (node.schema and name not in node.schema.attributes) or (name in only and value not in only[name])
    ]


def _missing(graph: Graph, inputs: Iterable[str]) -> Iterator[str]:
    changing = {*inputs}
    for node in graph.needed(graph.outputs)[0]:
        if not is_foldable(node) or (node.kind not in SHAPE_OPS and changing.intersection(node.reads)):
            changing.update(node.outputs)
            yield from unsupported_features(node)
        for inner in filter(None, [*node.subgraphs, node.body]):
            yield from _missing(inner, [*inner.inputs, *changing.intersection(inner.captured)])
