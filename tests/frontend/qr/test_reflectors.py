"""geqrf, householder_product and apply_q."""

import numpy as np
import pytest

import diffqr
from tests.support.references import (
    PROBLEMS,
    adjoint,
    assert_close,
    gaussian,
    lapack_qr,
    problem_id,
    widen,
)


def lapack_geqrf(a):
    transposed, tau = np.linalg.qr(a, mode="raw")
    return transposed.mT, tau


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=problem_id)
def test_geqrf_is_lapacks(lib, shape, dtype):
    a = gaussian(shape, dtype)
    with lib.expect_runs(1):
        results = lib.call(diffqr.geqrf, a)
    for actual, expected in zip(results, lapack_geqrf(widen(a)), strict=True):
        assert actual.dtype == a.dtype
        assert_close(actual, expected)


def test_a_triangular_matrix_needs_no_reflection(lib):
    a = np.triu(gaussian((2, 5, 3)))
    h, tau = lib.call(diffqr.geqrf, a)
    np.testing.assert_array_equal(h, a)
    assert not tau.any()
    assert_close(lib.call(diffqr.householder_product, h, tau), [np.eye(5, 3)] * 2)


def test_geqrf_of_a_matrix_wider_than_a_warp_has_a_small_residual(lib):
    a = gaussian((96, 96), "float32")
    h, tau = lib.call(diffqr.geqrf, a)
    product = np.triu(widen(h))
    for j in reversed(range(96)):
        v = np.concatenate([np.zeros(j), [1], h[j + 1 :, j]])
        product -= tau[j] * np.outer(v, v @ product)
    assert np.linalg.norm(product - a) <= 1e-6 * np.linalg.norm(a)


@pytest.mark.parametrize(("shape", "dtype"), [PROBLEMS[0], PROBLEMS[3]], ids=problem_id)
def test_householder_product_is_q(lib, shape, dtype):
    a = gaussian(shape, dtype)
    with lib.expect_runs(1):
        q = lib.call(diffqr.householder_product, *lapack_geqrf(a))
    assert_close(q, lapack_qr(a)[0])


@pytest.mark.parametrize("count", [0, 2])
def test_fewer_reflectors_give_the_q_of_fewer_columns(lib, count):
    a = gaussian((5, 3))
    h, tau = lapack_geqrf(a)
    q = lib.call(diffqr.householder_product, h, tau[:count])
    assert_close(q, np.linalg.qr(a[:, :count], mode="complete").Q[:, :3])


@pytest.mark.parametrize(
    ("shape", "left", "use_adjoint"),
    [((5, 3), True, False), ((5, 3), False, True), ((3, 6), True, True), ((3, 6), False, False)],
    ids=problem_id,
)
def test_apply_q_multiplies_by_the_complete_q(lib, shape, left, use_adjoint):
    a = gaussian(shape, "complex128")
    c = gaussian((2, shape[0], 4) if left else (2, 4, shape[0]), "complex128", seed=1)
    q = lapack_qr(a, "complete")[0]
    q = adjoint(q) if use_adjoint else q
    with lib.expect_runs(1):
        product = lib.call(diffqr.apply_q, *lapack_geqrf(a), c, left=left, adjoint=use_adjoint)
    assert_close(product, q @ c if left else c @ q)


@pytest.mark.libraries("numpy")
@pytest.mark.routes("portable")
@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("use_adjoint", [True, False])
def test_blocks_of_reflectors_are_applied_in_order(lib, left, use_adjoint):
    a, c = gaussian((150, 140), "complex128"), gaussian((150, 150), "complex128", seed=1)
    q = lapack_qr(a, "complete")[0]
    q = adjoint(q) if use_adjoint else q
    product = lib.call(diffqr.apply_q, *lapack_geqrf(a), c, left=left, adjoint=use_adjoint)
    assert_close(product, q @ c if left else c @ q)


def test_empty_reflectors(lib):
    h, tau = lib.call(diffqr.geqrf, np.zeros((2, 3, 0)))
    assert (h.shape, tau.shape) == ((2, 3, 0), (2, 0))
    assert lib.call(diffqr.householder_product, h, tau).shape == (2, 3, 0)
    c = gaussian((2, 3, 2))
    np.testing.assert_array_equal(lib.call(diffqr.apply_q, h, tau, c), c)
