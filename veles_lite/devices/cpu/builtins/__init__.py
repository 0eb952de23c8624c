"""OpenCL C's types, macros and built-in functions, for a clang that ships none.

Parsing them all would take longer than compiling a kernel, so `header` gives only those that a source names. It picks
paragraphs from the .cl files here, each of which is a template:

- `floatn`, `as_intn`, `vloadn` and so on repeat the paragraph for each width, scalars included. `N` is that width.
- A leading `#for NAME in a b c` repeats it for each word. `integers` and `numbers` stand for lists of types.
  So do `reals` and `doubles`, whose copy for double is left out unless the source spells that type.
- Beside `TYPE`, `ITYPE` and `UTYPE` are the signed and unsigned integers of its size.

A paragraph can use what comes before it, in the order of FILES.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FILES = (
    *("shorthand.cl", "types.cl", "limits.cl", "conversions.cl", "memory.cl", "relational.cl", "integer.cl"),
    *("arithmetic.cl", "common.cl", "exponential.cl", "trigonometric.cl", "doubles.cl", "libm.cl", "geometric.cl"),
)

LIBM = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "fmod", "fmodf", "lgamma"),
    *("nextafterf", "remainder", "sin", "tan", "tgamma"),
    *("cosh", "erfc", "exp2", "log10", "nextafter", "sinh"),
    # LLVM calls these where the CPU has no instruction.
    *("ceil", "ceilf", "floor", "floorf", "fmaf", "fmaxf", "fminf", "rint", "rintf", "roundf", "trunc", "truncf"),
    *("fma", "fmax", "fmin", "round"),
)
"""The C library's functions that a header can import."""

_WIDTHS = (1, 2, 3, 4, 8, 16)
_INTEGERS = ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong"]
_LISTS = {"integers": _INTEGERS, "numbers": [*_INTEGERS, "float", "double"]}
_LISTS |= {"reals": ["float", "double"], "doubles": ["double"]}
_SIGNED = {name: name.removeprefix("u") for name in _INTEGERS} | {"float": "int", "double": "long"}
_RARE_TYPES = ("char", "short", "long", "double")

_PARAGRAPH = re.compile(r"(?:^.+\n)+", re.MULTILINE)
_LOOP = re.compile(r"^#for (\w+) in (.+)", re.MULTILINE)
_REALS = re.compile(r"^#for TYPE in (?:reals|doubles)", re.MULTILINE)
_DEFINED = re.compile(r"^(?:#define|BUILTIN \w+|OUTLINED \w+|typedef (?:unsigned )?\w+) (\w+)", re.MULTILINE)
_WIDTH_SUFFIX = re.compile(r"(char|short|int|long|float|double|vload|vstore)n(?![a-z])")
_WIDTH_NUMBER = re.compile(r"\bN\b")
_FLOAT_FUNCTION = re.compile(r"^BUILTIN \w+ ([a-z]\w*\(float \w+(?:, (?:float|int) \w+)*\))", re.MULTILINE)
_COMMENT = re.compile(r'//.*|/\*(?s:.*?)\*/|".*?"')
_PUNCTUATION_TO_SPACES = bytes(byte if chr(byte).isalnum() or chr(byte) == "_" else 32 for byte in range(256))


@dataclass(frozen=True, order=True)
class _Definition:
    """A paragraph, with its loops' variables filled in."""

    file: int
    line: int
    words: tuple[str, ...]
    """What the loops' variables stand for."""
    template: str
    only_with_doubles: bool


def header(source: str) -> str:
    """The text to put before a kernel's source, whose includes are already in place."""
    words = _words(source)
    spelled = " ".join(words).replace("double", "double long")  # doubles compare to longs
    absent = frozenset(name for name in _RARE_TYPES if name not in spelled)
    return _header(frozenset(words & _index().keys()), absent)


@cache
def _header(names: frozenset[str], absent: frozenset[str]) -> str:
    """Defines `names` and all that they use, for a source that never spells the `absent` types."""
    texts: dict[_Definition, str] = {}
    pending = {"cl_khr_fp64", *names}
    while pending:
        for definition in _index()[pending.pop()]:
            if definition not in texts:
                texts[definition], uses = _render(definition, absent)
                pending |= uses
    shorthand = [name for definition, text in texts.items() if definition.file == 0 for name in _DEFINED.findall(text)]
    return "".join([*(texts[key] for key in sorted(texts)), *(f"#undef {name}\n" for name in sorted(shorthand))])


@cache
def _render(definition: _Definition, absent: frozenset[str]) -> tuple[str, frozenset[str]]:
    """A definition's text for each width, and the names that it uses."""
    template = definition.template
    if definition.only_with_doubles and "double" in absent:
        return "", frozenset()
    # Scalar overloads always stay: without its own, an argument would silently convert to another's type.
    unused_vectors = "BUILTIN" in template and any(word.removeprefix("u") in absent for word in definition.words)
    widths = _WIDTHS if _WIDTH_SUFFIX.search(template) and not unused_vectors else (1,)
    text = "".join(
        f'#line {definition.line} "builtins/{FILES[definition.file]}"\n{_at_width(template, width)}' for width in widths
    )
    if "double" not in absent and not {"float", "double"} & set(definition.words):
        # For the same reason, a float function must refuse a double.
        for signature in _FLOAT_FUNCTION.findall(text):
            if any(other.only_with_doubles for other in _index()[signature.partition("(")[0]]):
                continue
            text += f"void {signature.replace('float ', 'double ')} __attribute__((overloadable, unavailable));\n"
    return text, frozenset(_words(text) & _index().keys())


@cache
def _index() -> dict[str, list[_Definition]]:
    """The definitions of each name. `as_float` leads to every width, since a source may paste one on."""
    index = defaultdict(list)
    for file, name in enumerate(FILES):
        text = Path(__file__).with_name(name).read_text(encoding="utf-8")
        for paragraph in _PARAGRAPH.finditer(text):
            line = text.count("\n", 0, paragraph.start()) + 1
            for words, template in _unroll(paragraph[0]):
                optional = "double" in words and bool(_REALS.search(paragraph[0]))
                for defined in set(_DEFINED.findall(template)):
                    for spelling in _spellings(defined):
                        index[spelling].append(_Definition(file, line, words, template, optional))
    return dict(index)


def _unroll(template: str, words: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each copy that a paragraph's `#for` lines ask for, with the words that were filled in."""
    if not (loop := _LOOP.search(template)):
        yield words, template
        return
    variable, body = loop[1], template.replace(loop[0], "", 1)
    for word in (word for item in loop[2].split() for word in _LISTS.get(item, [item])):
        copy = body
        if variable == "TYPE":
            copy = copy.replace("ITYPE", _SIGNED[word]).replace("UTYPE", f"u{_SIGNED[word]}")
        yield from _unroll(copy.replace(variable, word), (*words, word))


@cache
def _spellings(name: str) -> set[str]:
    return {_at_width(name, width) for width in _WIDTHS} if _WIDTH_SUFFIX.search(name) else {name}


def _at_width(template: str, width: int) -> str:
    suffix = str(width) if width > 1 else ""
    return _WIDTH_NUMBER.sub(str(width), _WIDTH_SUFFIX.sub(lambda match: match[1] + suffix, template))


def _words(text: str) -> set[str]:
    """The words outside comments and strings. Splitting is several times quicker than a search for words."""
    code = _COMMENT.sub(" ", text).encode("ascii", "replace")
    return set(code.translate(_PUNCTUATION_TO_SPACES).decode().split())
