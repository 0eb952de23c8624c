"""The one way to write a user's file, and the one way to have a folder to oneself."""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from veles_lite.errors import VelesError

_RETRIES, _RETRY_SECONDS = 50, 0.1


def replace_file(path: Path, content: bytes, *, new: bool = False) -> None:
    with replacing(path, new=new) as file:
        file.write(content)


@contextmanager
def replacing(path: Path, *, new: bool = False) -> Iterator[BinaryIO]:
    """A file to write, which takes the path's place only if all goes well. Each writer has a draft of its own.

    With `new`, it never replaces another file, even one that appeared meanwhile.
    """
    draft = path.with_name(f"{_draft_prefix(path)}{os.urandom(6).hex()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if new:
            _reserve(path)
        _replace(draft, path)
    except OSError as error:
        earlier = " The earlier one is intact." if path.is_file() else ""
        raise VelesError(f"{path} can't be written: {error.strerror}.{earlier}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def require_new(path: Path) -> None:
    """Call it before the work whose result `replacing(path, new=True)` would refuse."""
    if path.is_file():
        raise _exists(path)


def remove_drafts(path: Path) -> None:
    """Removes what killed writers of the file left behind. Call it only in a claimed folder."""
    for draft in path.parent.glob(f"{glob.escape(_draft_prefix(path))}*part"):
        draft.unlink(missing_ok=True)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other claims out. The system lifts the claim if the process is killed."""
    import filelock  # slow to import

    with ExitStack() as stack:
        with writing_into(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
            except filelock.Timeout:
                raise VelesError(f"another run is using {folder}. Wait for it, or choose another folder.") from None
        yield


@contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VelesError(f"it can't write into {folder}: {error.strerror}.") from None


def _draft_prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # the whole of a long name would leave no room for the rest


def _reserve(path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _exists(path) from None


def _exists(path: Path) -> VelesError:
    return VelesError(f"{path} exists already. Remove it, or choose another name.")


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while anything, such as a prediction or a virus scanner, is reading the old file."""
    for _ in range(_RETRIES):
        with suppress(PermissionError):
            draft.replace(path)
            return
        time.sleep(_RETRY_SECONDS)
    draft.replace(path)
