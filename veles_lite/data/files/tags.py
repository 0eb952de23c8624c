"""Labels that hold several tags, such as "rust scab" or "cat; indoors"."""

import re
from collections import Counter
from collections.abc import Collection

from veles_lite.data.files.loaded import tidy

_LIST = re.compile(r"\[(.*)\]", re.DOTALL)
_RANGE = re.compile(r"\(.*,.*]|\[.*,.*\)")
"""As pandas names its bins."""
# Names of classes have commas and spaces too. Of the labels with such a mark, this fraction must be made of parts that
# other labels have as well.
_LEAST_RECURRING = {"|": 0.0, ";": 0.0, ",": 0.5, " ": 0.9}


def tags_of(label: str, separator: str) -> list[str]:
    """A label may also be a list, as Python and JSON write one."""
    if listed := _LIST.fullmatch(label.strip()):
        parts = [part.strip().strip("'\"") for part in listed[1].split(",")]
    else:
        parts = label.split(None if separator == " " else separator)
    return [*filter(None, map(tidy, parts))]


def separator_of(labels: Collection[str]) -> str | None:
    """What stands between the tags of these labels, or None if each is one class."""
    distinct = {tidy(label).casefold() for label in labels} - {""}
    if any(_RANGE.fullmatch(label) for label in distinct):
        return None
    if distinct and all(label.endswith("]") and re.match(r"""\[\s*['"\]\d]""", label) for label in distinct):
        return "," if any("," in label for label in distinct) else None
    for separator, least in _LEAST_RECURRING.items():
        groups = {frozenset(tags_of(label, separator)) for label in distinct}
        if not (joined := [group for group in groups if len(group) > 1]):
            continue
        uses = Counter(tag for group in groups for tag in group)
        recurring = sum(all(uses[tag] > 1 for tag in group) for group in joined)
        # Names such as "red oak" and "white pine" all have as many words, or more words than there are names.
        are_names = separator == " " and (len({*map(len, groups)}) == 1 or len(uses) >= len(groups))
        if max(uses.values()) > 1 and recurring >= least * len(joined) and not are_names:
            return separator
    return None
