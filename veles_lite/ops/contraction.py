"""`einsum`: sums of products in Einstein's notation, as matrix products of two operands at a time."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import reductions
from veles_lite.ops.elementwise import astype, conj, promote
from veles_lite.ops.graph import Operand, Value
from veles_lite.ops.masks import refuse_padded
from veles_lite.ops.products import matmul
from veles_lite.ops.reductions import Axes
from veles_lite.ops.sizes import axes_of, is_one
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import expand_dims, moveaxis, reshape, squeeze, transpose

_MOST_OPERANDS = 32
_MOST_FOR_THE_BEST_ORDER = 5


class _Term(NamedTuple):
    """An operand, with a letter for each axis."""

    value: Value
    letters: str

    def size(self, letter: str) -> int:
        return self.value.shape[self.letters.index(letter)]

    def ordered(self, letters: str) -> Value:
        return transpose(self.value, [self.letters.index(letter) for letter in letters])


def einsum(subscripts: str, /, *operands: Operand, optimize: object = True) -> Value:
    """Sums of products in numpy's notation, as in `einsum("bij,bjk->bik", a, b)`.

    Several operands are always multiplied in a cheap order, so `optimize` changes nothing.
    """
    if not isinstance(subscripts, str) or not 1 <= len(operands) <= _MOST_OPERANDS:
        raise BadFormatError(f'einsum takes an equation such as "ij,jk->ik", and 1 to {_MOST_OPERANDS} operands.')
    values = promote(*operands)
    labels, wanted = _parsed(subscripts, values)
    terms = _without_broadcasts([_diagonals(_Term(*pair)) for pair in zip(values, labels, strict=True)])
    for places in _order(terms, wanted):
        *others, first = (terms.pop(place) for place in sorted(places, reverse=True))
        while others:
            second = others.pop()
            first = _contracted(first, second, wanted + "".join(term.letters for term in (*terms, *others)), wanted)
        terms.append(first)
    y = _summed(terms[0], wanted).ordered(wanted)
    return y if y.dtype == values[0].dtype else astype(y, values[0].dtype)


def tensordot(x1: Operand, x2: Operand, axes: int | tuple[Axes, Axes] = 2) -> Value:
    """The sums of products over pairs of axes: so many of x1's last and x2's first, or a list for each."""
    a, b = promote(x1, x2)
    first, second = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    first, second = axes_of(first, a.ndim), axes_of(second, b.ndim)
    if [a.padded_shape[axis] for axis in first] != [b.padded_shape[axis] for axis in second]:
        raise BadFormatError(f"the axes {axes!r} of {shape_text(a.shape)} and {shape_text(b.shape)} values differ.")
    left, partners = string.ascii_letters[: a.ndim], dict(zip(second, first, strict=True))
    right = "".join(string.ascii_letters[partners.get(axis, a.ndim + axis)] for axis in range(b.ndim))
    return einsum(f"{left},{right}->{_except(left, right)}{_except(right, left)}", a, b)


def vecdot(x1: Operand, x2: Operand, *, axis: int = -1) -> Value:
    """The dot products along an axis. The other axes broadcast, and complex x1 is conjugated."""
    a, b = (moveaxis(x, axis, -1) for x in promote(x1, x2))
    if a.padded_shape[-1] != b.padded_shape[-1]:
        raise BadFormatError(f"vectors of {a.shape[-1]} and of {b.shape[-1]} values have no dot product.")
    return einsum("...i,...i->...", conj(a), b)


def _parsed(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """The letters of each operand and of the result. Spare ones stand for an ellipsis, lined up from the last."""

    def mistake(why: str) -> BadFormatError:
        shapes = " and ".join(shape_text(x.shape) for x in operands)
        return BadFormatError(f"the equation {equation!r} doesn't fit operands of {shapes}: {why}.")

    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    if any({*part.replace("...", "", 1)} - {*string.ascii_letters} for part in (*parts, right)):
        raise mistake("each part is made of letters, and at most one ellipsis")
    if len(parts) != len(operands):
        raise mistake(f"it names {len(parts)} operands")
    hidden = [x.ndim - len(part) + 3 if "..." in part else 0 for part, x in zip(parts, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(0, *hidden)]
    labels = [part.replace("...", spare[len(spare) - count :]) for part, count in zip(parts, hidden, strict=True)]
    if [*map(len, labels)] != [x.ndim for x in operands]:
        raise mistake("each axis needs one letter")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    wanted = right.replace("...", spare)
    if len({*wanted}) < len(wanted) or not {*wanted} <= {*"".join(labels)}:
        raise mistake("each letter of the result must stand there once, and in some operand")
    if spare and "..." not in right:
        raise mistake("the result needs an ellipsis too")
    return labels, wanted


def _diagonals(term: _Term) -> _Term:
    """With no letter twice."""
    x, letters = term
    if (letter := next((letter for letter in letters if letters.count(letter) > 1), None)) is None:
        return term
    first, last = letters.index(letter), letters.rindex(letter)
    for axis in (first, last):
        refuse_padded(x.shape[axis], "take a diagonal")
    if x.shape[first] != x.shape[last]:
        raise BadFormatError(f"einsum's axes {letter!r} of a {shape_text(x.shape)} operand differ in size.")
    rest = [axis for axis in range(x.ndim) if axis not in (first, last)]
    flat = reshape(transpose(x, [*rest, first, last]), [*(x.shape[axis] for axis in rest), -1])
    return _diagonals(_Term(flat[..., :: x.shape[first] + 1], "".join(letters[axis] for axis in rest) + letter))


def _without_broadcasts(terms: Sequence[_Term]) -> list[_Term]:
    """Drops each axis of size 1 whose letter is longer in another operand."""
    longest: dict[str, int] = {}
    for letter, size in ((letter, term.size(letter)) for term in terms for letter in term.letters):
        if not is_one(size) and longest.setdefault(letter, extent(size)) != extent(size):
            shapes = " and ".join(shape_text(term.value.shape) for term in terms)
            raise BadFormatError(f"einsum's axes {letter!r} differ in size, in operands of {shapes}.")
    result = []
    for term in terms:
        dropped = [letter for letter in term.letters if letter in longest and is_one(term.size(letter))]
        result.append(_Term(squeeze(term.value, [*map(term.letters.index, dropped)]), _except(term.letters, dropped)))
    return result


def _order(terms: Sequence[_Term], wanted: str) -> Sequence[Sequence[int]]:
    """The places of the terms that each step multiplies. Their product goes to the end of the list."""
    if len(terms) <= 2:
        return [range(len(terms))]
    equation = f"{','.join(term.letters for term in terms)}->{wanted}"
    stand_ins = [np.broadcast_to(0, term.value.padded_shape) for term in terms]
    search = "optimal" if len(terms) <= _MOST_FOR_THE_BEST_ORDER else "greedy"
    return np.einsum_path(equation, *stand_ins, optimize=(search, 2**62))[0][1:]


def _summed(term: _Term, kept: str) -> _Term:
    if not (gone := _except(term.letters, kept)):
        return term
    return _Term(reductions.sum(term.value, [*map(term.letters.index, gone)]), _except(term.letters, gone))


def _contracted(a: _Term, b: _Term, kept: str, wanted: str) -> _Term:
    """The product of two terms, summed over all but the `kept` letters."""
    a, b = _summed(a, kept + b.letters), _summed(b, kept + a.letters)
    rows, columns = _except(a.letters, b.letters), _except(b.letters, a.letters)
    inner = _except(a.letters, kept)
    stack = _except(a.letters, rows + inner)
    if not (inner and (rows or columns)) or a.value.dtype.kind not in "fc":
        letters = "".join(letter for letter in dict.fromkeys(kept + inner) if letter in a.letters + b.letters)
        return _summed(_Term(_spread(a, letters) * _spread(b, letters), letters), kept)
    if rows and columns and wanted[-1:] == rows[-1]:  # so that the product needs no transposition
        a, b, rows, columns = b, a, columns, rows
    # A product by one matrix takes rows on several axes, and the time of sequences can't merge with their batch.
    left = _merged(a, [*stack, *(rows if rows and not stack else [rows]), inner])
    right = _merged(b, [*stack, inner, columns])
    sizes = [*map(a.size, stack + rows), *map(b.size, columns)]
    return _Term(reshape(matmul(left, right), sizes), stack + rows + columns)


def _spread(term: _Term, letters: str) -> Value:
    """With an axis for each of these letters."""
    missing = _except(letters, term.letters)
    return expand_dims(term.ordered(_except(letters, missing)), [*map(letters.index, missing)])


def _merged(term: _Term, groups: Sequence[str]) -> Value:
    """With one axis for each group of letters."""
    sizes = [term.size(group) if len(group) == 1 else math.prod(map(term.size, group)) for group in groups]
    return reshape(term.ordered("".join(groups)), sizes)


def _except(letters: str, others: Sequence[str]) -> str:
    return "".join(letter for letter in letters if letter not in others)
