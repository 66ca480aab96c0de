"""First derivatives of qr on every library: by its autodiff if it has one, else by the rules."""

import numpy as np
import pytest
import scipy.linalg

import diffqr
from tests.support.libraries import AUTODIFF
from tests.support.references import (
    PROBLEMS,
    adjoint,
    assert_close,
    assert_matches_differences,
    difference,
    gaussian,
    lapack_qr,
    numeric_gradient,
    problem_id,
)


def weighted_sum(weights, **options):
    def loss(a):
        pairs = zip(weights, lapack_qr(a, **options), strict=True)
        return sum(np.vdot(w, y).real for w, y in pairs if w is not None)

    return loss


def weights_like(factors, dtype):
    return tuple(gaussian(y.shape, dtype, seed) for seed, y in enumerate(factors, 1))


@pytest.mark.parametrize("used", ["q", "r", "qr"])
@pytest.mark.parametrize("shape", [(4, 4), (4, 6)], ids=problem_id)
def test_gradient_of_the_sum_of_either_factor(lib, shape, used):
    a = gaussian(shape)
    pairs = zip("qr", lapack_qr(a), strict=True)
    ones = tuple(np.ones_like(y) if name in used else None for name, y in pairs)
    with lib.expect_runs(2):
        gradient = lib.qr_gradient(a, lambda q, r: ones)
    assert_matches_differences(gradient, numeric_gradient(weighted_sum(ones), a))


@pytest.mark.parametrize(("mode", "positive"), [("reduced", False), ("r", True)])
@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=problem_id)
def test_gradient_of_any_loss(lib, shape, dtype, mode, positive):
    a, options = gaussian(shape, dtype), {"mode": mode, "positive": positive}
    weights = weights_like(lapack_qr(a, **options), dtype)
    with lib.expect_runs(2):
        gradient = lib.qr_gradient(a, lambda *factors: weights, **options)
    assert gradient.dtype == dtype
    assert_matches_differences(gradient, numeric_gradient(weighted_sum(weights, **options), a))


def test_complete_gradient_of_a_loss_of_the_extra_columns_span(lib):
    a, w = gaussian((5, 2), "complex128"), gaussian((5, 5), "complex128", seed=1)

    def loss(a):
        extra = lapack_qr(a, "complete")[0][:, 2:]
        return np.vdot(w, extra @ adjoint(extra)).real

    def cotangents(q, r):
        return (w + adjoint(w)) @ q * [0, 0, 1, 1, 1], None

    gradient = lib.qr_gradient(a, cotangents, mode="complete")
    assert_matches_differences(gradient, numeric_gradient(loss, a))


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=problem_id)
def test_pushforward_matches_differences(lib, shape, dtype):
    a, da = gaussian(shape, dtype), gaussian(shape, dtype, seed=1)
    factors = [y.astype(dtype) for y in lapack_qr(a)]
    for i, tangent in enumerate(lib.call(diffqr.qr_pushforward, *factors, da)):
        expected = difference(lambda s, i=i: lapack_qr(a + np.float64(s) * da)[i])
        assert_matches_differences(tangent, expected)


@pytest.mark.parametrize(
    ("shape", "mode"), [((5, 3), "reduced"), ((5, 3), "complete"), ((3, 6), "reduced")], ids=str
)
def test_the_rules_are_adjoint_at_any_rank(lib, shape, mode):
    a, da = gaussian((3, *shape), "complex128"), gaussian((3, *shape), "complex128", seed=1)
    a[1, :, 1], a[2, :, 0] = a[1, :, 0], 0
    factors = lapack_qr(a, mode)
    weights = weights_like(factors, a.dtype)
    tangents = lib.call(diffqr.qr_pushforward, *factors, da)
    gradient = lib.call(diffqr.qr_pullback, *factors, *weights)
    forward = sum(np.vdot(w, dy).real for w, dy in zip(weights, tangents, strict=True))
    assert np.vdot(gradient, da).real == pytest.approx(forward, rel=1e-12)
    if mode == "complete":
        rotation = adjoint(factors[0][..., 3:]) @ tangents[0][..., 3:]
        assert np.abs(rotation).max() < 1e-14


def test_pullback_broadcasts_cotangents(lib):
    a, weights = gaussian((5, 3)), gaussian((2, 3, 3), seed=1)
    gradients = lib.call(diffqr.qr_pullback, *lapack_qr(a), None, weights)
    expected = [numeric_gradient(weighted_sum((None, w)), a) for w in weights]
    assert_matches_differences(gradients, expected)


def test_pullback_of_nothing_is_zero(lib):
    gradient = lib.call(diffqr.qr_pullback, *lapack_qr(gaussian((5, 3))))
    np.testing.assert_array_equal(gradient, np.zeros((5, 3)), strict=True)


@pytest.mark.parametrize("mode", ["reduced", "r"])
def test_gram_gradient_at_rank_one_and_zero(lib, mode):
    a = np.array([[[1.0, 0], [1, 0], [1, 0]], np.zeros((3, 2)), [[1, 1], [2, 2], [3, 3]]])
    gradient = lib.qr_gradient(a, lambda *ys: (None, 2 * ys[-1])[-len(ys) :], mode=mode)
    assert_close(gradient, 2 * a)


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=problem_id)
def test_any_gram_loss_is_exact_with_a_duplicate_column(lib, shape, dtype):
    a, w = gaussian(shape, dtype), gaussian((shape[-1],) * 2, dtype, seed=1)
    a[..., 1] = a[..., 0]
    w = w + adjoint(w)
    assert_close(lib.qr_gradient(a, lambda r: r @ w, mode="r", positive=True), a @ w, eps=256)


def test_gradient_of_the_product_with_two_zero_columns(lib):
    a, w = gaussian((4, 4)), gaussian((4, 4), seed=1)
    a[:, [1, 3]] = 0
    assert_close(lib.qr_gradient(a, lambda q, r: (w @ r.T, q.T @ w)), w)


def test_gradient_of_columns_before_a_dead_pivot(lib):
    a, w = gaussian((2, 5, 3)), gaussian((2, 5, 3), seed=1) * [1, 1, 0]
    a[..., 2] = a[..., 0] - a[..., 1]
    expected = numeric_gradient(weighted_sum((w, None)), a)
    assert_matches_differences(lib.qr_gradient(a, lambda q, r: (w, None)), expected)


def test_rtol_decides_whether_a_tiny_pivot_is_live(lib):
    a = np.triu(gaussian((4, 4)))
    a[1, 1] = 1e-20

    def log_pivot(r):
        return np.diag([0, 1 / r[1, 1], 0, 0])

    # The leading 2 x 2 determinant is the product of the first two pivots.
    assert lib.qr_gradient(a, log_pivot, mode="r", rtol=0)[1, 0] == pytest.approx(
        -a[0, 1] / (a[0, 0] * a[1, 1])
    )
    masked = lib.qr_gradient(a, lambda q, r: (np.ones_like(q), None))
    assert np.abs(masked).max() < 1e3


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_mask_does_not_depend_on_units(lib, scale):
    a, w = gaussian((4, 4), "float32"), gaussian((4, 4), "float32", seed=1)
    units = np.array([1, scale, 1, 1], "float32")
    gradient = lib.qr_gradient(a * units, lambda q, r: (w, None))
    assert_matches_differences(gradient * units, numeric_gradient(weighted_sum((w, None)), a))


@pytest.mark.libraries("torch", "torch-cuda", "cupy", "jax-cuda")
@pytest.mark.costly
def test_the_default_mask_spares_a_small_true_pivot_of_a_large_matrix(lib):
    if lib.uses_core and not lib.on_gpu:
        pytest.skip("2048 x 2048 is too large for the emulator")
    a, w = gaussian((2048, 2048), "float32"), gaussian((2048, 2048), "float32", seed=1)
    a[:, 1] = a[:, 0] + 1e-4 * a[:, 1]
    gradient = lib.qr_gradient(a, lambda q, r: (w, None), positive=True)
    q, r = lapack_qr(a, positive=True)
    overlap = q.T @ w
    expected = scipy.linalg.solve_triangular(r, (q @ np.tril(overlap - overlap.T, -1)).T).T
    assert np.linalg.norm(gradient - expected) <= 0.05 * np.linalg.norm(expected)


@pytest.mark.costly
@pytest.mark.libraries(*AUTODIFF)
@pytest.mark.parametrize("positive", [False, True])
def test_complete_q_rotates_rightly_where_reflectors_are_absent(lib, positive):
    a = np.stack([np.eye(4)[:, :2], -np.eye(4)[:, :2], gaussian((4, 2)), gaussian((4, 2), seed=1)])
    a[2, 1:, 0] = 0
    # Without positive, LAPACK's signs jump at such input, but not in the extra columns.
    w = gaussian((4, 4, 4), seed=2) * [positive, positive, 1, 1]
    gradient = lib.qr_gradient(a, lambda q, r: (w, None), mode="complete", positive=positive)
    expected = numeric_gradient(lambda a: np.vdot(w, lapack_qr(a, "complete", positive)[0]), a)
    assert_matches_differences(gradient, expected)


@pytest.mark.costly
@pytest.mark.libraries(*AUTODIFF)
def test_complete_gradient_is_finite_at_deficient_rank(lib):
    a = np.stack([np.zeros((4, 2)), np.ones((4, 2)), np.eye(4)[::-1, :2], np.eye(4)[:, [1, 1]]])
    w = gaussian((4, 4, 4))
    gradient = lib.qr_gradient(a, lambda q, r: (w, None), mode="complete")
    assert np.isfinite(gradient).all()
