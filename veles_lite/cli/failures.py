"""How a warning or an exception reaches the user: a message, and their own lines of code if those were involved."""

import logging
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

import veles_lite
from veles_lite.errors import ON_THE_COMMAND_LINE, VelesError


def show_warnings() -> None:
    logging.getLogger("veles_lite").addHandler(logging.NullHandler())  # the commands print the device themselves
    for name in ("veles_lite.data", "veles_lite.run"):
        logging.getLogger(name).addHandler(logging.StreamHandler())


@contextmanager
def reported() -> Iterator[None]:
    token = ON_THE_COMMAND_LINE.set(True)
    try:
        yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(130) from None
    except (typer.Exit, BrokenPipeError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
        if isinstance(error, VelesError):
            message, frames = "\n".join([f"error: {error}", *getattr(error, "__notes__", ()), ""]), frames[-1:]
        elif isinstance(error, MemoryError):
            message = f"error: out of memory. {error}\n"
        elif frames or isinstance(error, SyntaxError | NotImplementedError | PermissionError):
            message = "".join(traceback.format_exception_only(error))
        else:
            raise  # a bug of ours, and the traceback is what a report needs
        print("".join(traceback.format_list(frames)) + message, end="", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        ON_THE_COMMAND_LINE.reset(token)


def _is_users(filename: str) -> bool:
    package = Path(veles_lite.__file__).parent
    ours = [package, *(Path(root) / name for root in veles_lite.__path__ for name in ("units", "workflows"))]
    libraries = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    path = Path(filename).resolve()
    return path.is_file() and not any(path.is_relative_to(folder.resolve()) for folder in ours + libraries)
