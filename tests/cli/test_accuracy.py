import math
from fractions import Fraction

import numpy as np
import pytest
import scipy.linalg

from diffqr.cli.bench.works.qr._accuracy import FAMILIES, FLOOR, errors, limits, mixed_batch

DTYPES = ["float32", "float64", "complex64", "complex128"]


def factored(family="dense", m=9, n=6, dtype="float64"):
    a = FAMILIES[family](np.random.default_rng(0), m, n, dtype)
    return a, *scipy.linalg.qr(a, mode="economic")


def exact_errors(a, q, r):
    """Both errors in rational arithmetic, with complex matrices in their real form."""
    eps, n, p = np.finfo(a.dtype).eps, a.shape[1], q.shape[1]
    rational = np.vectorize(lambda x: Fraction(float(x)), otypes=[object])
    a, q, r = (rational(np.block([[x.real, -x.imag], [x.imag, x.real]])) for x in (a, q, r))
    column = max((((q @ r - a) ** 2).sum(0) / (a**2).sum(0))[:n])
    gram = q.T @ q - np.eye(2 * p, dtype=int)
    return math.sqrt(column) / eps, math.sqrt((gram[:p, :p] ** 2 + gram[p:, :p] ** 2).max()) / eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "family", ["dense", "graded rows", "tiny", "huge", "tiny and huge columns"]
)
def test_errors_match_exact_arithmetic(family, dtype):
    factors = factored(family, dtype=dtype)
    assert errors(*factors) == pytest.approx(exact_errors(*factors), abs=1e-3)


def test_errors_match_exact_arithmetic_over_long_sums():
    factors = factored(m=2000, n=2)
    assert errors(*factors) == pytest.approx(exact_errors(*factors), abs=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_are_the_same_on_torch(dtype):
    torch = pytest.importorskip("torch")
    a = mixed_batch(np.random.default_rng(0), 7, 5, dtype)
    factors = a, *scipy.linalg.qr(a, mode="economic")
    assert errors(*map(torch.from_numpy, factors)) == pytest.approx(errors(*factors), abs=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (5, 1), (12, 7), (7, 12)], ids=str)
def test_lapack_stays_under_the_floor_on_every_family(shape, dtype):
    a = mixed_batch(np.random.default_rng(1), *shape, dtype)
    assert a.shape == (len(FAMILIES), *shape)
    assert a.dtype == dtype
    assert max(errors(a, *scipy.linalg.qr(a, mode="economic"))) < FLOOR
    assert all(FLOOR <= limit < 4 * FLOOR for limit in limits(a))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)], ids=str)
def test_empty_matrices_have_no_error(shape):
    a = mixed_batch(np.random.default_rng(0), *shape, "float32")
    assert errors(a, *np.linalg.qr(a)) == (0, 0)
    assert limits(a) == (FLOOR, FLOOR)


def test_a_wrong_small_column_is_not_hidden_by_large_ones():
    a, q, r = factored("tiny and huge columns")
    r[:, 0] *= 1 + 1000 * np.finfo(float).eps
    assert errors(a, q, r)[0] == pytest.approx(1000, abs=5)


def test_the_worst_matrix_of_a_stack_counts():
    a, q, r = (np.stack([x, x, x]) for x in factored())
    q[1] *= 1 + 100 * np.finfo(float).eps
    assert errors(a, q, r) == pytest.approx((100, 200), abs=5)


def test_faults_of_structure_are_infinite():
    a, q, r = factored("zero columns", m=6)
    assert errors(a, q, r)[0] < FLOOR
    assert errors(a, np.eye(6), a)[0] == math.inf
    r[0, 3] = 5e-324
    assert errors(a, q, r)[0] == math.inf
    q[2, 2] = np.nan
    assert errors(a, q, r) == (math.inf, math.inf)
