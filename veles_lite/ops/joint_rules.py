"""One gradient rule for several values, which gets all their gradients at once."""

import itertools
from collections.abc import Callable, Sequence

from veles_lite.ops.creation import zeros
from veles_lite.ops.graph import Gradients, Value, emit
from veles_lite.ops.masks import masked
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import named, with_shape


def with_joint_rule(
    results: Sequence[Value], name: str, operands: Sequence[Value], rule: Callable[..., Gradients]
) -> list[Value]:
    """As `named`, with `rule(dys, *operands)`.

    A `Named` has one output, so the gradients of several meet side by side in a bundle, whose values nothing computes.
    """
    if len(results) < 2:
        return [named(y, name, *operands, rule=lambda dy, y, *own: rule([masked(dy)], *own)) for y in results]
    shapes, ends = [y.shape for y in results], [*itertools.accumulate((y.padded_size for y in results), initial=0)]
    places = [Slice((range(start, stop),)) for start, stop in itertools.pairwise(ends)]

    def of_the_bundle(dy: Value, bundle: Value, *own: Value) -> Gradients:
        parts = (emit(place, [dy], (len(place.ranges[0]),)) for place in places)
        return rule([*map(with_shape, parts, shapes)], *own)

    def of_a_part(place: Slice) -> Callable[..., Gradients]:
        def into_the_bundle(dy: Value, y: Value, bundle: Value) -> Gradients:
            return [emit(Assemble(bundle.shape, (place,)), [with_shape(masked(dy), (dy.padded_size,))], bundle.shape)]

        return into_the_bundle

    bundle = named(zeros(ends[-1]), name, *operands, rule=of_the_bundle)
    return [named(y, "bundled", bundle, rule=of_a_part(place)) for y, place in zip(results, places, strict=True)]
