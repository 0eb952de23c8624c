"""Single instructions on all combinations of awkward values, against exact arithmetic in Python."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from tests.devices.cuda.ptx import run

pytestmark = pytest.mark.slow

INTEGERS = [0, 1, 2, 7, 31, 32, 33, 200, 0x1234_8765, 0x0123_4567_89AB_CDEF, -1, -7, -(2**15), -(2**31), -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.5, 2.5, 0.1, 1 + 2**-8, 1 + 2**-11, 3e9, -1e19, 1e-40, math.inf, -math.inf, math.nan]
# A letter for each operand's type: its numpy type, and its constraint and type in CUDA.
TYPES = {
    "h": ("int16", "h", "short"),
    "i": ("int32", "r", "int"),
    "I": ("uint32", "r", "unsigned"),
    "l": ("int64", "l", "long long"),
    "L": ("uint64", "l", "unsigned long long"),
    "f": ("float32", "f", "float"),
    "d": ("float64", "d", "double"),
}


def whole(rounding, lowest, highest, for_nan):
    return lambda x: for_nan if math.isnan(x) else rounding(min(max(x, lowest), highest))


def directed(exact, up):
    """The float32 next to a fraction."""
    near = np.float32(exact)
    wrong_side = Fraction(float(near)) < exact if up else Fraction(float(near)) > exact
    return np.nextafter(near, np.float32(math.inf if up else -math.inf)) if wrong_side else near


def fma_up(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(c) if math.isfinite(a * b + c) else 0
    return directed(exact, up=True) if exact else a * b + c


def with_bits(count, rounding):
    """Keeps so many significant bits."""

    def shorten(x):
        if not math.isfinite(x) or x == 0:
            return x
        step = 2.0 ** (max(math.frexp(x)[1], -125) - count)
        return math.copysign(rounding(abs(x) / step) * step, x)

    return shorten


def signed_field(a, start, length):
    start, length = start % 256, length % 256
    field = a >> start & (1 << length) - 1
    return field - (field >> length - 1 << length) if length else 0


def inserted(field, base, start, length):
    mask = (1 << length % 256) - 1 << start % 256
    return base & ~mask | field << start % 256 & mask


def permuted(a, b, choices):
    source, picks = (b << 32 | a).to_bytes(8, "little"), [choices >> 4 * i & 15 for i in range(4)]
    return int.from_bytes([source[pick] if pick < 8 else 255 * (source[pick - 8] > 127) for pick in picks], "little")


def smaller(a, b):
    return min([x for x in (a, b) if x == x], key=lambda x: (x, math.copysign(1, x)), default=math.nan)


# The result's type comes first. Integer results wrap.
INSTRUCTIONS = {
    "add.s16": ("hhh", lambda a, b: a + b),
    "abs.s32": ("ii", abs),
    "min.s16": ("hhh", min),
    "max.u32": ("III", max),
    "mul.hi.s32": ("iii", lambda a, b: a * b >> 32),
    "mul.hi.u32": ("III", lambda a, b: a * b >> 32),
    "mul.hi.s64": ("lll", lambda a, b: a * b >> 64),
    "mul.hi.u64": ("LLL", lambda a, b: a * b >> 64),
    "mul.wide.s16": ("ihh", lambda a, b: a * b),
    "mad.wide.u32": ("LIIL", lambda a, b, c: a * b + c),
    "{ .reg .b32 odd; or.b32 odd, %2, 1; div.s32 %0, %1, odd; }": ("iii", lambda a, b: int(Fraction(a, b | 1))),
    "{ .reg .b64 odd; or.b64 odd, %2, 1; rem.u64 %0, %1, odd; }": ("LLL", lambda a, b: a % (b | 1)),
    "{ .reg .b64 low; mad.lo.cc.u64 low, %1, %2, %3; madc.hi.u64 %0, %1, %2, 0; }": (
        "LLLL",
        lambda a, b, c: a * b + c >> 64,
    ),
    "{ .reg .b32 low; sub.cc.u32 low, %1, %2; subc.u32 %0, 5, 0; }": ("III", lambda a, b: 5 - (a < b)),
    "shl.b32": ("III", lambda a, by: a << min(by, 99)),
    "shr.s32": ("iiI", lambda a, by: a >> by),
    "shr.u64": ("LLI", lambda a, by: a >> by),
    "shf.l.wrap.b32": ("IIII", lambda a, b, by: (b << 32 | a) << by % 32 >> 32),
    "shf.r.clamp.b32": ("IIII", lambda a, b, by: (b << 32 | a) >> min(by, 32)),
    "popc.b64": ("IL", int.bit_count),
    "clz.b32": ("II", lambda a: 32 - a.bit_length()),
    "bfind.u32": ("II", lambda a: a.bit_length() - 1),
    "brev.b32": ("II", lambda a: int(f"{a:032b}"[::-1], 2)),
    "bfe.s32": ("iiII", signed_field),
    "bfi.b32": ("IIIII", inserted),
    "prmt.b32": ("IIII", permuted),
    "lop3.b32 %0, %1, %2, %3, 0xCA;": ("IIII", lambda a, b, c: a & b | ~a & c),
    "dp4a.u32.u32": ("IIII", lambda a, b, c: c + sum((a >> i & 255) * (b >> i & 255) for i in (0, 8, 16, 24))),
    "set.lt.s32.s16": ("ihh", lambda a, b: -(a < b)),
    "set.ge.s32.u64": ("iLL", lambda a, b: -(a >= b)),
    "set.ne.s32.f32": ("iff", lambda a, b: -(a < b or a > b)),
    "set.ltu.f32.f64": ("fdd", lambda a, b: not a >= b),
    "mov.b64 %0, {%1, %2};": ("LII", lambda low, high: high << 32 | low),
    "{ .reg .b32 low; mov.b64 {low, %0}, %1; }": ("IL", lambda a: a >> 32),
    "cvt.s64.s8": ("li", lambda a: (a + 128) % 256 - 128),
    "cvt.rzi.s32.f32": ("if", whole(math.trunc, -(2**31), 2**31 - 1, 0)),
    "cvt.rpi.u32.f32": ("If", whole(math.ceil, 0, 2**32 - 1, 0)),
    "cvt.rmi.s32.f64": ("id", whole(math.floor, -(2**31), 2**31 - 1, 2**31)),
    "cvt.rni.s64.f32": ("lf", whole(round, -(2**63), 2**63 - 1, 2**63)),
    "cvt.rzi.u64.f64": ("Ld", whole(math.trunc, 0, 2**64 - 1, 2**63)),
    "cvt.rm.f32.s64": ("fl", lambda a: directed(Fraction(a), up=False)),
    "cvt.rn.f64.u64": ("dL", float),
    "cvt.rni.f32.f32": ("ff", np.rint),
    "cvt.sat.f32.f32": ("ff", lambda x: min(x, 1) if x > 0 else 0),
    "{ .reg .b32 word; cvt.rna.tf32.f32 word, %1; mov.b32 %0, word; }": ("ff", with_bits(11, lambda x: int(x + 0.5))),
    "{ .reg .b16 half; cvt.rn.bf16.f32 half, %1; cvt.f32.bf16 %0, half; }": ("ff", with_bits(8, round)),
    "fma.rp.f32": ("ffff", fma_up),
    "mul.ftz.f32 %0, %1, 0f40000000;": ("ff", lambda a: 2 * a if abs(a) >= 2**-126 else a * 0),
    "min.f32": ("fff", smaller),
    "copysign.f64": ("ddd", lambda sign, a: math.copysign(a, sign)),
    "{ .reg .f32 zero; mul.f32 zero, %1, 0f00000000; mov.b32 %0, zero; }": (
        "If",
        lambda a: 2**31 * (math.copysign(1, a) < 0) if math.isfinite(a) else 2**31 - 1,
    ),
}


def kernel_for(number, text, letters):
    if "%" not in text:
        text += " " + ", ".join(f"%{place}" for place in range(len(letters))) + ";"
    result, *sources = (TYPES[letter] for letter in letters)
    parameters = [f"const {kind[2]} *x{place}" for place, kind in enumerate(sources)]
    inputs = [f'"{kind[1]}"(x{place}[i])' for place, kind in enumerate(sources)]
    return f"""extern "C" __global__ void kernel{number}({", ".join(parameters)}, {result[2]} *out) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        asm("{text}" : "={result[1]}"(out[i]) : {", ".join(inputs)});
    }}"""


SOURCE = "\n".join(kernel_for(number, text, row[0]) for number, (text, row) in enumerate(INSTRUCTIONS.items()))


def as_array(numbers, letter):
    dtype = np.dtype(TYPES[letter][0])
    if dtype.kind == "f":
        return np.array(numbers, dtype)
    return np.array([number % 2**64 for number in numbers], np.uint64).astype(dtype)


@pytest.mark.parametrize(("number", "text"), [*enumerate(INSTRUCTIONS)], ids=list(INSTRUCTIONS))
def test_an_instruction(number, text):
    (result, *sources), function = INSTRUCTIONS[text]
    choices = [as_array(FLOATS if letter in "fd" else INTEGERS, letter).tolist() for letter in sources]
    rows = [*itertools.product(*choices)]
    rows += rows[:1] * (-len(rows) % 48)  # a block has a whole warp and half of one
    operands = [as_array(column, letter) for column, letter in zip(zip(*rows, strict=True), sources, strict=True)]
    expected = as_array([function(*row) for row in rows], result)
    actual = run(SOURCE, f"kernel{number}", *operands, np.zeros_like(expected), blocks=len(rows) // 48, threads=48)
    pairs = zip(rows, actual.tolist(), expected.tolist(), strict=True)
    assert [(row, got, wanted) for row, got, wanted in pairs if repr(got) != repr(wanted)][:5] == []
