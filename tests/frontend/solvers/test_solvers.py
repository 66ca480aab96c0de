"""lstsq, against the SVD and on input that breaks other solvers."""

import numpy as np
import pytest
import scipy.linalg

import diffqr
from tests.support.libraries import AUTODIFF, EAGER
from tests.support.references import (
    assert_close,
    gaussian,
    numeric_gradient,
    triangle,
    widen,
)

pytestmark = pytest.mark.costly


@pytest.mark.parametrize(("shape", "dtype"), [((6, 4), "float32"), ((3, 5), "complex128")], ids=str)
def test_lstsq_finds_the_shortest_solution_at_each_rank(lib, shape, dtype):
    (m, n), k = shape, min(shape)
    left, right = gaussian((m, k), dtype).round(), gaussian((k, n), dtype, seed=3).round()
    a = np.stack([left[:, :rank] @ right[:rank] for rank in range(k + 1)])
    b = gaussian((m, 2), dtype, seed=2)
    expected = np.linalg.pinv(widen(a), rtol=1e-9) @ b
    with lib.expect_runs(1):
        x, residuals, rank = lib.call(diffqr.lstsq, a, b)
    assert rank.dtype == np.int64 and rank.tolist() == np.linalg.matrix_rank(widen(a)).tolist()
    assert_close(x, expected)
    assert residuals.dtype == b.real.dtype
    assert_close(residuals, (np.abs(a @ expected - b) ** 2).sum(axis=-2))
    x, residuals, rank = lib.call(diffqr.lstsq, a[-1], b[:, 0], assume_full_rank=True)
    assert_close(x, expected[-1, :, 0])
    assert residuals.shape == () and rank == k


@pytest.mark.parametrize("shape", [(4, 3), (3, 4)], ids=str)
@pytest.mark.libraries(*EAGER)
def test_damping_solves_the_ridge_problem(lib, shape):
    a, b, damp = gaussian(shape, "float32"), gaussian((shape[0], 2), "float32", 1), [0.5, 2]
    damp = np.array(damp, "float32")
    expected = np.linalg.solve(
        widen(a).T @ a + damp[:, None, None] ** 2 * np.eye(shape[1]), a.T @ b
    )
    x, residuals, _ = lib.call(lambda a, b, d: diffqr.lstsq(a, b, damp=d), a, b, damp)
    assert_close(x, expected)
    assert_close(residuals, ((a @ expected - b) ** 2).sum(axis=-2))
    assert_close(lib.call(diffqr.lstsq, a, b, damp=2, assume_full_rank=True)[0], expected[1])


@pytest.mark.parametrize("shape", [(4, 3), (3, 4)], ids=str)
@pytest.mark.libraries(*EAGER)
def test_heavy_damping_costs_no_accuracy(lib, shape):
    a, b = gaussian(shape, "float32"), gaussian((shape[0], 2), "float32", seed=1)
    damp = np.float32([0, 1e-6, 1e2, 1e4, 1e8])
    u, s, vh = np.linalg.svd(widen(a), full_matrices=False)
    x = lib.call(lambda a, b, d: diffqr.lstsq(a, b, damp=d), a, b, damp)[0]
    for found, d in zip(x, widen(damp), strict=True):
        assert_close(found, (vh.T * s / (s**2 + d**2)) @ u.T @ b)


@pytest.mark.parametrize("count", [8, 9])  # few are factored along with the matrix
@pytest.mark.libraries(*EAGER)
def test_each_right_hand_side_is_solved_by_itself(lib, count):
    a, b = gaussian((6, 4), "float32"), gaussian((6, count), "float32", seed=1)
    scales = np.float32([np.nan, 1e-18, 1e18] + [1] * (count - 3))
    x = lib.call(diffqr.lstsq, a, b * scales)[0]
    assert np.isnan(x[:, 0]).all()
    assert_close((x / scales)[:, 1:], np.linalg.pinv(widen(a)) @ b[:, 1:])


@pytest.mark.libraries(*EAGER)
def test_units_change_neither_the_rank_nor_the_accuracy(lib):
    a, b = gaussian((6, 4), "float32"), gaussian((6, 2), "float32", seed=1)
    a = np.stack([a, a[:, [0, 1, 2, 2]], a * np.nan, a * 0 + [1, 2, 0, 0]])
    units = np.array([[1e-20, 1e20, 1, 1e-8], [1e-8, 1e8, 1, 1], [1] * 4, [1] * 4])
    x, _, rank = lib.call(diffqr.lstsq, (a * units[:, None]).astype("float32"), b)
    assert rank[[0, 1, 3]].tolist() == [4, 3, 1] and np.isnan(x[2]).all()
    for i in 0, 1, 3:
        expected = np.linalg.pinv(widen(a[i])) @ b
        assert_close((x[i] * units[i, :, None]).astype("float32"), expected)


@pytest.mark.libraries(*EAGER)
def test_rtol_sets_the_rank(lib):
    a, b = np.float32([[1, 1], [0, 1e-3]]), np.float32([2, 1])
    assert lib.call(diffqr.lstsq, a, b)[2] == 2
    x, _, rank = lib.call(diffqr.lstsq, a, b, rtol=1e-2)
    assert rank == 1 and x == pytest.approx([1, 1], abs=1e-3)


def test_dependent_integer_columns_give_the_shortest_solution(lib):
    x, _, rank = lib.call(diffqr.lstsq, np.array([[1, 2], [2, 4], [3, 6]]), np.array([1, 2, 3]))
    assert rank == 1 and x == pytest.approx([0.2, 0.4])


def test_a_long_line_fit_in_single_precision(lib):
    t = np.linspace(0, 1000, 100_000)
    a, b = np.stack([t, np.ones_like(t)], axis=1), 5 - 0.01 * t
    x, _, rank = lib.call(diffqr.lstsq, a.astype("float32"), b.astype("float32"))
    assert rank == 2 and x == pytest.approx([-0.01, 5], rel=1e-5)


def test_a_dead_pivot_shows_through_many_rows(lib):
    m = 100_000 if lib.uses_core and not lib.on_gpu else 1_000_000  # the emulator is slow
    groups = np.random.default_rng(0).integers(3, size=m)
    a = np.column_stack([np.ones(m), np.eye(3)[groups]]).astype("float32")
    x, _, rank = lib.call(diffqr.lstsq, a, np.float32([1, 2, 5])[groups])
    assert rank == 3 and x == pytest.approx([2, -1, 0, 3], abs=1e-4)


@pytest.mark.libraries(*EAGER)
def test_an_ill_conditioned_polynomial_fit_is_as_good_as_householders(lib):
    a = np.vander(np.arange(1.0, 9), 5).astype("float32")
    b = a.sum(axis=1)  # exact, so the solution is all ones
    q, r = scipy.linalg.qr(a, mode="economic")
    plain = np.abs(scipy.linalg.solve_triangular(r, q.T @ b) - 1).max()
    x, _, rank = lib.call(diffqr.lstsq, a, b)
    assert rank == 5 and np.abs(x - 1).max() <= 30 * plain


def test_a_coefficient_that_underflows_leaves_the_others_accurate(lib):
    a = (gaussian((6, 3)) * [1, 1, 1e30]).astype("float32")
    b = (1e-20 * gaussian((6, 1), seed=1)).astype("float32")
    expected = np.linalg.lstsq(a / np.array([1, 1, 1e30]), b.astype("float64"))[0]
    np.testing.assert_allclose(lib.call(diffqr.lstsq, a, b)[0][:2], expected[:2], rtol=1e-5)


@pytest.mark.libraries(*AUTODIFF)
def test_lstsq_derivatives_hold_at_extreme_scales(lib):
    a = np.stack([np.eye(5, 4), gaussian((5, 4)), gaussian((5, 4))[:, [0, 1, 2, 2]]])
    b, da = gaussian((5, 1), seed=1), gaussian((3, 5, 5), seed=2) @ a  # which keeps the rank
    expected = numeric_gradient(
        lambda s: (np.linalg.pinv(a + s * da, rtol=1e-9) @ b).sum(), np.zeros(())
    )

    @lib.jit
    def slopes(a, da, b, zero):
        modes = lib.forward, lib.reverse
        return [mode(lambda s: diffqr.lstsq(a + s * da, b)[0].sum())(zero) for mode in modes]

    for a_scale, b_scale in (1e20, 1e20), (1e-20, 1e-20), (1e-20, 1):
        arrays = a * a_scale, da * a_scale, b * b_scale, 0
        found = slopes(*(lib.asarray(np.float32(x)) for x in arrays))
        # The last pair's gradient in `a` is itself out of range.
        for slope in found if a_scale == b_scale else found[:1]:
            assert float(slope) * a_scale / b_scale == pytest.approx(expected, rel=1e-4)


@pytest.mark.libraries("torch")
@pytest.mark.routes("portable")
def test_the_gradient_of_slogdet_is_exact_at_a_tiny_pivot(lib):
    a = np.triu(triangle((3, 3)))
    a[1, 1] = 1e-20
    gradient = lib.reverse(lambda x: diffqr.slogdet(x).logabsdet)(lib.asarray(a))
    assert_close(lib.to_numpy(gradient), np.linalg.inv(a).T)


def test_a_structured_operand_that_does_not_fit_is_refused_in_the_callers_name():
    with pytest.raises(ValueError, match=r"^solve: .*\(4, 3\)"):
        diffqr.solve(diffqr.Diagonal(np.ones(3)), np.eye(4, 3))
    with pytest.raises(ValueError, match=r"^slogdet: .*\(4, 3\)"):
        diffqr.slogdet(diffqr.Triangular(np.eye(4, 3), upper=True))
