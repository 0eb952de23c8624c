"""`ops` follows numpy: its types, its edge cases and its indexing."""

import warnings

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Array, BadFormatError, OpsUnit, ops
from veles_lite.testing import assert_close, check_parity

RNG = np.random.default_rng(0)
ARRAYS = {
    "f": RNG.choice([-2.5, -1, -0.0, 0.5, 1.5, 3], (3, 4, 19)).astype(np.float32),
    "h": RNG.choice([np.nan, np.inf, -np.inf, 0, 1, -2], (3, 4, 19), p=[0.04] * 3 + [0.88 / 3] * 3).astype(np.float32),
    "i": RNG.integers(-9, 9, (3, 4, 19), np.int32),
    "c": RNG.integers(-128, 128, (4, 19), np.int8),
    "u": RNG.integers(256, size=(3, 1, 19), dtype=np.uint8),
    "b": RNG.random((3, 4, 1)) < 0.5,
}
GROUPS = {
    "promotion": "f + i; i * 2.5; u + 200; c + u; c * c; u - u[:1]; b * i; b + 1; i / 2; -c; abs(c); u / u[0]; i ** 3",
    "division": "i // 4; i % -4; i // i[0]; i % i[0]; f // 2; f % -2; u // 3; 7 // i; c % 5",
    "remainders": "(f * 1e8) % 3; f % m.inf; f % 0.1; f // 0.1; f // -0.3; h // f; h % f; f // h; f % h",
    "logic": "b & (i > 0); ~b | (f <= 0); b ^ (u != 3); i & 5; ~u; h == h; m.logical_or(i, f); m.logical_not(u)",
    "casts": "f.astype(m.int32); i.astype(m.uint8); u.astype(m.int8); h.astype(m.bool); b.astype(m.float32)",
    "rounding": "m.round(f); m.floor(f); m.ceil(f); m.sign(h); m.sign(i); m.clip(i, -2, 3); m.clip(h, -1, 0.5)",
    "rounded integers": "m.floor(i + 2**24); m.ceil(c); m.round(u); m.split(i, np.int64(3))[1]",
    "NaN": "m.maximum(h, f); m.minimum(f, h); m.isnan(h); m.isfinite(h); m.where(b, h, 1); h.max(-1); h.min((0, 1))",
    "reductions": "u.sum(); b.sum(1); c.max(0); i.prod(0); b.any(1); i.all(-1); i.mean((0, 2)); f.std(1, ddof=1)",
    "ties": "f.argmax(-1); i.argmin(1); h.argmax(2); f.argmax(); b.argmax(0, keepdims=True)",
    "slices": "f[1]; f[..., -1]; i[:, None, ::-2]; u[::2, :, 3:-2:5]; c.T; m.flip(f, (0, 2)); m.moveaxis(b, 0, -1)",
    "fancy indices": "f[[2, 0]]; f[:, [[1], [3]]]; f[[0, 2], :, [5, -1]]; f[1, :, [2, 3]]; c[:, i]; f[:, i[0] % 4, 2]",
    "indices of bytes": "f[u % 3, u % 4]; f[:, c % 4, c % 19]",
    "corners": "f[:, [1, 0, 2], ..., [0, 1, 2]]; (i[:2, 0] * 0.0 + m.arange(2)[:, None]).var(0, ddof=3)",
    "assembly": "m.concatenate([i, u], 1); m.stack([b, ~b], -1); m.tile(c, (2, 1, 2)); m.repeat(u, 3, 1); "
    "m.pad(i, 1, constant_values=7); m.pad(f, [(0, 1), (2, 0), (3, 3)], 'reflect'); m.split(f, [2, 9], -1)[1]",
    "rolls": "m.roll(f, 1); m.roll(i, -2, 1); m.roll(u, (1, -25), (0, -1)); m.roll(b, 3, (0, 2)); m.roll(c, (1, 2), 1)",
    "products": "f @ f.mT; f @ f[0, 0]; f[0, 0] @ f.mT; f[:, None] @ f.mT; f[0, 0] @ f[0, 1]",
    "inverse functions": "m.asin(f / 3); m.acos(h); m.atan(h); m.asinh(h); m.acosh(h); m.atanh(f / 3); m.atan2(h, f)",
    "more functions": "m.tan(f); m.sinh(h); m.cosh(h); m.log2(h); m.log10(f); m.hypot(h, f * 1e30); m.reciprocal(f); "
    "m.logaddexp(h, h[::-1]); m.logaddexp(f * 100, f); m.trunc(f); m.isinf(h); m.nextafter(f, h) > f",
    "signs": "m.signbit(f); m.copysign(h, f); m.signbit(f % -0.5); m.signbit(f // 2); m.logical_xor(i, b)",
    "bits": "i << abs(i); c >> 3; u << 5; i >> 40; u ** (u % 7); i ** abs(i[0])",
    "grids": "m.eye(3, 5, 1); m.tril(i, -1); m.triu(b); m.linspace(0, 1, 7); m.meshgrid(f[0, 0], f[0, :, 0])[1]",
    "more assembly": "m.unstack(c, axis=1)[3]; m.repeat(c, [2, 0, 1, 3], 0); m.repeat(b, 2); "
    "m.concat([u, c], axis=None); "
    "m.pad(c, (9, 2), 'symmetric'); m.moveaxis(f, (0, 1), (2, 0)); m.diff(i, 2, 1, 5); m.diff(b, axis=0)",
    "contractions": "m.tensordot(f, f, ([0, 2], [0, 2])); m.tensordot(f, f.T, 1); m.vecdot(f, f[0], axis=-2)",
    "empty values": "m.concat([f[:0], f]); f[:, 4:].sum(1); f[..., :0] @ f.mT[:, :0]; m.pad(i[:0], 1); b[3:].all(0)",
    "creation": "m.arange(5); m.arange(1, 2, 0.25); m.full((2, 3), 1.5); m.zeros_like(u); m.ones(3, m.int8)",
}


class Formulas(OpsUnit):
    def __init__(self, formulas):
        super().__init__()
        self.formulas = formulas

    def forward(self, f, h, i, c, u, b):
        names = {"m": ops, "np": np, **locals()}
        return {f"result{place}": eval(formula, names) for place, formula in enumerate(self.formulas)}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(
    "label", ["numpy", "cpu", "cuda", *(pytest.param(one, marks=pytest.mark.sweep) for one in ("opencl", "opencl-gpu"))]
)
def test_a_formula_gives_what_numpy_does(label, group):
    unit = Formulas(GROUPS[group].split("; "))
    vars(unit).update({name: Array(values) for name, values in ARRAYS.items()})
    unit.initialize(open_backend(label))
    unit.run()
    for place, formula in enumerate(unit.formulas):
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            expected, actual = eval(formula, {"m": np, "np": np, **ARRAYS}), getattr(unit, f"result{place}").read()
        # Where numpy makes up 64 bits, as for an index or a quotient of integers, we take 32.
        narrow = {"f": np.float32, "i": np.int32}.get(expected.dtype.kind) if expected.itemsize != 1 else None
        assert actual.dtype == narrow or (expected.dtype.kind != "f" and actual.dtype == expected.dtype), formula
        assert_close(actual + 0, expected + 0, formula)


class Walk(OpsUnit):
    def __init__(self):
        super().__init__()
        self.place, self.last = Array.zeros([5, 3]), Array.zeros([5, 3])

    def forward(self, place, last, drift):
        return {"place": place[::-1] + drift + ops.uniform(place.shape), "last": place, "output": (place - last).sum()}


def test_a_unit_may_read_what_it_writes(device):
    assert check_parity(Walk, device, firings=3, drift=(3,)) <= 1e-4


def test_an_array_keeps_its_shape():
    walk = Walk()
    walk.drift = Array.zeros([2, 1, 3])
    with pytest.raises(BadFormatError, match="reads 'place' as"):
        walk.initialize("numpy")


@pytest.mark.parametrize(
    ("shift", "axis", "message"),
    [(0.5, 0, "fixed whole numbers"), ((1, 2), (0, 1, 0), "don't pair up"), (1, 2, "no axis 2")],
)
def test_a_bad_roll_is_refused(shift, axis, message):
    with pytest.raises(BadFormatError, match=message):
        ops.roll(np.ones((2, 3)), shift, axis)


def test_an_index_just_out_of_range_gives_nan(device):
    class Take(OpsUnit):
        def forward(self, table, indices):
            return {"output": ops.take(table, indices, axis=1)}

    unit = Take()
    unit.table, unit.indices = Array(np.float32([[1, 2], [3, 4]])), Array(np.int32([-3, -2, 1, 2]))
    unit.initialize(device)
    unit.run()
    assert_close(unit.output.read(), [[np.nan, 1, 2, np.nan], [np.nan, 3, 4, np.nan]])


def test_no_backend_wraps_an_int64(device):
    class Next(OpsUnit):
        def forward(self, input):
            return input + 1

    unit = Next()
    unit.input = Array(np.array([2**33 + 5, 1]))
    unit.initialize(device)
    unit.run()
    assert unit.output.read().tolist() == [2**33 + 6, 2]
