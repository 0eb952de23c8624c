"""Options that several commands take."""

from typing import Annotated

import typer

DeviceSpec = Annotated[
    str,
    typer.Option(help="auto, numpy, opencl or cuda, optionally with :INDEX, :gpu, :cpu or :PART-OF-A-NAME."),
]
