"""Workflow files: finding them, and calling their `workflow` function with settings from the command line."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import veles_lite.workflows
from veles_lite.cli.settings import parse_settings, settings_of
from veles_lite.errors import VelesError, suggest
from veles_lite.flow.workflow import Workflow


def bundled() -> dict[str, Path]:
    folder = Path(veles_lite.workflows.__file__).parent
    return {path.stem: path for path in sorted(folder.glob("[!_.]*.py"))}


@dataclass(frozen=True)
class WorkflowFile:
    path: Path
    summary: str
    function: Callable[..., object]

    def build(self, settings: Sequence[str]) -> Workflow:
        from veles_lite import Pipeline
        from veles_lite.units import Training

        values = parse_settings(self.function, settings)
        flow = self.function(**values)
        if not isinstance(flow, Workflow):
            raise VelesError(f"workflow() in {self.path} must return a Workflow, such as Training, not {flow!r}.")
        if isinstance(flow, Training | Pipeline):
            defaults = {name: parameter.default for name, parameter in settings_of(self.function).items()}
            flow.settings = {"workflow": self.path.name} | defaults | values | flow.settings
        return flow


def run_file(name: str) -> tuple[Path, ModuleType]:
    """Run a file, or a bundled workflow of that name."""
    path = Path(name).expanduser()
    if not path.is_file():
        if name not in bundled():
            near = [*bundled(), *map(str, path.parent.glob("*.py"))]
            raise VelesError(
                f"{name!r} is neither a file nor a bundled workflow.{suggest(name, near)} See `veles-lite list`."
            )
        path = bundled()[name]
    else:
        sys.path.insert(0, str(path.resolve().parent))  # it may import its neighbours, as any script may
    module = ModuleType(f"_workflow_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path.resolve()), module
    # Compiled from source each time: a cached .pyc misses an edit of the same length within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return path, module


def load_workflow(name: str) -> WorkflowFile:
    path, module = run_file(name)
    function = getattr(module, "workflow", None)
    if not callable(function):
        raise VelesError(f"{path} has no function named workflow. Define `def workflow(...)`, returning a Workflow.")
    return WorkflowFile(path, (inspect.getdoc(module) or "").partition("\n")[0], function)
