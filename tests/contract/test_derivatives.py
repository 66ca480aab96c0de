"""Forward and reverse mode to second order, against finite differences of LAPACK."""

import numpy as np
import pytest

import diffqr
from tests.support.libraries import AUTODIFF, as_tuple
from tests.support.references import (
    assert_matches_differences,
    difference,
    gaussian,
    lapack_qr,
    numeric_gradient,
    triangle,
)

pytestmark = [pytest.mark.libraries(*AUTODIFF), pytest.mark.costly]


def check_to_second_order(lib, function, reference, arrays):
    """Compare six derivatives of a nonlinear loss along a random plane through `arrays`."""
    outputs = as_tuple(reference(*arrays))
    us, vs, weights = (
        [gaussian(a.shape, a.dtype, seed + i) for i, a in enumerate(group)]
        for seed, group in ((10, arrays), (20, arrays), (30, outputs))
    )

    def loss(f, data, s, t):
        arrays, us, vs, weights = data
        moved = [a + s * u + t * v for a, u, v in zip(arrays, us, vs, strict=True)]
        pairs = zip(weights, as_tuple(f(*moved)), strict=True)
        return (1 + sum((w * y).sum() for w, y in pairs).real) ** 2

    def derivatives(data, zero):
        def along_u(mode, t):
            return mode(lambda s: loss(function, data, s, t))(zero)

        modes = (lib.forward, lib.reverse)
        first = [along_u(mode, zero) for mode in modes]
        second = [outer(lambda t, m=m: along_u(m, t))(zero) for outer in modes for m in modes]
        return first, second

    def numeric_along_u(t, step):
        return difference(lambda s: loss(reference, data, s, t), step)

    data = (arrays, us, vs, weights)
    native = [[lib.asarray(a) for a in group] for group in data]
    first, second = lib.jit(derivatives)(native, lib.asarray(0.0))
    expected = difference(lambda t: numeric_along_u(t, 5e-5), 5e-5)
    assert [float(d) for d in first] == pytest.approx([numeric_along_u(0, 1e-6)] * 2, rel=1e-7)
    assert [float(d) for d in second] == pytest.approx([expected] * 4, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "mode", "positive"),
    [
        ((2, 5, 3), "float64", "reduced", False),
        ((3, 5), "complex128", "reduced", True),
        ((4, 2), "complex128", "r", False),
        ((5, 2), "complex128", "complete", True),
    ],
    ids=str,
)
def test_qr(lib, shape, dtype, mode, positive):
    check_to_second_order(
        lib,
        lambda x: diffqr.qr(x, mode=mode, positive=positive),
        lambda a: lapack_qr(a, mode, positive),
        [gaussian(shape, dtype)],
    )


@pytest.mark.libraries("torch")
@pytest.mark.routes("core")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
def test_qr_of_each_shape(lib, dtype, mode):
    for shape in [(5, 2), (3, 3), (2, 4)]:
        check_to_second_order(
            lib,
            lambda x: diffqr.qr(x, mode=mode),
            lambda a: lapack_qr(a, mode),
            [gaussian(shape, dtype)],
        )


@pytest.mark.parametrize(
    ("dtype", "upper", "left", "unit"),
    [("float64", True, True, True), ("complex128", False, False, False)],
)
def test_solve_triangular(lib, dtype, upper, left, unit):
    def reference(t, b):
        t = np.triu(t, int(unit)) if upper else np.tril(t, -int(unit))
        inverse = np.linalg.inv(t + unit * np.eye(3))
        return inverse @ b if left else b @ inverse

    check_to_second_order(
        lib,
        lambda t, b: diffqr.solve_triangular(t, b, upper=upper, left=left, unit_diagonal=unit),
        reference,
        [triangle((3, 3), dtype), gaussian((2, 3, 4) if left else (2, 4, 3), dtype, seed=1)],
    )


@pytest.mark.routes("core")
def test_the_public_rules_are_differentiable(lib):
    def rules(x, w):
        q, r = diffqr.qr(x)
        return diffqr.qr_pullback(q, r, w), *diffqr.qr_pushforward(q, r, w)

    def on_numpy(x, w):
        with diffqr.use_core("never"):
            return rules(x, w)

    check_to_second_order(lib, rules, on_numpy, [gaussian((4, 2)), gaussian((4, 2), seed=1)])


@pytest.mark.parametrize("positive", [False, True])
def test_complete_q_rotates_rightly_where_reflectors_are_absent(lib, positive):
    a = np.stack([np.eye(4)[:, :2], -np.eye(4)[:, :2], gaussian((4, 2)), gaussian((4, 2), seed=1)])
    a[2, 1:, 0] = 0
    # Without positive, LAPACK's signs jump at such input, but not in the extra columns.
    w = gaussian((4, 4, 4), seed=2) * [positive, positive, 1, 1]
    gradient = lib.qr_gradient(a, lambda q, r: (w, None), mode="complete", positive=positive)
    expected = numeric_gradient(lambda a: np.vdot(w, lapack_qr(a, "complete", positive)[0]), a)
    assert_matches_differences(gradient, expected)


def test_complete_gradient_is_finite_at_deficient_rank(lib):
    a = np.stack([np.zeros((4, 2)), np.ones((4, 2)), np.eye(4)[::-1, :2], np.eye(4)[:, [1, 1]]])
    w = gaussian((4, 4, 4))
    gradient = lib.qr_gradient(a, lambda q, r: (w, None), mode="complete")
    assert np.isfinite(gradient).all()
