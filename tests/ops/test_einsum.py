import numpy as np
import pytest

from tests.ops.comparing import BACKENDS, assert_like_torch, assert_near, computed, normal
from veles_lite import BadFormatError, ops, vmap
from veles_lite.ops.graph import ancestors
from veles_lite.ops.products import MatMul
from veles_lite.ops.subgraph import parameter
from veles_lite.sequences import Sequences

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("label", BACKENDS)
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhkq", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("iij,jk,kl,l->i", [(3, 3, 4), (4, 19), (19, 5), (5,)]),
    ],
)
def test_values_and_gradients(label, equation, shapes):
    arrays = [normal(*shape) for shape in shapes]
    assert_like_torch(label, lambda *x: ops.einsum(equation, *x), lambda *x: torch.einsum(equation, *x), *arrays)


def test_random_equations_give_what_numpy_does():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes = dict(zip("abcdE", rng.integers(1, 5, 5).tolist(), strict=True))
        terms = ["".join(rng.choice([*sizes], rng.integers(4))) for _ in range(rng.integers(1, 8))]
        arrays = []
        for term in terms:
            own = {letter: 1 if rng.random() < 0.1 else size for letter, size in sizes.items()}
            arrays.append(rng.integers(-3, 4, [own[letter] for letter in term]).astype(np.float32))
        wanted = [letter for letter in rng.permutation(sorted({*"".join(terms)})) if rng.random() < 0.5]
        equation = ",".join(terms) + ("->" + "".join(wanted) if rng.random() < 0.7 else "")
        assert_near(ops.einsum(equation, *arrays), np.einsum(equation, *arrays), 1e-6)


def test_integers_are_exact():
    a = np.array([[2**15 + 1, 3]], np.int32)
    product = np.asarray(computed("cpu", lambda a: ops.einsum("ij,kj", a, a), a))
    assert (product.dtype, product.item()) == (np.int32, (2**15 + 1) ** 2 + 9)


def test_a_chain_begins_at_its_cheap_end():
    operands = [parameter(shape, np.dtype(np.float32)) for shape in [(100, 100), (100, 100), (100, 2)]]
    nodes = ancestors([ops.einsum("ij,jk,kl->il", *operands).node])
    assert [node.outputs[0].size for node in nodes if isinstance(node.op, MatMul)] == [200, 200]


def test_it_is_mapped():
    a, b = normal(4, 3, 5), normal(5, 2)
    y = computed("cpu", vmap(lambda a, b: ops.einsum("ij,jk->ki", a, b), (0, None)), a, b)
    assert_near(y, (a @ b).swapaxes(1, 2), 1e-6)


def test_each_sequence_ends_where_it_does():
    samples, weights = [normal(length, 3) for length in (2, 5, 1)], normal(3, 4)
    y = computed("cpu", lambda x: ops.einsum("btc,cf,btd->bfd", x + 1, weights, x + 1), Sequences(samples))
    assert_near(y, [np.einsum("tc,cf,td->fd", x + 1, weights, x + 1) for x in samples], 1e-5)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "axes 'j' differ in size"),
        ("ii,jk", "axes 'i' of a 2×3 operand differ"),
        ("ij", "it names 1 operands"),
        ("ijk,ij", "each axis needs one letter"),
        ("ij,ij->ii", "must stand there once"),
        ("ij,ij->k", "in some operand"),
        ("...j,...j->j", "needs an ellipsis too"),
        ("i1,i1", "made of letters"),
    ],
)
def test_a_bad_equation_is_refused(equation, message):
    with pytest.raises(BadFormatError, match=message):
        ops.einsum(equation, normal(2, 3), normal(2, 3))
