"""Derivatives at deficient rank, and at a full rank that small units disguise."""

import numpy as np
import pytest
import scipy.linalg

import diffqr
from tests.support.libraries import AUTODIFF, TORCH
from tests.support.references import adjoint, assert_close, difference, gaussian, lapack_qr, widen

pytestmark = pytest.mark.libraries("numpy", "cupy", *AUTODIFF)
WITHOUT_JAX = pytest.mark.libraries("numpy", "cupy", *TORCH)  # which compiles each step
ON_EVERY_ROUTE = pytest.mark.routes("portable", "core", "auto")


def gradient(lib, loss, *arrays):
    """Of ``loss(*arrays)`` in the first array."""
    return lib.call(diffqr.grad(loss), *arrays)


def inner(x, w):
    xp = diffqr.array_namespace(x)
    return xp.sum(xp.real(x * w))


def low_rank(shape, dtype):
    """Matrices whose noise pivots cascade, with and without rows of zeros, at several scales."""
    equal = np.broadcast_to(gaussian((1, shape[1]), dtype), shape)
    repeated = gaussian(shape, dtype, seed=1)
    repeated[:, 4:] = repeated[:, :1]
    gaps = equal * (np.arange(shape[0]) % 3 == 0)[:, None]
    product = gaussian((shape[0], 3), dtype, seed=2) @ gaussian((3, shape[1]), dtype, seed=3)
    kinds = np.stack([np.ones(shape), equal, repeated, gaps, product])
    return np.concatenate([kinds * scale for scale in (1, 1e-4, 1e-12, 1e12)]).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((32, 32), "float64"), ((64, 32), "float32"), ((30, 12), "complex64")],
    ids=str,
)
@ON_EVERY_ROUTE
def test_a_cascade_of_noise_pivots_leaves_gram_gradients_exact_and_others_finite(lib, shape, dtype):
    a, w = low_rank(shape, dtype), gaussian((shape[1],) * 2, dtype, seed=4)
    w = w + adjoint(w)
    for weights in 2 * np.eye(shape[1]), w:
        found = lib.qr_gradient(a, lambda q, r, w=weights: (None, r @ w))
        for x, expected in zip(found, widen(a) @ weights, strict=True):
            assert_close(x, expected, eps=256)
    assert np.isfinite(lib.qr_gradient(a, lambda q, r: (np.ones_like(q), None))).all()
    factors = lib.call(diffqr.qr, a)
    assert all(np.isfinite(x).all() for x in lib.call(diffqr.qr_pushforward, *factors, a * 0 + 1))


@ON_EVERY_ROUTE
@WITHOUT_JAX
def test_a_column_that_has_underflowed_leaves_the_gram_gradient_exact(lib):
    a = (gaussian((4, 4)) * [1, 1e-41, 1, 1]).astype("float32")
    assert_close(lib.qr_gradient(a, lambda q, r: (None, 2 * r)), 2 * a)


@pytest.mark.parametrize(
    ("name", "m", "cutoff"),
    [("qr", 6, 0.0), ("qr", 8, 1e-13), ("qr_pivoted", 6, 0.0), ("qr_pivoted", 8, 0.0)],
)
@ON_EVERY_ROUTE
def test_projecting_onto_q_is_exact_along_a_path_of_constant_rank(lib, name, m, cutoff):
    """Q Q^T A = A at any rank. The first path starts from equal rows, and some have zero rows."""
    left, right = gaussian((2, 6, m, 2)), gaussian((2, 6, 2, 6), seed=1)
    left[:, 0], right[:, 0] = 0, 0
    left[:, 0, :, 0], right[:, 0, 0] = [[1] * m, range(m)], [[1] * 6, range(6)]
    left[0, 1:3, :2] = 0
    a, da = left[0] @ right[0], left[1] @ right[0] + left[0] @ right[1]
    w = gaussian(a.shape, seed=2)

    def loss(a, w):
        q = getattr(diffqr, name)(a, cutoff=cutoff).Q
        return inner(diffqr.matmul(q, diffqr.matmul(q.mT, a)), w)

    found = gradient(lib, loss, a, w)
    np.testing.assert_allclose((found * da).sum((1, 2)), (w * da).sum((1, 2)), rtol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@WITHOUT_JAX
def test_pivoting_leaves_no_noise_pivot_alive(lib, dtype):
    a = gaussian((24, 8, 5), dtype) * (np.arange(5) <= np.arange(24)[:, None, None] % 5)
    a, w = a @ gaussian((24, 5, 6), dtype, seed=1), gaussian((24, 8, 6), dtype, seed=2)
    assert np.abs(gradient(lib, lambda a, w: inner(diffqr.qr_pivoted(a).Q, w), a, w)).max() < 1e3


@pytest.mark.parametrize("options", [{}, {"rtol": 0.1}, {"cutoff": 0.1}], ids=str)
@WITHOUT_JAX
def test_no_threshold_moves_the_gram_gradient_of_pivoted_factors(lib, options):
    a = gaussian((6, 2)) @ gaussian((2, 6), seed=1) + 1e-3 * gaussian((6, 6), seed=2)

    def loss(a):
        r = diffqr.qr_pivoted(a, **options).R
        return inner(diffqr.matmul(r, r.mT), diffqr.matmul(r, r.mT))

    assert_close(gradient(lib, loss, a), 4 * a @ a.T @ a)
    slope = diffqr.jvp(loss, (lib.asarray(a),), (lib.asarray(np.eye(6)),))[1]
    assert float(slope) == pytest.approx(4 * np.trace(a @ a.T @ a), rel=1e-12)


def exact_gradient(a, w):
    """Of ``sum(Q * w)`` with positive pivots. Double precision has the range for any float32."""
    q, r = lapack_qr(a, positive=True)
    overlap = q.T @ w
    right = q @ np.tril(overlap - overlap.T, -1) + (w - q @ overlap) * (len(q) > len(r))
    return scipy.linalg.solve_triangular(r, right.T).T


@pytest.mark.parametrize("name", ["qr", "qr_pivoted"])
@ON_EVERY_ROUTE
def test_rows_and_columns_in_very_small_units_keep_the_exact_gradient(lib, name):
    units = [[1, u, u, u] for u in (1e-7, 1e-12, 1e-20, 1e-28)]
    units = np.array([*units, [1, 1e-7, 1e-14, 1e-21]])
    a = gaussian((4, 5, 4, 4)) / 2 + 2 * np.eye(4)
    a = np.stack([a * units[:, :, None], a * units[:, None, :]]).reshape(-1, 4, 4).astype("float32")
    w = gaussian(a.shape, "float32", seed=1)
    factor = getattr(diffqr, name)
    found = gradient(lib, lambda a, w: inner(factor(a, positive=True).Q, w), a, w)
    orders = lib.call(factor, a)[2] if name == "qr_pivoted" else [slice(None)] * len(a)
    for x, matrix, weights, order in zip(found, a, w, orders, strict=True):
        assert_close(x[:, order], exact_gradient(matrix[:, order], weights), eps=1024)


def test_cutoff_makes_a_randomized_svd_exact_at_low_rank(lib):
    left, right = gaussian((2, 60, 5)), gaussian((2, 5, 40), seed=1)
    probes = gaussian((40, 15), seed=2)

    def loss(a, probes):
        q = diffqr.qr(diffqr.matmul(a, probes), cutoff=1e-13).Q
        for _ in range(2):
            q = diffqr.qr(diffqr.matmul(a.mT, q), cutoff=1e-13).Q
            q = diffqr.qr(diffqr.matmul(a, q), cutoff=1e-13).Q
        xp = diffqr.array_namespace(a)
        return xp.sum(xp.linalg.svdvals(diffqr.matmul(q.mT, a))[:5])

    def path(t):
        return (left[0] + t * left[1]) @ (right[0] + t * right[1])

    slope = np.vdot(gradient(lib, loss, path(0), probes), difference(path, 1))
    assert slope == pytest.approx(difference(lambda t: np.linalg.norm(path(t), "nuc")), rel=1e-7)


def _updated(a, **options):
    return diffqr.qr_update(*diffqr.qr(a, **options), 0 * a[:, :1], a[:1].mT, **options).Q


# Each gives a Q, of a matrix whose second column is taken for noise under a cutoff.
WITH_CUTOFF = {
    "qr": lambda a, **options: diffqr.qr(a, **options).Q,
    "complete qr": lambda a, **options: diffqr.qr(a, "complete", **options).Q,
    "lq": lambda a, **options: diffqr.lq(a.mT, **options).Q,
    "ql": lambda a, **options: diffqr.ql(a, **options).Q,
    "rq": lambda a, **options: diffqr.rq(a.mT, **options).Q,
    "qr_pivoted": lambda a, **options: diffqr.qr_pivoted(a, **options).Q,
    "qr_many": lambda a, **options: diffqr.qr_many([a, a[:3, :2]], **options)[0].Q,
    "qr_update": _updated,
    "qr_insert": lambda a, **o: diffqr.qr_insert(*diffqr.qr(a[1:], **o), a[:1], 0, **o).Q,
    "qr_delete": lambda a, **o: diffqr.qr_delete(*diffqr.qr(a, **o), 0, **o).Q,
}


@pytest.mark.parametrize("name", WITH_CUTOFF)
@WITHOUT_JAX
def test_cutoff_tells_noise_from_a_small_unit_and_changes_no_value(lib, name):
    a, f = gaussian((5, 3)) * [1, 1e-10, 1], WITH_CUTOFF[name]
    np.testing.assert_array_equal(lib.call(f, a, cutoff=1e-8), lib.call(f, a))
    for cutoff, live in (1e-12, True), (1e-8, False):
        size = np.abs(gradient(lib, lambda a, c=cutoff: inner(f(a, cutoff=c), 1.0), a)).max()
        assert size > 1e8 if live else size < 1e2
        x = lib.asarray(a)
        dq = diffqr.jvp(lambda a, c=cutoff: f(a, cutoff=c), (x,), (x * 0 + 1,))[1]
        size = np.abs(lib.to_numpy(dq)).max()
        assert size > 1e8 if live else size < 1e2


@WITHOUT_JAX
def test_the_cutoff_of_a_diagonal_is_that_of_its_matrix(lib):
    v, w = gaussian((3,), "complex128") * [1, 1e-10, 1], gaussian((3,), "complex128", seed=1)

    def loss(v, w):
        q, r = diffqr.qr(diffqr.Diagonal(v), cutoff=1e-8)
        return inner(q.data + r.data, w)

    bars = np.diag(w.conj()), np.diag(w.conj())
    expected = lib.call(diffqr.qr_pullback, *lapack_qr(np.diag(v)), *bars, cutoff=1e-8)
    assert_close(gradient(lib, loss, v, w), np.diag(expected))
