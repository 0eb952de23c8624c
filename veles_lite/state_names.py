"""How a layer's state, and so a snapshot, names the weights of an ONNX file."""

from collections.abc import Iterable


def state_names(names: Iterable[str]) -> dict[str, str]:
    """The file's own names, with dots for slashes. A plain word gets a dot before it, so it is no other attribute."""
    found: dict[str, str] = {}
    for name in names:
        own = name.replace("/", ".")
        own = own if "." in own or ":" in own else f".{own}"
        while own in found:
            own += "."
        found[own] = name
    return {name: own for own, name in found.items()}
