"""Plans Fourier transforms, as passes of algebra/fourier.cl."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.fourier import FourierOfParts, pass_lengths
from veles_lite.compiler.lowering.algebra import on_lanes
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.kernels.free_sizes import require_fixed
from veles_lite.kernels.launch import Launch
from veles_lite.ops.fourier import RealFourier, prime_factors, roots_of_unity


@lowers(FourierOfParts)
def _fourier(site: Site, op: FourierOfParts) -> Iterator[Launch]:
    target, dtype, transform = site.target, site.node.inputs[0].dtype, op.transform
    is_real = isinstance(transform, RealFourier)
    outer, length, inner = op.space
    require_fixed(target.free, length, inner)
    lengths = [length] if is_real else pass_lengths(target, length, outer * inner)

    def table(roots: Values, axis: int = -1) -> Array:
        return Array.constant(np.stack([roots.real, roots.imag], axis).astype(dtype))

    sources: Sequence[Array | None] = [*site.inputs, None][:2]
    in_pairs, done = op.reads_pairs, 1
    for points in lengths:
        is_last = done * points == length
        results: Sequence[Array | None] = [*map(site.placement.wanted, site.node.outputs)]
        if not is_last:
            results = [Array.temporary((outer, length, inner), dtype) for _ in range(2)]
        block = done if target.shapes == "gpu" else target.width if done % target.width == 0 and inner == 1 else 1
        twiddles = None
        if is_real:
            twiddles = table(roots_of_unity(np.arange(points), 2 * points))
        elif done > 1:
            powers = np.arange(done).reshape(-1, 1, block) * np.arange(points)[:, None]
            twiddles = table(roots_of_unity(powers, done * points), -2)
        writes = [*results, None][:2]
        stages = _stages(points)
        constants = {
            "POINTS": points,
            "STAGES(X)": " ".join(f"X({radix}, {run})" for radix, run in stages),
            "LARGEST_RADIX": max(8, *(radix for radix, _ in stages)),
            "INVERSE": transform.inverse,
            "REAL": is_real,
            "SCALE": (transform.scale if is_last else 1.0) / (2 if is_real and not transform.inverse else 1),
            "IN_STEP": length // points * inner,
            "OUT_STEP": done * inner,
            "IN_PARTS": 1 + in_pairs,
            "OUT_PARTS": 3 - len(results),
            "HAS_IMAGINARY_INPUT": sources[1] is not None,
            "HAS_OUTPUT": writes[0] is not None,
            "HAS_IMAGINARY_OUTPUT": writes[1] is not None,
            "DONE": done,
            "INNER": inner,
            "BLOCK": block,
        }
        reads = [*sources, table(roots_of_unity(np.arange(points), points)), twiddles]
        launch = Launch("algebra/fourier.cl", grid=0, reads=reads, writes=writes, constants=constants)
        yield on_lanes(target, launch, outer * inner * length // points, 2 * (points + is_real))
        sources, in_pairs, done = writes, False, done * points


def _stages(points: int) -> list[tuple[int, int]]:
    """Each one's radix, and the length of the runs that it splits."""
    factors = prime_factors(points)
    assert factors is not None
    eights, twos = divmod(factors.count(2), 3)
    even = [8] * (eights - 1) + [4, 4] if twos == 1 and eights else [8] * eights + [[], [2], [4]][twos]
    radices = even + [factor for factor in factors if factor > 2]
    return [(radix, math.prod(radices[place:])) for place, radix in enumerate(radices)]
