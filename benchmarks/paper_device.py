"""A device on paper, for looking at plans."""

from collections.abc import Sequence

from veles_lite import Target
from veles_lite.array import Values
from veles_lite.devices.device import Buffer, Kernel, KernelDevice

H100 = Target(
    "gpu",
    1,
    132,
    1024,
    48 * 1024,
    80 * 2**30,
    frozenset(["tf32", "bfloat16"]),
    argument_limit=512,
    dynamic_local_memory=227 * 1024,
)


class PaperDevice(KernelDevice):
    """Lets a workflow plan its launches, and does nothing with them."""

    name, driver, compiler = "paper", "none", "none"

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.backend = target, "cuda" if target.shapes == "gpu" else "cpu"

    def kernel(self, source: str, name: str) -> Kernel:
        return Kernel(None, self.target.group_limit, None)

    def allocate(self, size: int) -> Buffer:
        return size

    def constant_buffer(self, values: Values) -> Buffer:
        return values.nbytes

    def bind(
        self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int, sizes: Sequence[int] = ()
    ) -> object:
        return None

    def submit(self, launches: tuple[object, ...]) -> None:
        """Planning packs constant weights."""

    def _refuse(self, *arguments: Values) -> None:
        raise NotImplementedError("A paper device runs nothing.")

    region = upload = download = copy = compile = load = _refuse
