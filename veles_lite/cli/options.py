"""Options that several commands take."""

from typing import Annotated

import typer

DeviceSpec = Annotated[
    str,
    typer.Option(help="auto, cpu, opencl, cuda or numpy, optionally with :INDEX, :gpu, :cpu or :PART-OF-A-NAME."),
]
WorkflowName = Annotated[str, typer.Argument(metavar="WORKFLOW", help="A Python file, or a bundled workflow's name.")]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Parameters of the workflow function.")
]
Replay = Annotated[bool, typer.Option(help="Hand each step to the device as a whole: on CUDA, as a graph.")]
Threads = Annotated[
    int | None, typer.Option(min=1, help="For the cpu device. By default, one for each core that may be used.")
]
Tune = Annotated[bool, typer.Option(help="On a GPU, time a few variants of each kernel at its first use.")]
