"""What was released stays."""

from pathlib import Path

from tests import public_surface


def test_the_public_surface_is_as_pinned():
    """Add lines, and optional arguments at the end. Any other change to the file breaks someone's program."""
    pinned = Path(__file__).with_name("public_surface.txt").read_text(encoding="utf-8")
    assert list(public_surface.lines()) == pinned.splitlines()
