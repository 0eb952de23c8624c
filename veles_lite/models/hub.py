"""Models by name, from the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path

from veles_lite.errors import VelesError, extra

_SECONDS_TO_ANSWER = 3
# The Hub's first models are still known without their owners.
_FIRST_MODELS = {
    r"gpt2(-medium|-large|-xl)?": "openai-community",
    r"distil(gpt2|roberta-base|bert-base-[\w-]+)": "distilbert",
    r"bert-(base|large)-[\w-]+": "google-bert",
    r"(xlm-)?roberta-(base|large)[\w-]*": "FacebookAI",
}
_CAUSES = {
    "RepositoryNotFoundError": "no such model is found. Check its name, or if it is private, run `hf auth login`.",
    "GatedRepoError": "it is gated. Accept its terms on its page, and log in with `hf auth login`.",
    "RevisionNotFoundError": "it has no such revision.",
}


def is_a_name(source: object) -> bool:
    """A misspelt path shouldn't go to the network."""
    if not isinstance(source, str) or os.path.exists(source) or source.endswith(".safetensors"):
        return False
    name, revision = parts_of(source)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", revision):
        return False
    return not source.startswith(name) or not Path(name).parent.exists()


def parts_of(source: str) -> tuple[str, str]:
    """The repository and the revision of NAME or NAME@revision."""
    name, _, revision = source.partition("@")
    owner = next((owner for pattern, owner in _FIRST_MODELS.items() if re.fullmatch(pattern, name)), None)
    return f"{owner}/{name}" if owner else name, revision or "main"


def download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """The folder of a model, with those of these files that it has. The folder is named after its commit."""
    hub, (repository, revision) = extra("huggingface_hub", "pretrained"), parts_of(name)
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=patterns, revision=commit or revision))
    except Exception as error:  # the hub's own, and those of its HTTP client
        cause = _cause(error)
        raise VelesError(f"it is no file here, and can't be downloaded from the Hugging Face Hub: {cause}") from None


def files_of(name: str, folder: Path) -> list[str]:
    """All that the Hub has of a folder from `download`, or if it doesn't answer, those that are here."""
    try:
        return [*extra("huggingface_hub", "pretrained").list_repo_files(parts_of(name)[0], revision=folder.name)]
    except Exception:  # as in `download`
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _cause(error: BaseException) -> str:
    """The library's first line is a status code, or says only that its cache has nothing either."""
    while type(error).__name__ not in _CAUSES and error.__cause__ is not None:
        error = error.__cause__
    return _CAUSES.get(type(error).__name__) or str(error).strip().partition("\n")[0] or type(error).__name__


def is_current(name: str, folder: Path) -> bool:
    """Whether `download` would give this folder again. In any doubt, as about a private model, it says no.

    One request tells, which takes a fraction of the time that importing the Hub's library does.
    """
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    if (revision := parts_of(name)[1]) == folder.name:  # a commit never changes
        return True
    try:
        if (folder.parent.parent / "refs" / revision).read_text(encoding="ascii") != folder.name:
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
    from urllib.parse import quote
    from urllib.request import urlopen

    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    repository, revision = parts_of(name)
    address = f"{endpoint}/api/models/{repository}/revision/{quote(revision, safe='')}?expand=sha"
    try:
        with urlopen(address, timeout=_SECONDS_TO_ANSWER) as answer:
            return json.load(answer)["sha"]
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return None
