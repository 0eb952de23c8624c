"""The interpreter's counts of transactions, for one warp's access in known patterns."""

import numpy as np
import pytest

from tests import cuda_glue, cuda_stand_in
from tests.devices.cuda.ptx import run

pytestmark = pytest.mark.slow

# The memory, the type and its index for lane `i`. Then the transactions, and the fewest possible.
PATTERNS = [
    ("load", "float", "i", 4, 4),
    ("load", "float", "i + 1", 5, 4),
    ("load", "float", "2 * i", 8, 4),
    ("load", "float", "33 * i", 32, 4),
    ("load", "float", "i / 16", 1, 1),
    ("load", "char", "i", 1, 1),
    ("load", "float4", "i", 16, 16),
    ("store", "float", "31 - i", 4, 4),
    ("store", "float2", "8 * i", 32, 8),
    ("shared", "float", "33 * i", 1, 1),
    ("shared", "float", "2 * i", 2, 1),
    ("shared", "float", "32 * i", 32, 1),
    ("shared", "float", "i / 8 * 32", 4, 1),
    ("shared", "char", "i", 1, 1),
    ("shared", "float2", "i", 2, 2),
    ("shared", "float2", "i / 2", 1, 1),
    ("shared", "float2", "i % 16", 2, 2),
    ("shared", "float2", "2 * i", 4, 2),
    ("shared", "float4", "i", 4, 4),
    ("shared", "float4", "i / 8", 2, 2),
    ("shared", "float4", "i % 2", 2, 2),
    ("shared", "float4", "i % 8", 4, 4),
    ("shared", "float4", "8 * i", 32, 4),
]
STATEMENTS = {
    "load": "out[i] = x[{}];",
    "store": "out[{}] = x[i];",
    "shared": "for (int j = i; j < 1056; j += 32) staged[j] = x[j];\n__syncwarp();\nout[i] = staged[{}];",
}
SOURCE = "\n".join(
    f"""extern "C" __global__ void pattern{number}(const {kind} *x, {kind} *out) {{
        __shared__ {kind} staged[1056];
        int i = threadIdx.x;
        out += 256 * blockIdx.x;
        {STATEMENTS[memory].format(index)}
    }}"""
    for number, (memory, kind, index, *_) in enumerate(PATTERNS)
)


def launch(number, blocks=1):
    return run(SOURCE, f"pattern{number}", np.ones(4 * 1056, "f"), np.zeros((blocks, 1024), "f"), blocks=blocks)


@pytest.fixture(autouse=True)
def stand_in():
    if cuda_glue.has_real_driver():
        pytest.skip("this looks inside the stand-in, and a real driver is installed")
    launch(0)


@pytest.mark.parametrize(("number", "pattern"), [*enumerate(PATTERNS)], ids=[" ".join(row[:3]) for row in PATTERNS])
def test_a_pattern(number, pattern):
    with cuda_stand_in.counted_traffic() as launches:
        launch(number)
    *_, last = (requests for requests in launches[0] if requests.kind == pattern[0])
    assert (last.requests, last.transactions, last.fewest) == (1, *pattern[3:])


def test_neighbouring_stores_to_shared_memory_count_as_the_vector_that_ptxas_makes():
    source = """extern "C" __global__ void fill(float *x) {
        __shared__ __align__(16) float staged[128];
        unsigned address = __cvta_generic_to_shared(staged + 4 * threadIdx.x);
        asm("st.shared.f32 [%0], %1; st.shared.f32 [%0+4], %1; st.shared.f32 [%0+8], %1; st.shared.f32 [%0+12], %1;"
            : : "r"(address), "f"(*x));
    }"""
    with cuda_stand_in.counted_traffic() as launches:
        run(source, "fill", np.ones(1, "f"))
    assert [requests[2:] for requests in launches[0] if requests.kind == "shared"] == [(1, 4, 4)]


def test_some_blocks_stand_for_all():
    with cuda_stand_in.counted_traffic() as whole:
        assert launch(3, blocks=50).sum() == 50 * 32
    with cuda_stand_in.counted_traffic(instructions=100) as sampled:
        assert 0 < launch(3, blocks=50).sum() < 25 * 32
    assert sampled == whole
