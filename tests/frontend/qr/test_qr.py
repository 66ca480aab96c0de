"""The values of qr."""

import numpy as np
import pytest

import diffqr
from tests.support.references import (
    adjoint,
    assert_close,
    gaussian,
    lapack_qr,
    widen,
)


@pytest.mark.libraries("numpy", "strict", "torch", "torch-cuda")
def test_random_problems_of_any_rank_are_reconstructed(lib):
    rng = np.random.default_rng(1)
    for seed in range(30):
        m, n, rank = rng.integers(1, 9, size=3)
        dtype = rng.choice(["float32", "float64", "complex64", "complex128"])
        batch = tuple(rng.integers(1, 4, size=rng.integers(3)))
        a = gaussian((*batch, m, rank), dtype, seed) @ gaussian((rank, n), dtype, seed + 1)
        mode, positive = str(rng.choice(["reduced", "complete"])), bool(rng.integers(2))
        q, r = lib.call(diffqr.qr, a, mode=mode, positive=positive)
        assert_close(q @ r, a)
        assert_close(adjoint(q) @ q, np.zeros((*batch, 1, 1)) + np.eye(q.shape[-1]))
        assert not positive or (np.linalg.diagonal(r).real >= 0).all()


def test_result_names_its_factors(lib):
    result = diffqr.qr(lib.asarray(gaussian((2, 5, 3))))
    assert isinstance(result, diffqr.QRResult)
    assert (lib.to_numpy(result.Q).shape, lib.to_numpy(result.R).shape) == ((2, 5, 3), (2, 3, 3))


def test_positive_is_continuous_where_lapacks_sign_jumps(lib):
    q, r = lib.call(diffqr.qr, np.array([[[1e-9], [1]], [[-1e-9], [1]]]), positive=True)
    assert_close(r, np.ones((2, 1, 1)))
    assert_close(q, [[[1e-9], [1]], [[-1e-9], [1]]])


def test_a_zero_pivot_keeps_its_column(lib):
    a = gaussian((2, 5, 3))
    a[..., 1] = 0
    q, _ = lib.call(diffqr.qr, a)
    positive_q, r = lib.call(diffqr.qr, a, positive=True)
    assert not r[..., 1].any()
    assert_close(positive_q[..., 1], q[..., 1])


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        ("float32", [1e-25]),
        ("float32", [1e25]),
        ("float32", [1e-30, 1e30]),
        ("complex64", [1e-25, 1e25]),
        ("float64", [1e-300, 1e300]),
    ],
    ids=str,
)
def test_extreme_scales_keep_their_accuracy(lib, dtype, scales):
    scales = np.resize(scales, 8)
    a = (widen(gaussian((512, 8, 8), dtype)) * scales).astype(dtype)
    q, r = map(widen, lib.call(diffqr.qr, a))
    bound = 16 * np.finfo(dtype).eps
    residuals = np.linalg.norm(q @ (r / scales) - a / scales, axis=-2)
    assert (residuals <= bound * np.linalg.norm(a / scales, axis=-2)).all()
    assert np.abs(adjoint(q) @ q - np.eye(8)).max() <= bound


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_matrix_spoils_only_itself(lib, poison):
    a = gaussian((2, 5, 3))
    a[0, 1, 1] = poison
    q, r = lib.call(diffqr.qr, a)
    assert not np.isfinite(r[0]).all()
    for actual, expected in zip((q[1], r[1]), lapack_qr(a[1]), strict=True):
        assert_close(actual, expected)
    assert_close(lib.qr_gradient(a, lambda q, r: (None, 2 * r))[1], 2 * a[1])
