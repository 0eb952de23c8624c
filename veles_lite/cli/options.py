"""Options that several commands take."""

from typing import Annotated

import typer

DeviceSpec = Annotated[
    str,
    typer.Option(help="auto, numpy, opencl or cuda, optionally with :INDEX, :gpu, :cpu or :PART-OF-A-NAME."),
]
WorkflowName = Annotated[str, typer.Argument(metavar="WORKFLOW", help="A Python file, or a bundled workflow's name.")]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Parameters of the workflow function.")
]
Replay = Annotated[bool, typer.Option(help="On CUDA, replay each step as a graph.")]
