"""The cpu device's OpenCL built-ins: their accuracy, their agreement with a driver's, and what `header` picks."""

import math
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import ziglang

from tests.backends import open_backend
from veles_lite import Array, DeviceError, Launch
from veles_lite.devices.cpu import CPUDevice, builtins
from veles_lite.devices.cpu.toolchain import Toolchain, host_toolchain
from veles_lite.kernels.launch import Grid
from veles_lite.kernels.program import Program

WIDTHS = (1, 2, 3, 4, 8, 16)
# Inputs come in multiples of this, which every width divides.
BLOCK = 48
# A scalar's vload and vstore, so that one text serves every width.
SCALAR_ACCESS = "#define vload(i, p) (p)[i]\n#define vstore(value, i, p) ((p)[i] = (value))\n"


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def run(tmp_path):
    def run(device, text, inputs, shape, dtype, grid=1):
        """What the kernel `test` writes."""
        file = tmp_path / "test.cl"
        file.write_text(SCALAR_ACCESS + text)
        reads = [Array(values) for values in inputs]
        result = Array(np.zeros(shape, dtype))
        Program(device, lambda target: [Launch(file, grid=grid, reads=reads, updates=[result])]).run()
        return result.read()

    return run


@cache
def cpu(processor="native"):
    if processor == "native":
        return open_backend("cpu")
    if host_toolchain().architecture != "x86_64":
        pytest.skip("every Arm processor has FMA")
    return CPUDevice(Toolchain("x86_64", sys.platform, processor))


def suffix(width):
    return str(width) if width > 1 else ""


def neighbours(values, reach):
    """The floats within `reach` steps of each value, with both signs."""
    bits = np.float32(values).view(np.int32)[:, None] + np.arange(-reach, reach + 1, dtype=np.int32)
    return np.concatenate([bits.view(np.float32).ravel(), -bits.view(np.float32).ravel()])


def ulps(actual, exact):
    """The error in the last place. NaN must be met exactly, and so must infinity unless `exact` is just short."""
    rounded, info, one = exact.astype(actual.dtype), np.finfo(actual.dtype), exact.dtype.type(1)
    exponent = np.where(exact == 0, info.minexp + 1, np.maximum(np.frexp(exact)[1], info.minexp + 1))
    limit, last_place = np.ldexp(one, info.maxexp), np.ldexp(one, exponent - info.nmant - 1)
    error = np.abs(np.clip(actual.astype(exact.dtype), -limit, limit) - exact) / last_place
    error = np.where(np.isfinite(rounded) & (np.signbit(actual) == np.signbit(exact)), error, np.inf)
    return np.where((np.isinf(rounded) & (actual == rounded)) | (np.isnan(actual) & np.isnan(exact)), 0, error)


def bits(values):
    """All NaNs count as one."""
    return np.where(np.isnan(values), np.nan, values).view(f"i{values.itemsize}")


# Accuracy, against float64


def from_math(function):
    return lambda x: np.fromiter(map(function, x.tolist()), np.float64, x.size)


# Each function's exact values, and its greatest error in ulp.
ACCURACY = {
    "exp": (np.exp, 2.5),
    "exp2": (np.exp2, 1.5),
    "exp10": (lambda x: 10.0**x, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2.5),
    "log10": (np.log10, 2.5),
    "log1p": (np.log1p, 1.5),
    "tanh": (np.tanh, 2),
    "sinh": (np.sinh, 0.6),
    "cosh": (np.cosh, 0.6),
    "erf": (from_math(math.erf), 1.5),
    "erfc": (from_math(math.erfc), 1),
    "sin": (np.sin, 0.6),
    "cos": (np.cos, 0.6),
    "tan": (np.tan, 0.6),
    "sqrt": (np.sqrt, 0.5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
}
ODD = {"tanh", "sinh", "erf", "sin", "tan"}
# The oldest x86-64 has neither FMA nor an instruction that rounds.
PROCESSORS = ["native", "x86-64"]

SPECIAL = np.float32([0, 1e-45, 2**-126, 0.5, 1, 1.5, 2, 2.5, 3, 2**23 + 1, 2**24, 2**31, 3.4028235e38, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])
# Where a formula gives way to another, or a result overflows or underflows.
SEAMS = [2**-25, 2**-12, 0.625, 0.5**0.5, 2**0.5, 4, 10, 10.5, 20, 89, 104.5, 126, 128, 149, 150, 151]
SEAMS += [log(2.0**power) for log in (math.log, math.log10) for power in (0.5, 126, 128, 129, 149, 150)]


def samples(count, seed):
    """Shuffled, so that ordinary and special values share vectors."""
    random = np.random.default_rng(seed)
    parts = [
        random.integers(2**32, size=count // 2, dtype=np.uint32).view(np.float32),
        random.choice([-1, 1], count // 2) * np.exp2(random.uniform(-6, 7.5, count // 2)),
        neighbours([*SPECIAL[:-1], *SEAMS], 40),
        neighbours(np.pi / 2 * np.round(np.exp2(random.uniform(0, 25, 2000))), 1),
    ]
    values = random.permutation(np.concatenate(parts, dtype=np.float32))
    return np.resize(values, -(-values.size // BLOCK) * BLOCK)


def evaluate(run, device, name, *arguments):
    """A function's results, which must have the same bits in every width."""
    count, letters, dtype = arguments[0].size, "xy"[: len(arguments)], arguments[0].dtype
    real = "double" if dtype == np.float64 else "float"
    text = f"KERNEL test({''.join(f'IN({real}) {letter}, ' for letter in letters)}OUT({real}) results) {{\n"
    for row, width in enumerate(WIDTHS):
        call = f"{name}({', '.join(f'vload{suffix(width)}(i, {letter})' for letter in letters)})"
        text += f"  ROLLED(i, {count // width}) vstore{suffix(width)}({call}, i, results + {row * count});\n"
    results = run(device, text + "}", arguments, (len(WIDTHS), count), dtype)
    assert (bits(results) == bits(results[0])).all()
    return results[0]


def assert_accurate(actual, exact, bound, *arguments):
    errors = ulps(actual, exact)
    worst = np.argmax(errors)
    assert errors[worst] <= bound, f"{actual[worst]} for {exact[worst]} at {[x[worst] for x in arguments]}"


@pytest.mark.parametrize("count", [100_000, pytest.param(3_000_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("name", ACCURACY)
def test_accuracy(run, name, processor, count):
    exact, bound = ACCURACY[name]
    x = samples(count, seed=0)
    x = np.concatenate([x, -x])
    y = evaluate(run, cpu(processor), name, x)
    assert_accurate(y, exact(x.astype(np.float64)), bound, x)
    if name in ODD:
        assert (bits(y[: x.size // 2]) == bits(-y[x.size // 2 :])).all()


@pytest.mark.parametrize("count", [100_000, pytest.param(3_000_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_accuracy_of_pow(run, processor, count):
    random = np.random.default_rng(1)
    x = np.concatenate([samples(count, seed=1), neighbours([1], 5000)])
    # Most exponents are chosen to spread the results over all the floats, and a little beyond.
    spread = np.float32(random.uniform(-152, 130, x.size) / np.log2(np.abs(x)))
    y = np.choose(random.integers(4, size=x.size), [spread, spread, np.round(spread), random.permutation(x)])
    pairs = np.concatenate([np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1)), [x, y]], axis=1)
    x, y = pairs[:, : pairs.shape[1] // BLOCK * BLOCK]
    # Widening makes signalling NaNs quiet, so that 1 to their power is 1.
    exact = np.power(x.astype(np.float64), y.astype(np.float64))
    assert_accurate(evaluate(run, cpu(processor), "pow", x, y), exact, 0.6, x, y)


# Accuracy of doubles, against long doubles

DOUBLE_ACCURACY = {
    "exp": (np.exp, 1.1),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2.5),
    "log1p": (np.log1p, 1.5),
    "tanh": (np.tanh, 3),
    "erf": (lambda x: from_math(math.erf)(x.astype(np.float64)).astype(x.dtype), 2),  # which is itself rounded
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "sqrt": (np.sqrt, 0.501),
    **{name: (getattr(np, name), 0) for name in ("floor", "ceil", "trunc", "rint")},
}
SPECIAL_DOUBLES = np.array([0, 5e-324, 2.0**-1022, 0.5, 1, 1.5, 2, 2.5, 3, 2**52 + 1, 2**53, sys.float_info.max])
SPECIAL_DOUBLES = np.concatenate([[*SPECIAL_DOUBLES, np.inf, np.nan], [*-SPECIAL_DOUBLES, -np.inf]])
DOUBLE_SEAMS = [2**-54, 2**-27, 0.5**0.5, 2**0.5, 6, 20, 40, 710, 745.7, 2**24]
DOUBLE_SEAMS += [power * math.log(2) for power in (0.5, 1022, 1023.5, 1024, 1074, 1075, 1075.5)]
needs_long_doubles = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="numpy has no wider type here")


def double_samples(count, seed):
    random = np.random.default_rng(seed)
    edges = np.concatenate([SPECIAL_DOUBLES, DOUBLE_SEAMS, np.pi / 2 * np.round(np.exp2(random.uniform(0, 25, 500)))])
    parts = [
        random.integers(2**64, size=count // 4, dtype=np.uint64).view(np.float64),
        np.exp2(random.uniform(-8, 10, count // 2)),
        np.exp2(random.uniform(-60, 26, count // 4)),
        (edges.view(np.int64)[:, None] + np.arange(-8, 9)).view(np.float64).ravel(),
    ]
    values = np.concatenate(parts)
    values = random.permutation(np.concatenate([values, -values])) * 1.0  # which makes signalling NaNs quiet
    return values[: values.size // BLOCK * BLOCK]


def with_special_pairs(x, y):
    pairs = np.concatenate([np.reshape(np.meshgrid(SPECIAL_DOUBLES, SPECIAL_DOUBLES), (2, -1)), [x, y]], axis=1)
    return pairs[:, : pairs.shape[1] // BLOCK * BLOCK]


@needs_long_doubles
@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("name", DOUBLE_ACCURACY)
def test_accuracy_in_doubles(run, name, processor, count):
    exact, bound = DOUBLE_ACCURACY[name]
    x = double_samples(count, seed=0)
    assert_accurate(evaluate(run, cpu(processor), name, x), exact(x.astype(np.longdouble)), bound, x)


@needs_long_doubles
@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_accuracy_of_pow_in_doubles(run, processor, count):
    random = np.random.default_rng(1)
    x = np.concatenate([double_samples(count, seed=1), random.uniform(0.7, 1.42, count)])
    spread = random.uniform(-1080, 1030, x.size) / np.log2(np.abs(x))
    choices = [spread, spread, np.round(spread), random.permutation(x)]
    x, y = with_special_pairs(x, np.choose(random.integers(4, size=x.size), choices))
    assert_accurate(evaluate(run, cpu(processor), "pow", x, y), np.power(x, y, dtype=np.longdouble), 1.5, x, y)


@needs_long_doubles
@pytest.mark.parametrize("processor", PROCESSORS)
def test_accuracy_of_hypot_in_doubles(run, processor):
    random, x = np.random.default_rng(3), double_samples(30_000, seed=3)
    choices = [x * random.uniform(-1, 1, x.size), random.permutation(x)]
    x, y = with_special_pairs(x, np.choose(random.integers(2, size=x.size), choices))
    assert_accurate(evaluate(run, cpu(processor), "hypot", x, y), np.hypot(x, y, dtype=np.longdouble), 1.5, x, y)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_remainder_of_doubles_is_exact(run, processor):
    random, y = np.random.default_rng(2), double_samples(30_000, seed=2)
    quotients = np.exp2(random.uniform(-2, 26, y.size))
    choices = [y * quotients, y * np.round(quotients), random.permutation(y)]
    x, y = with_special_pairs(np.choose(random.integers(3, size=y.size), choices), y)
    assert (bits(evaluate(run, cpu(processor), "fmod", x, y)) == bits(np.fmod(x, y))).all()


# Agreement with an OpenCL driver. In an expression, `#` is the width, x, y and z are vectors of the type under
# test, and s is a scalar of it. For floats, k is a vector of small ints.

INTEGERS = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
INTEGERS |= {"long": "i8", "ulong": "u8"}


def calls(names, arguments):
    return [f"{name}({arguments})" for name in names.split()]


ON_INTEGERS = [
    *calls("abs clz popcount", "x"),
    *calls("min max abs_diff add_sat sub_sat hadd rhadd mul_hi rotate", "x, y"),
    *calls("mad_hi mad_sat bitselect select", "x, y, z"),
    *("min(x, s)", "max(x, s)", "clamp(x, min(y, z), max(y, z))", "as_int#(convert_float#(x))"),
    *(f"convert_{name}#_sat(x)" for name in INTEGERS),
]
ON_SIGNED = ["any(x)", "all(x)"]
ON_INTS = ["mul24(x >> 9, y >> 9)", "mad24(x >> 9, y >> 9, z)", "upsample(x, as_uint#(y))"]
ON_NARROW = ["upsample(x, convert_UNSIGNED#(y))"]
ON_POWERS_OF_TWO = ["shuffle(x, abs(y))", "shuffle(x.s01, abs(y))", "shuffle2(x, y, abs(z))"]

FLOATS_TO_INTEGERS = [
    *calls("isnan isinf isfinite isnormal signbit", "x"),
    *calls("isequal isnotequal isgreater isgreaterequal isless islessequal islessgreater", "x, y"),
    *calls("isordered isunordered", "x, y"),
    *(f"convert_{name}#_sat(isnan(x) ? 0 : x)" for name in INTEGERS),
    *(f"convert_int#_{mode}(clamp(x, -1e9f, 1e9f))" for mode in ("rte", "rtz", "rtp", "rtn")),
    *(f"convert_uchar#_sat_{mode}(fmax(x, -5.0f))" for mode in ("rte", "rtz", "rtp", "rtn")),
    *("ilogb(isnan(x) || x == 0 ? 1 : x)", "(frexp(x, &k), k)"),
]
EXACT = [
    *calls("fabs floor ceil trunc rint round sign logb", "x"),
    *calls("copysign fdim fmod remainder nextafter step", "x, y"),
    # Adding 0 hides which of two zeros was picked, which OpenCL leaves open.
    *(f"{call} + 0.0f" for call in [*calls("fmin fmax minmag maxmag", "x, y"), "fmin(x, s)", "fmax(x, s)"]),
    *("fma(x, y, z)", "ldexp(x, k)", "ldexp(x, 3)", "frexp(x, &k)", "step(s, x)", "clamp(x, -1.0f, 2.0f)"),
    *("modf(x, &y)", "(modf(x, &y), y)", "fract(x, &y) + 0.0f", "(fract(x, &y), y)"),
    *("select(x, y, k)", "select(x, y, as_uint#(k))", "bitselect(x, y, z)", "nan(as_uint#(k))"),
]
APPROXIMATE = [
    *calls("acos acosh asin asinh atan atanh cbrt acospi asinpi atanpi degrees radians", "x"),
    *calls("atan2 atan2pi hypot", "x, y"),
]


def tabulate(run, device, type_name, inputs, width, expressions, result):
    """Each expression's values, as longs or floats."""
    count, n = inputs[0].size, suffix(width)
    text = f"KERNEL test(IN({type_name}) xs, IN({type_name}) ys, IN({type_name}) zs, OUT({result}) results) {{\n"
    text += f"ROLLED(i, {count // width}) {{\n"
    for row, expression in enumerate(expressions):
        text += f"""{{
          {type_name}# x = vload#(i, xs), y = vload#(i, ys), z = vload#(i, zs);
          {type_name} s = zs[i];
          int# k = as_int#(convert_float#(z)) % 201;
          vstore#(convert_{result}#({expression}), i, results + {row * count});
        }}""".replace("#", n)
    dtype = {"long": np.int64, "float": np.float32}[result]
    return run(device, text + "}}", inputs, (len(expressions), count), dtype)


def on_both(run, *arguments):
    return [tabulate(run, device, *arguments) for device in (cpu(), open_backend("opencl"))]


def triples(edges, others):
    """Every pair of edge values beside any third, and then triples of the others."""
    random = np.random.default_rng(2)
    x, y = (np.concatenate([grid.ravel(), random.permutation(others)]) for grid in np.meshgrid(edges, edges))
    return [values[: x.size // BLOCK * BLOCK] for values in (x, y, random.permutation(x))]


def float_triples():
    random = np.random.default_rng(3)
    return triples(SPECIAL, np.float32(random.normal(size=1000) * np.exp2(random.integers(-3, 9, 1000))))


def differences(expressions, wrong, inputs, ours, theirs):
    return [
        f"{expressions[row]} at {[values[i].item() for values in inputs]}: {ours[row, i]}, not {theirs[row, i]}"
        for row in np.flatnonzero(wrong.any(axis=1))
        for i in [np.argmax(wrong[row])]
    ]


def quick_if(condition, *values):
    return pytest.param(*values, marks=() if condition else pytest.mark.sweep)


QUICK_INTEGERS = [("char", 1), ("uchar", 16), ("int", 4), ("uint", 1), ("long", 3), ("ulong", 1)]
FLOAT_WIDTHS = [quick_if(width in (1, 8), width) for width in WIDTHS]


@pytest.mark.parametrize(
    ("name", "width"), [quick_if((name, n) in QUICK_INTEGERS, name, n) for name in INTEGERS for n in WIDTHS]
)
def test_integer_functions(run, name, width):
    limits, random = np.iinfo(INTEGERS[name]), np.random.default_rng(4)
    edges = np.array([limits.min, limits.min + 1, 0, 1, 2, limits.max // 2, limits.max - 1, limits.max], limits.dtype)
    others = random.integers(limits.min, limits.max, 500, limits.dtype)
    inputs = triples(np.append(edges, ~edges), others >> random.integers(0, limits.bits, 500, limits.dtype))
    expressions = ON_INTEGERS + ON_INTS * (limits.bits == 32)
    expressions += ON_POWERS_OF_TWO * (width not in (1, 3))
    expressions += [f"(int#)({call})" for call in ON_SIGNED if limits.min]
    expressions += [call.replace("UNSIGNED", f"u{name.lstrip('u')}") for call in ON_NARROW if limits.bits < 32]
    ours, theirs = on_both(run, name, inputs, width, expressions, "long")
    assert not differences(expressions, ours != theirs, inputs, ours, theirs)


@pytest.mark.parametrize("width", FLOAT_WIDTHS)
def test_relations_and_conversions(run, width):
    inputs = float_triples()
    ours, theirs = on_both(run, "float", inputs, width, FLOATS_TO_INTEGERS, "long")
    assert not differences(FLOATS_TO_INTEGERS, ours != theirs, inputs, ours, theirs)


@pytest.mark.parametrize("width", FLOAT_WIDTHS)
def test_exact_float_functions(run, width):
    inputs = float_triples()
    ours, theirs = on_both(run, "float", inputs, width, EXACT, "float")
    assert not differences(EXACT, bits(ours) != bits(theirs), inputs, ours, theirs)


@pytest.mark.parametrize("width", FLOAT_WIDTHS)
def test_approximate_float_functions(run, width):
    """OpenCL allows the driver 6 ulp in these, and 16 in powers."""
    inputs = float_triples()
    expressions = [*APPROXIMATE, "powr(x, y)", "pown(x, k)", "rootn(x, k)"]
    # PoCL gives some of their zeros the wrong sign.
    expressions += [f"{call} + 0.0f" for call in calls("sinpi cospi tanpi tgamma", "x")]
    ours, theirs = on_both(run, "float", inputs, width, expressions, "float")
    bounds = np.where(np.arange(len(expressions)) < len(APPROXIMATE), 8, 17)[:, None]
    assert not differences(expressions, ~(ulps(ours, theirs.astype(np.float64)) <= bounds), inputs, ours, theirs)


@pytest.mark.parametrize("width", [quick_if(width == 3, width) for width in WIDTHS])
def test_formulas_and_aliases(run, width):
    """OpenCL bounds no error here, so the arguments are tame."""
    inputs = np.random.default_rng(5).uniform(0.1, 2, (3, 2 * BLOCK)).astype(np.float32)
    expressions = ["mad(x, y, z)", "mix(x, y, z)", "mix(x, y, s)", "smoothstep(0.5f, 1.5f, x)", "lgamma(x)"]
    expressions += ["smoothstep(x, x + y, z)", "sincos(x, &y)", "(sincos(x, &y), y)"]
    for prefix in ("native_", "half_"):
        expressions += [prefix + call for call in calls("exp exp2 exp10 log log2 log10 sqrt rsqrt recip sin cos", "x")]
        expressions += [prefix + call for call in ("tan(x / 2)", "powr(x, y)", "divide(x, y)")]
    if width <= 4:
        scalars = [*calls("dot distance fast_distance", "x, y"), *calls("length fast_length", "x")]
        expressions += [f"(float#)({call})" for call in [*scalars, "length(x * 1e30f) / 1e30f"]]
        expressions += ["normalize(x)", "fast_normalize(x)", "normalize(x * 0)", "normalize(x * 1e-30f)"]
        expressions += ["cross(x, y)"] * (width > 2)
    ours, theirs = on_both(run, "float", inputs, width, expressions, "float")
    assert not differences(expressions, ~np.isclose(ours, theirs, rtol=1e-3, atol=1e-5), inputs, ours, theirs)


def test_constants(run):
    names = [name for name in builtins._index() if re.fullmatch(r"M_\w+_F|FLT_\w+|\w*(CHAR|SHRT|INT|LONG)_\w+", name)]
    names += [
        "__OPENCL_VERSION__ >= CL_VERSION_1_2",
        "INFINITY",
        "HUGE_VALF",
        "MAXFLOAT",
        "sizeof(size_t)",
        "sizeof(ptrdiff_t)",
        "sizeof(float3)",
    ]
    lines = "".join(f"results[{row}] = {name};" for row, name in enumerate(names))
    text = f"KERNEL test(OUT(double) results) {{ {lines} }}"
    ours, theirs = (run(device, text, [], len(names), np.float64) for device in (cpu(), open_backend("opencl")))
    assert len(names) > 40
    assert dict(zip(names, ours, strict=True)) == dict(zip(names, theirs, strict=True))


def test_zeros_at_multiples_of_pi_have_the_signs_that_opencl_prescribes(run):
    x = np.resize(np.float32([0, 1, 2, -0.0, -1, -2]), BLOCK)
    assert (bits(evaluate(run, cpu(), "sinpi", x)) == bits(0 * x)).all()
    assert (bits(evaluate(run, cpu(), "tanpi", x)) == bits(0 * np.where(x % 2, -x, x))).all()
    assert not bits(evaluate(run, cpu(), "cospi", x + 0.5)).any()


def test_nan_saturates_to_zero(run):
    text = "KERNEL test(IN(float) x, OUT(int) y) { vstore4(convert_int4_sat(vload4(0, x)), 0, y); }"
    result = run(cpu(), text, [np.float32([np.nan, -np.nan, np.inf, 7.9])], 4, np.int32)
    assert result.tolist() == [0, 0, 2**31 - 1, 7]


@pytest.mark.parametrize("prefix", ["atomic", "atom"])
def test_atomics(run, prefix):
    text = """KERNEL test(GLOBAL int* cells) {
      volatile GLOBAL uint* bits = (GLOBAL uint*)cells;
      ROLLED(turn, 1000) {
        const int i = GLOBAL_ID * 1000 + turn - 500;
        atomic_add(cells, i), atomic_sub(cells + 1, 3), atomic_dec(cells + 2);
        atomic_add(cells + 4, atomic_inc(cells + 3) % 7);
        atomic_min(cells + 5, i), atomic_max(cells + 6, i), atomic_max(bits + 7, (uint)i);
        atomic_or(cells + 8, i & 0x155), atomic_xor(cells + 9, i * 7919);
        if (atomic_cmpxchg(cells + 10, 0, 0xff) == 0) atomic_add(cells + 11, atomic_and(cells + 10, 0x3c));
        atomic_add(cells + 13, atomic_xchg(cells + 12, 5));
      }
      if (GLOBAL_ID == 0) cells[15] = FLOAT_EXCHANGE((GLOBAL float*)cells + 14, 2.5f) + 1;
    }""".replace("atomic", prefix).replace("FLOAT_EXCHANGE", "atomic_xchg")
    ours, theirs = (run(device, text, [], 16, np.int32, Grid(200)) for device in (cpu(), open_backend("opencl")))
    assert ours.tolist() == theirs.tolist()


# The header


def test_a_header_holds_only_what_the_source_can_use():
    text = builtins.header('#line 1 "sin.cl"\ny = max(exp(x), 0.0f); // not tanh\n/* nor\nerf */')
    types, names = map(set, zip(*re.findall(r"^BUILTIN (\w+) ([a-z]\w*)", text, re.M), strict=True))
    assert names == {"exp", "max"}
    assert types & {"float16", "int3", "char", "char16", "double2"} == {"float16", "int3", "char"}


def test_a_kernel_keeps_its_own_names(run):
    text = """
    #define x 2
    #define LANES 3
    typedef float BUILTIN;
    FUNCTION int BITS(int N) { return N; }
    KERNEL test(OUT(float) y) {
      const BUILTIN length = 1, step = exp(0.0f), select = clz(1), sign = sin(0.0f), ROUNDER = 4, vload4 = 5;
      y[0] = length + step + select + sign + ROUNDER + vload4 + BITS(x * LANES);
    }"""
    assert run(cpu(), text, [], 1, np.float32)[0] == 48


def test_a_double_is_never_narrowed_in_silence(run):
    text = "KERNEL test(OUT(double) y) { y[0] = CALL; }"
    assert run(cpu(), text.replace("CALL", "max(y[0], 0.1)"), [], 1, np.float64)[0] == 0.1
    for call in ("exp10(y[0])", "degrees(y[0])", "pown(y[0], 2)", "length(y[0])"):
        with pytest.raises(DeviceError, match=call.partition("(")[0]):
            run(cpu(), text.replace("CALL", call), [], 1, np.float64)


def clang(text, *flags):
    zig = Path(ziglang.__file__).with_name("zig")
    command = [zig, "clang", "-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-fno-math-errno", "-w", *flags, "-"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    assert not done.returncode, done.stderr[:2000]
    return done.stdout


@pytest.mark.parametrize("rare_types", [True, False])
def test_every_definition_compiles(rare_types):
    names = [name for name in builtins._index() if rare_types or not re.search("char|short|long|double", name)]
    clang(builtins.header(" ".join(names)), "-fsyntax-only")


@pytest.mark.parametrize(
    "target", ["x86_64-linux-gnu", "x86_64-pc-windows-msvc", "aarch64-linux-gnu", "arm64-apple-macos11"]
)
def test_libm_lists_every_import(target):
    header = builtins.header(" ".join(name for name in builtins._index() if not name.startswith("convert")))
    # Functions of one number, or of a few, are kept although nothing calls them.
    text = re.sub(
        r"^BUILTIN (?=\w+ \w+\((?:float|float4|double|double2|long|ulong) )",
        "__attribute__((used)) BUILTIN ",
        header,
        flags=re.M,
    )
    assembly = clang(text, f"--target={target}", "-O2", "-S", "-o", "-")
    imports = set(re.findall(r"^\t(?:callq|jmp|bl|b)\t(?!\.?L|_+Z)(\w+)", assembly, re.M))
    imports = {name.removeprefix("_") for name in imports} if "apple" in target else imports
    assert {"tgamma", "sin"} <= imports <= set(builtins.LIBM)
