"""For the manual's reference: it leaves out the members of classes that tests/public_surface.txt doesn't promise."""

import re
from pathlib import Path

import griffe

_SURFACE = Path(__file__).parent.parent / "tests" / "public_surface.txt"


class PublicMembers(griffe.Extension):
    def __init__(self) -> None:
        self._promised = set(re.findall(r"^([A-Z]\w*)\.(\w+)", _SURFACE.read_text(encoding="utf-8"), re.MULTILINE))

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if not cls.decorators:  # a dataclass's fields are its arguments
            for name in [name for name in cls.members if name != "__init__" and (cls.name, name) not in self._promised]:
                cls.del_member(name)
