"""Models by name, from the Hugging Face Hub."""

import re
from pathlib import Path

from veles_lite.errors import VelesError, extra


def is_a_name(source: object) -> bool:
    """A misspelt path shouldn't go to the network."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return False
    return not source.endswith(".safetensors") and not Path(source).parent.exists()


def download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """The folder of a model, with those of these files that it has. The folder is named after its commit."""
    hub = extra("huggingface_hub", "pretrained")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, revision=commit))
    except Exception as error:  # the hub's own, and those of its HTTP client
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise VelesError(f"it is no file here, and can't be downloaded from the Hugging Face Hub: {cause}") from None
