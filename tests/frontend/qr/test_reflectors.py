"""geqrf, householder_product and apply_q."""

import numpy as np
import pytest

import diffqr
from tests.support.references import (
    adjoint,
    assert_close,
    gaussian,
    lapack_geqrf,
    lapack_qr,
    widen,
)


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


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
def test_gradients_are_finite_at_absent_reflectors(lib):
    for a in np.eye(4, 3), np.zeros((4, 3)):
        gradient = lib.reverse(lambda x: sum(y.sum() for y in diffqr.geqrf(x)))(lib.asarray(a))
        assert gradient.isfinite().all()
