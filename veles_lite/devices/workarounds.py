"""Settings that steer OpenCL compilers around their known faults."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Workarounds:
    options: tuple[str, ...] = ()
    """For the compiler."""
    variables: dict[str, str] = field(default_factory=dict)
    """For the environment."""

    def __str__(self) -> str:
        """For a key, since kernels that were built without them may be wrong."""
        return "".join(f" {setting}" for setting in (*self.options, *self.variables.items()))


def workarounds(driver: str) -> Workarounds:
    """`driver` is like "PoCL 7.1"."""
    found = re.match(r"(\w+) (\d+)\.", driver)
    name, major = (found[1], int(found[2])) if found else ("", 0)
    if name == "PoCL" and major >= 7:
        # Its usual loops over work-items may take the first one's side of a branch for all, and so read out of bounds.
        return Workarounds(variables={"POCL_WORK_GROUP_METHOD": "cbs"})
    if name == "rusticl" and major >= 25:
        # Mesa drops the stores to a struct that only a copy of it reads, and clang's inliner copies arguments. So Mesa
        # is left to inline. Version 22 needs clang's copies, since it lets a function change its caller's struct.
        return Workarounds(options=("-disable-llvm-passes",))
    return Workarounds()
