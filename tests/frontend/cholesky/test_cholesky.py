"""What the contract does not say of cholesky and cholesky_solve."""

import numpy as np
import pytest

import diffqr
from diffqr.cli.bench.works.cholesky import _accuracy as gate
from tests.support.cholesky import assert_factors_pass, definite
from tests.support.references import adjoint, assert_close, gaussian

ALL_ROUTES = pytest.mark.routes("portable", "core", "auto")


@ALL_ROUTES
def test_a_singular_matrix_gives_nan_beside_an_exact_factor(lib):
    c = lib.call(diffqr.cholesky, np.stack([np.ones((2, 2)), 4 * np.eye(2)]))
    assert np.isnan(c[0]).all()
    np.testing.assert_array_equal(c[1], 2 * np.eye(2))


@ALL_ROUTES
@pytest.mark.parametrize("copies", [1, 20])  # NumPy takes a large batch without LAPACK
def test_a_bad_matrix_spoils_itself_alone(lib, copies):
    faults = [(0, 0, 0), (3, 3, -1), (2, 1, 9), (1, 1, np.inf), (3, 3, np.inf), (3, 0, np.nan)]
    a = definite((copies, len(faults) + 1), 4, "float64")
    for k, (i, j, value) in enumerate(faults):
        a[:, k, i, j] = value
    c = lib.call(diffqr.cholesky, a)
    assert np.isnan(c[:, :-1]).all()
    assert_close(c[:, -1], np.linalg.cholesky(a[:, -1]))


@ALL_ROUTES
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_every_family_passes_the_gate(lib, dtype):
    a = gate.mixed_batch(np.random.default_rng(0), 7, dtype)
    parts = a.view(a.real.dtype)
    parts[abs(parts) < np.finfo(dtype).smallest_normal] = 0  # as XLA reads them on a CPU
    for x, c in zip(a, lib.call(diffqr.cholesky, a), strict=True):
        assert_factors_pass(x, c)


@pytest.mark.libraries("numpy", "torch", "cupy")
def test_a_bad_neighbour_leaves_a_gradient_alone(lib):
    a, weights = definite((2,), 3, "float64"), lib.asarray(gaussian((3, 3)))
    gradient = diffqr.grad(lambda x: (diffqr.cholesky(x) * weights).sum())
    expected = lib.call(gradient, a)[1]
    a[0] = 1
    found = lib.call(gradient, a)
    assert np.isnan(found[0]).all()
    assert_close(found[1], expected)


@pytest.mark.libraries("numpy", "torch", "jax")
def test_a_diagonal_stays_one_and_fails_as_a_whole(lib):
    def roots(v):
        return diffqr.cholesky(diffqr.Diagonal(v)).data

    found = lib.call(roots, np.array([[4.0, 9.0], [4.0, 0.0], [np.inf, 1.0]]))
    np.testing.assert_array_equal(found, [[2, 3], [np.nan] * 2, [np.nan] * 2])
    assert_close(lib.call(diffqr.grad(lambda v: roots(v).sum()), np.array([4.0, 1.0])), [0.25, 0.5])


@pytest.mark.parametrize("upper", [False, True])
def test_a_triangular_operand_names_its_side(upper):
    a, b = definite((), 3, "complex128"), gaussian((3,))
    c = diffqr.cholesky(diffqr.Triangular(a, upper=upper))
    assert_close(c, adjoint(np.linalg.cholesky(a)) if upper else np.linalg.cholesky(a))
    factor = diffqr.Triangular(c, upper=upper)
    for operand in factor, factor.H:
        assert_close(diffqr.cholesky_solve(operand, b), np.linalg.solve(a, b))
    with pytest.raises(ValueError, match=r"cholesky: x is a Triangular .* contradicts"):
        diffqr.cholesky(factor, upper=not upper)
    with pytest.raises(ValueError, match=r"cholesky_solve: c is a Triangular .* contradicts"):
        diffqr.cholesky_solve(factor, b, upper=not upper)


def test_a_unit_diagonal_is_not_read():
    a, b = np.array([[np.nan, np.nan], [0.6, np.nan]]), np.array([1.0, 2.0])
    t, dense = diffqr.Triangular(a, upper=False, unit_diagonal=True), np.array([[1, 0], [0.6, 1]])
    assert_close(diffqr.cholesky(t), [[1, 0], [0.6, 0.8]])
    assert_close(diffqr.cholesky_solve(t, b), np.linalg.solve(dense @ dense.T, b))


def test_a_unit_diagonal_keeps_the_whole_hermitian_derivative():
    def corner(r):
        x = r * np.ones((2, 2))
        return diffqr.cholesky(diffqr.Triangular(x, upper=False, unit_diagonal=True))[1, 1]

    assert diffqr.grad(corner)(0.6) == pytest.approx(-0.6 / 0.8)  # of sqrt(1 - r^2)


@pytest.mark.libraries("numpy", "torch")
def test_the_derivative_of_an_adjoint_is_that_of_its_matrix(lib):
    a, weights = definite((), 3, "complex128"), lib.asarray(gaussian((3, 3), "complex128"))

    def gradient(wrap):
        return lib.call(diffqr.grad(lambda x: abs(diffqr.cholesky(wrap(x)) - weights).sum()), a)

    assert_close(gradient(diffqr.Adjoint), gradient(lambda x: x))
