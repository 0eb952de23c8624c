"""Models by name, from the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path

from veles_lite.errors import VelesError, extra

_SECONDS_TO_ANSWER = 3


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


def is_current(name: str, folder: Path) -> bool:
    """Whether `download` would give this folder again. In any doubt, as about a private model, it says no.

    One request tells, which takes a fraction of the time that importing the Hub's library does.
    """
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    try:
        if (folder.parent.parent / "refs" / "main").read_text(encoding="ascii") != folder.name:
            return False
    except (OSError, ValueError):
        return False
    return offline.upper() in ("1", "ON", "YES", "TRUE") or _latest_commit(name) == folder.name


def settings() -> dict[str, str]:
    """The variables that say which Hub is meant, and where its cache is."""
    names = "HF_ENDPOINT HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE XDG_CACHE_HOME HOME USERPROFILE"
    return {name: os.environ.get(name, "") for name in names.split()}


def _latest_commit(name: str) -> object:
    from http.client import HTTPException
    from urllib.request import urlopen

    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    try:
        with urlopen(f"{endpoint}/api/models/{name}/revision/main?expand=sha", timeout=_SECONDS_TO_ANSWER) as answer:
            return json.load(answer)["sha"]
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return None
