"""einsum against NumPy's."""

import numpy as np
import pytest

import diffqr
from tests.support.references import assert_close, gaussian

CASES = [
    ("tb,dtb->db", [(3, 2), (4, 3, 2)]),
    ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
    ("iij,k,jl->lki", [(3, 3, 2), (4,), (1, 2)]),
]


@pytest.mark.costly
def test_it_agrees_with_numpy_on_every_library(lib):
    def run(*arrays):
        remaining = iter(arrays)
        return tuple(diffqr.einsum(s, *(next(remaining) for _ in shapes)) for s, shapes in CASES)

    operands = [[gaussian(s, seed=i) for i, s in enumerate(shapes)] for _, shapes in CASES]
    results = lib.call(lib.jit(run) if hasattr(lib, "jit") else run, *sum(operands, []))  # noqa: RUF017
    for (subscripts, _), arrays, result in zip(CASES, operands, results, strict=True):
        assert_close(result, np.einsum(subscripts, *arrays))


def test_random_subscripts_and_diagonal_operands():
    rng = np.random.default_rng(0)
    for seed in range(300):
        sizes = dict(zip("abcD", rng.integers(0 if seed % 10 == 0 else 1, 4, 4), strict=True))
        terms = [
            "".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))
        ]
        dense = [gaussian([sizes[c] for c in term], "complex128", seed) for term in terms]
        operands = list(dense)
        for i, a in enumerate(dense):
            if a.ndim > 1 and a.shape[-1] == a.shape[-2]:
                operands[i] = diffqr.Diagonal(a[..., 0, :] if a.shape[-1] else a.sum(-1)).H
                dense[i] = operands[i].to_dense()
        used = sorted(set("".join(terms)))
        output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
        for subscripts in (",".join(terms), f"{','.join(terms)}->{output}"):
            result = np.asarray(diffqr.einsum(subscripts, *operands))
            assert_close(result, np.einsum(subscripts, *dense), floor=1e-12)


def test_a_diagonal_is_not_built():
    v = np.ones(10**6)
    assert diffqr.einsum("i,ij,j", v, diffqr.Diagonal(v), v) == 10**6


def test_dtypes_follow_the_other_functions():
    assert diffqr.einsum("i->", np.arange(3)).dtype == np.float64
    assert diffqr.einsum("i,i->i", *[np.ones(2, np.float16)] * 2).dtype == np.float16


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "one group of subscripts for each operand"),
        ("ijk,j", "one subscript for each axis"),
        ("...ijk,j", "one subscript for each axis"),
        ("i1,j", "must be letters"),
        ("ij,i", "same length"),
        ("ii,j", "same length"),
        ("ij,j->ii", "must be distinct"),
        ("ij,j->k", "occur in the operands"),
    ],
)
def test_bad_subscripts(subscripts, message):
    with pytest.raises(ValueError, match=f"einsum: .*{message}"):
        diffqr.einsum(subscripts, np.ones((2, 3)), np.ones(3))
